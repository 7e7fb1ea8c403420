"""Takes the decision, on all ranks, and rewrites `TrainingArguments` before `Trainer` reads them."""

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
from trainer_fsdp_fix.messages import logger

_FSDP_VARIABLES = ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING", "ACCELERATE_USE_PARALLELISM_CONFIG")


def fall_back_if_needed(config: FSDPSafeConfig, model: nn.Module | None, args: TrainingArguments, ranks: Ranks) -> None:
    """A collective."""
    uses_fsdp = compat.asks_for_fsdp(args)
    if config.fallback == "never" or compat.asks_for_deepspeed(args) or (config.fallback == "auto" and not uses_fsdp):
        return
    if ranks.size == 1:
        logger.warning("fallback has no effect in a single process. Start several ranks with a launcher.")
        return
    plugin, precision = compat.fsdp_plugin_of(args) if uses_fsdp else None, _precision(model, args)
    with ranks.together("choose between FSDP and DeepSpeed"):
        hardware = describe_hardware(args.device, ranks)
        smoke_test.check_collective(args.device, ranks)
        failure = smoke_test.run_smoke_test(plugin, args.device, ranks) if config.fallback == "auto" else ""
        size = None if model is None else describe_model(model, 4 if precision == "no" else 2)
        size, obstacle = ranks.broadcast("model size", (size, _obstacle(model, args)))
        choice, message = decide(config, hardware, size, failure, obstacle)
        if choice:
            _switch(args, _read(choice), precision, recompute=bool(plugin and plugin.activation_checkpointing))
            if model is not None:
                materialise(model)  # Under efficient loading, a new head is real on some ranks only.
                _share_buffers(model, ranks)
    if message and ranks.is_main:
        logger.warning(message)


def _precision(model: nn.Module | None, args: TrainingArguments) -> str:
    """DeepSpeed has no pure bf16: a model that was loaded in bf16 gets fp32 masters, as under mixed precision."""
    asked = compat.mixed_precision_of(args)
    is_bf16 = model is not None and any(param.dtype == torch.bfloat16 for param in model.parameters())
    return "bf16" if asked == "no" and is_bf16 else asked


def _obstacle(model: nn.Module | None, args: TrainingArguments) -> str:
    parallelism = getattr(args, "parallelism_config", None)
    sizes = [
        getattr(parallelism, f"{kind}_size", None) or os.environ.get(f"PARALLELISM_CONFIG_{kind.upper()}_SIZE", 1)
        for kind in ("cp", "sp")
    ]
    if model is not None and (backend_of(model).sharded or any(param.is_meta for param in model.parameters())):
        return "the model is sharded already, or on the meta device"
    if max(map(int, sizes)) > 1 or compat.mixed_precision_of(args) == "fp8":
        return "context parallelism and fp8 do not carry over to DeepSpeed"
    if compat.has_accelerator():
        return "the script has made an Accelerator already"
    return ""


def _read(choice: str) -> dict[str, Any]:
    path = Path(bundled_config(choice) if choice in ZERO_CONFIGS else choice)
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not JSON: {error}. Correct it, or name a bundled config.") from error
    if not isinstance(settings, dict) or "zero_optimization" not in settings:
        raise CheckpointError(f"{path} has no zero_optimization section, so it is no ZeRO config.")
    return settings


def _switch(args: Any, settings: dict[str, Any], precision: str, *, recompute: bool) -> None:
    if not str(getattr(args.optim, "value", args.optim)).startswith("adamw_torch"):
        settings.setdefault("zero_force_ds_cpu_optimizer", False)  # accelerate would replace any optimizer with Adam.
    for name in _FSDP_VARIABLES:
        os.environ.pop(name, None)
    args.fsdp, args.fsdp_plugin_args, args.parallelism_config = [], None, None
    compat.set_mixed_precision(args, precision)
    if recompute:
        compat.enable_activation_checkpointing(args)
    args.deepspeed = settings
    args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(settings)
    args.hf_deepspeed_config.trainer_config_process(args)
    args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)


def _share_buffers(model: nn.Module, ranks: Ranks) -> None:
    """Under `cpu_ram_efficient_loading` most ranks have loaded nothing. DeepSpeed sends rank 0's parameters only."""
    values = ranks.broadcast("buffers", [buffer.cpu() for buffer in model.buffers()] if ranks.is_main else [])
    for buffer, value in zip(model.buffers(), values, strict=True):
        buffer.copy_(value)
