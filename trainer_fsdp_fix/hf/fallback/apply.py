"""Decides on the fallback on all ranks, and rewrites `TrainingArguments` for DeepSpeed before `Trainer` reads them."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import DeepSpeedPlugin
from torch import nn
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.meta_device import materialise
from trainer_fsdp_fix.config import ZERO_CONFIGS, FSDPSafeConfig, bundled_config
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.fallback import smoke_test
from trainer_fsdp_fix.hf.fallback.hardware import describe_hardware, describe_model
from trainer_fsdp_fix.hf.fallback.policy import decide
from trainer_fsdp_fix.hf.patches.environment import clear_fsdp_variables
from trainer_fsdp_fix.messages import logger


def fall_back_if_needed(config: FSDPSafeConfig, model: nn.Module | None, args: TrainingArguments, ranks: Ranks) -> None:
    """Switch `args` to DeepSpeed if `config.fallback` calls for it. Every rank must call it.

    Args:
        config: The settings, of which `fallback` and `fallback_gpus` are read.
        model: The model before any wrapping, or `None` if `model_init` is yet to build it.
        args: The run's arguments, which a switch changes in place.
        ranks: All ranks of the job.

    Raises:
        UnsupportedSetupError: An all-reduce fails, or a switch is needed and cannot be made.
        CheckpointError: `config.fallback` names a file that is no ZeRO config.
    """
    uses_fsdp = compat.asks_for_fsdp(args)
    if config.fallback == "never" or compat.asks_for_deepspeed(args):
        return
    if config.fallback == "auto" and not uses_fsdp:
        return
    if ranks.size == 1:
        logger.warning("fallback has no effect in a single process. Start several ranks with a launcher.")
        return
    plugin = compat.fsdp_plugin_of(args) if uses_fsdp else None
    precision = _deepspeed_precision(model, args)
    with ranks.together("choose between FSDP and DeepSpeed"):
        hardware = describe_hardware(args.device, ranks)
        smoke_test.check_collective(args.device, ranks)
        failure = smoke_test.run_smoke_test(plugin, args.device, ranks) if config.fallback == "auto" else None
        size = None if model is None else describe_model(model, bytes_per_value=4 if precision == "no" else 2)
        # All ranks decide from rank 0's view of the model, so that they decide alike.
        size, obstacle = ranks.broadcast("model size", (size, _obstacle_to_switching(model, args)))
        decision = decide(config, hardware, size, failure, obstacle)
        if decision.choice:
            recompute = bool(plugin and plugin.activation_checkpointing)
            _rewrite_arguments(args, _read_zero_config(decision.choice), precision, activation_checkpointing=recompute)
            if model is not None:
                # Under `cpu_ram_efficient_loading`, a new head is still on the meta device on some ranks.
                materialise(model)
                _broadcast_buffers(model, ranks)
    if decision.message and ranks.is_main:
        logger.warning(decision.message)


def _deepspeed_precision(model: nn.Module | None, args: TrainingArguments) -> str:
    """Return the `mixed_precision` setting to give DeepSpeed.

    DeepSpeed has no pure bf16, so a model that was loaded in bf16 trains in mixed precision, with fp32 master weights.
    """
    asked = compat.mixed_precision_of(args)
    is_bf16 = model is not None and any(param.dtype == torch.bfloat16 for param in model.parameters())
    return "bf16" if asked == "no" and is_bf16 else asked


def _obstacle_to_switching(model: nn.Module | None, args: TrainingArguments) -> str | None:
    """Return why this run cannot be switched to DeepSpeed, or `None` if it can."""
    if model is not None and (backend_of(model).sharded or any(param.is_meta for param in model.parameters())):
        return "the model is sharded already, or on the meta device"
    if _splits_sequences(args) or compat.mixed_precision_of(args) == "fp8":
        return "context parallelism and fp8 do not carry over to DeepSpeed"
    if compat.has_accelerator():
        return "the script has made an Accelerator already"
    return None


def _splits_sequences(args: TrainingArguments) -> bool:
    """Return whether the arguments or the launcher ask for context or sequence parallelism."""
    parallelism = getattr(args, "parallelism_config", None)
    for setting in ("cp_size", "sp_size"):
        size = getattr(parallelism, setting, None) or os.environ.get(f"PARALLELISM_CONFIG_{setting.upper()}", 1)
        if int(size) > 1:
            return True
    return False


def _read_zero_config(choice: str) -> dict[str, Any]:
    """Return the DeepSpeed settings in a bundled config, given by name, or in the user's file, given by path."""
    path = Path(bundled_config(choice) if choice in ZERO_CONFIGS else choice)
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not JSON: {error}. Correct it, or name a bundled config.") from error
    if not isinstance(settings, dict) or "zero_optimization" not in settings:
        raise CheckpointError(f"{path} has no zero_optimization section, so it is no ZeRO config.")
    return settings


def _rewrite_arguments(args: Any, settings: dict[str, Any], precision: str, *, activation_checkpointing: bool) -> None:
    """Leave `args` and the environment as if the user had passed `deepspeed=settings` and never asked for FSDP."""
    optimizer_name = str(getattr(args.optim, "value", args.optim))
    if not optimizer_name.startswith("adamw_torch"):
        settings.setdefault("zero_force_ds_cpu_optimizer", False)  # accelerate would replace any optimizer with Adam.
    clear_fsdp_variables()
    args.fsdp, args.fsdp_plugin_args, args.parallelism_config = [], None, None
    compat.set_mixed_precision(args, precision)
    if activation_checkpointing:
        compat.enable_activation_checkpointing(args)
    args.deepspeed = settings
    args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(settings)
    args.hf_deepspeed_config.trainer_config_process(args)
    args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)


def _broadcast_buffers(model: nn.Module, ranks: Ranks) -> None:
    """Copy rank 0's buffers to all ranks.

    Under `cpu_ram_efficient_loading` most ranks have loaded nothing, and DeepSpeed broadcasts only the parameters.
    """
    values = ranks.broadcast("buffers", [buffer.cpu() for buffer in model.buffers()] if ranks.is_main else [])
    for buffer, value in zip(model.buffers(), values, strict=True):
        buffer.copy_(value)
