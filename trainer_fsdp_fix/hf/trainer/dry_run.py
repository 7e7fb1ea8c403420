"""Writes a checkpoint's small files once before step 1, into a folder that is thrown away.

A config that transformers refuses to save, or state that cannot be pickled, then costs no training.
"""

from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.save.planner import Planner
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.checkpoint.state.module_state import extra_states
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import Domains
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.hf.trainer import save_checkpoint, save_model
from trainer_fsdp_fix.hf.trainer.context import Run
from trainer_fsdp_fix.hf.trainer.preflight import will_checkpoint
from trainer_fsdp_fix.hf.weights.hub_files import Layout
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage import folders


def rehearse_save(run: Run) -> None:
    """Raise on all ranks if the first checkpoint would fail. Call it after every callback's `on_train_begin`."""
    ranks, devices = run.ranks, [run.trainer.args.device]
    before = rng.capture(devices)
    # Each rank works alone, in a folder of its own.
    scratch, alone = folders.hidden(run.root, "scratch", folders.new_id()), Ranks()
    draft = Draft(scratch, Domains(0, (0,), (alone.host,)), alone, Planner(alone), "main")
    try:
        with ranks.together("prepare to save"):
            saves = will_checkpoint(run)
            model = run.model() if saves else run.model_to_export()
            layout = run.layouts.of(model, ranks) if saves else Layout(streamable=False)
            if ranks.is_main:
                _write_description(run, model, layout, draft)
            if saves:
                safe_pickle.encode(extra_states(model.backend), "a module's extra state")
            if saves and ranks.is_main:
                _write_trainer_state(run, draft)
    finally:
        folders.remove(scratch)
        rng.restore(before, devices)


def _write_description(run: Run, model: LiveModel, layout: Layout, draft: Draft) -> None:
    """Config, generation config, tokenizer and arguments."""
    try:
        if layout.streamable:
            save_model.write_description(run, model, layout, draft)
        else:  # Its own `save_pretrained` needs the weights, so try the parts one by one.
            save_model.stock_save(run, nn.Module(), draft.folder, {})
            _write_configs(model, draft.folder)
    except Exception as error:
        problem = (
            f"transformers cannot save the model's configs, tokenizer or arguments ({type(error).__name__}: {error})"
        )
        if will_checkpoint(run) and not run.overridden_save_method():
            raise UnsupportedSetupError(f"{problem}. Correct that before training.") from error
        # The script may never save, or may put it right as it does.
        logger.warning("Saving this model will fail unless the script corrects this first: %s.", problem)


def _write_configs(model: LiveModel, folder: Path) -> None:
    if isinstance(model.module, PreTrainedModel) and not model.has_adapters:
        model.module.config.to_json_file(folder / "config.json")
        if model.module.can_generate():
            model.module.generation_config.save_pretrained(folder)


def _write_trainer_state(run: Run, draft: Draft) -> None:
    draft.folder.mkdir(parents=True, exist_ok=True)
    save_checkpoint.write_scaler(run, draft)
    try:
        save_checkpoint.write_trainer_state(run, draft)
    except TypeError as error:
        raise UnsupportedSetupError(
            f"the trainer's state cannot be written as JSON: {error}. Let each callback's state() return plain values."
        ) from error
