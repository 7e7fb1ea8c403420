"""Writes a checkpoint's small files once before step 1, into a folder that is thrown away.

A config that transformers refuses to save, or state that cannot be pickled, then costs no training.
"""

from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.save.plan import Planner
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.hf.trainer import save_checkpoint, save_model
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.preflight import will_checkpoint
from trainer_fsdp_fix.hf.trainer.trainer_state import write_trainer_state
from trainer_fsdp_fix.hf.weights.hub_files import ModelFiles
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.messages import logger, without_info_logs
from trainer_fsdp_fix.storage import folders


def dry_run_save(context: TrainerContext) -> None:
    """Raise on all ranks if the first checkpoint would fail. Call it after every callback's `on_train_begin`."""
    ranks, devices = context.ranks, [context.trainer.args.device]
    # Each rank works alone, in a folder of its own.
    scratch, alone = folders.hidden(context.output_dir.root, folders.Purpose.SCRATCH, folders.new_id()), Ranks()
    pending = PendingSave(scratch, DiskTopology(0, (0,), (alone.host,)), alone, Planner(alone))
    try:
        with rng.preserved(devices), ranks.together("prepare to save"), without_info_logs():
            saves = will_checkpoint(context)
            model = context.model() if saves else context.model_to_export()
            model_files = context.files_cache.of(model, ranks) if saves else ModelFiles(streamable=False)
            if ranks.is_main:
                _write_metadata(context, model, model_files, pending)
            if saves:
                safe_pickle.encode(model.backend.extra_states(), "a module's extra state")
            if saves and ranks.is_main:
                _write_trainer_state(context, pending)
    finally:
        folders.remove(scratch)


def _write_metadata(context: TrainerContext, model: LiveModel, model_files: ModelFiles, pending: PendingSave) -> None:
    """Write the config, generation config, tokenizer and arguments."""
    try:
        if model_files.streamable:
            save_model.rendered_files(context, model, pending.folder)
        else:  # Its own `save_pretrained` needs the weights, so try the parts one by one.
            save_model.upstream_save(context, nn.Module(), pending.folder, {})
            _write_configs(model, pending.folder)
    except Exception as error:
        problem = (
            f"transformers cannot save the model's configs, tokenizer or arguments ({type(error).__name__}: {error})"
        )
        if will_checkpoint(context) and not context.overridden_save_method():
            raise UnsupportedSetupError(f"{problem}. Correct that before training.") from error
        # The script may never save, or may put it right as it does.
        logger.warning("Saving this model will fail unless the script corrects this first: %s.", problem)


def _write_configs(model: LiveModel, folder: Path) -> None:
    if isinstance(model.module, PreTrainedModel) and not model.has_adapters:
        model.module.config.to_json_file(folder / "config.json")
        if model.module.can_generate():
            model.module.generation_config.save_pretrained(folder)


def _write_trainer_state(context: TrainerContext, pending: PendingSave) -> None:
    pending.folder.mkdir(parents=True, exist_ok=True)
    save_checkpoint.write_scaler(context.trainer, pending)
    try:
        write_trainer_state(save_checkpoint.present_state(context.trainer), pending)
    except TypeError as error:
        raise UnsupportedSetupError(
            f"the trainer's state cannot be written as JSON: {error}. Let each callback's state() return plain values."
        ) from error
