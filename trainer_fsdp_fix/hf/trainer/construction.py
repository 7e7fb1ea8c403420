"""Checks the set-up, chooses the backend and adds our callbacks while a safe trainer is constructed."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from transformers import Trainer, TrainingArguments
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from trainer_fsdp_fix import flags, urls
from trainer_fsdp_fix.backends import zero
from trainer_fsdp_fix.checkpoint.catalog.naming import DAMAGED_PREFIX, EARLIER_PREFIX
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.fallback.apply import fall_back_if_needed
from trainer_fsdp_fix.hf.fallback.run_description import Construction
from trainer_fsdp_fix.hf.patches import hub, trainer_instance, version_check
from trainer_fsdp_fix.hf.patches.cpu_sharding import connect_deepspeed, enable_cpu_sharding
from trainer_fsdp_fix.hf.patches.environment import keep_triton_cache_local
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.hf.trainer.callback import FSDPSafeCallback
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.signals import SaveOnSignalCallback
from trainer_fsdp_fix.storage import folders


def resolve_config(given: object) -> FSDPSafeConfig:
    """Return the script's settings, overridden by any flags and variables."""
    if not isinstance(given, FSDPSafeConfig | None):
        raise TypeError(f"safe_config must be an FSDPSafeConfig, not {type(given).__name__}.")
    flags.note_honoured()
    return flags.configured(given)


@contextlib.contextmanager
def constructing(
    context: TrainerContext, model: Any, args: TrainingArguments | None, keywords: Mapping[str, Any]
) -> Iterator[None]:
    """Surround stock's constructor: choose the backend, lift its refusals of what we can save, add our callbacks.

    `keywords` are the constructor's other arguments.
    """
    version_check.check()
    if is_torch_xla_available() or is_sagemaker_mp_enabled():
        raise UnsupportedSetupError("XLA devices and SageMaker model parallelism cannot be saved. Use stock Trainer.")
    if args is not None and urls.is_url(args.output_dir):
        raise UnsupportedSetupError(
            "output_dir is a URL, and must be a folder. Checkpoints are committed there first: give the URL as the "
            "setting remote (--fsdp_safe_remote), and they are then uploaded in the background."
        )
    if args is not None and urls.is_url(args.resume_from_checkpoint):
        urls.location_of(str(args.resume_from_checkpoint))  # Refuses credentials, which training_args.bin would keep.
    on_signal = context.config.enable_jit_checkpoint or getattr(args, "enable_jit_checkpoint", False)
    with contextlib.ExitStack() as patches:
        if args is not None:
            _choose_backend(context, model, args, Construction(context.user_class, keywords))
            if hasattr(args, "enable_jit_checkpoint"):  # Stock's callback would let each rank decide alone.
                patches.enter_context(replaced(args, "enable_jit_checkpoint", False))
        patches.enter_context(_accepting_sharded_model(context.trainer, model, args))
        yield
    trainer = context.trainer
    _refuse_unknown_groups(trainer)
    callbacks = trainer.callback_handler.callbacks
    callbacks.insert(0, FSDPSafeCallback(trainer))
    if on_signal and not any(isinstance(callback, SaveOnSignalCallback) for callback in callbacks):
        trainer.add_callback(SaveOnSignalCallback(timeout=context.config.timeout))
    if trainer.args.push_to_hub:
        hub.keep_out_of_uploads(
            [f"{folders.HIDDEN_PREFIX}*", f"{DAMAGED_PREFIX}checkpoint-*", f"{EARLIER_PREFIX}checkpoint-*"]
        )


def _choose_backend(context: TrainerContext, model: Any, args: TrainingArguments, given: Construction) -> None:
    shards = (
        compat.asks_for_fsdp(args)
        or compat.asks_for_deepspeed(args)
        or getattr(args, "parallelism_config", None)
        or context.config.fallback not in ("auto", "never")
    )
    if shards:
        _shard_on_cpu_too(args)
    fall_back_if_needed(context.config, model, args, given, context.ranks)
    if compat.asks_for_deepspeed(args):
        keep_triton_cache_local()
        assert args.deepspeed_plugin
        config = args.deepspeed_plugin.deepspeed_config
        zero.refuse_unsupported(config)
        if compat.autotp_size(config) > 1:
            # Stock counts each rank as a batch here, which ZeRO-3 rejects. DeepSpeed works it out if it is absent.
            config.pop("train_batch_size", None)
        if registry.is_distributed():
            connect_deepspeed()  # `model_init` and a reference model meet ZeRO-3 before any engine has done so.


def _shard_on_cpu_too(args: TrainingArguments) -> None:
    if args.device.type == "cpu" and registry.is_distributed():
        enable_cpu_sharding()


@contextlib.contextmanager
def _accepting_sharded_model(trainer: Trainer, model: Any, args: TrainingArguments | None) -> Iterator[None]:
    """Let the constructor accept a model that a `DistributedConfig` has sharded, also one from `model_init`."""
    with contextlib.ExitStack() as patches:

        def accept(model: Any) -> None:
            _refuse_parallelism(model, args)
            if args is not None and compat.is_sharded_on_load(model):
                _shard_on_cpu_too(args)
                patches.enter_context(replaced(args, "save_only_model", True))  # Stock cannot save its optimizer.

        accept(model)
        patches.enter_context(trainer_instance.after_model_init(trainer, accept))
        yield


def _refuse_parallelism(model: Any, args: TrainingArguments | None) -> None:
    """Raise for the kinds of parallelism that cannot be saved, by name."""
    if (getattr(getattr(getattr(model, "config", None), "distributed_config", None), "pp_size", None) or 1) > 1:
        raise UnsupportedSetupError(
            "pipeline parallelism (pp_size) cannot be saved. Use tensor parallelism, expert parallelism or FSDP."
        )
    if args is not None and compat.is_sharded_on_load(model) and compat.asks_for_deepspeed(args):
        raise UnsupportedSetupError(
            "a DistributedConfig has sharded the model, which DeepSpeed cannot take over. Leave out one of the two, "
            "and set fallback='never' (--fsdp_safe_fallback never) if the fallback has chosen DeepSpeed."
        )
    if (getattr(model, "tp_size", None) or 1) > 1 and not compat.is_sharded_on_load(model):
        raise UnsupportedSetupError(
            f"tensor parallelism in transformers {transformers.__version__} cannot be saved, since it keeps some parts "
            "of weights as plain tensors. Use a version whose from_pretrained shards by a DistributedConfig."
        )


def _refuse_unknown_groups(trainer: Trainer) -> None:
    """Raise if accelerate would give different batches to the ranks of a tensor-parallel group.

    Stock tells it about the groups from the model, which does not exist yet if it comes from `model_init`.
    """
    size = getattr(trainer.model, "tp_size", None) or 1
    config, groups = getattr(trainer.accelerator, "parallelism_config", None), trainer.args.world_size // size
    if size > 1 and not (config and (config.tp_size, config.dp_shard_size) == (size, groups)):
        raise UnsupportedSetupError(
            f"the model has tp_size={size}, which accelerate cannot learn from model_init, so the ranks that must "
            "share a batch would get different ones. Pass the model itself, or give TrainingArguments "
            f"parallelism_config=ParallelismConfig(tp_size={size}, dp_shard_size={groups})."
        )
