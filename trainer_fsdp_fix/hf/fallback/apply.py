"""Decides on the fallback on all ranks, and rewrites `TrainingArguments` for DeepSpeed before `Trainer` reads them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.utils import DeepSpeedPlugin
from torch import nn
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from trainer_fsdp_fix.backends.meta_device import materialise
from trainer_fsdp_fix.config import ZERO_CONFIGS, FSDPSafeConfig, bundled_config
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.fallback import smoke_test
from trainer_fsdp_fix.hf.fallback.hardware import describe_hardware
from trainer_fsdp_fix.hf.fallback.memory_estimate import Hardware
from trainer_fsdp_fix.hf.fallback.policy import Decision, Run, decide_as_named, decide_automatically, reason_to_switch
from trainer_fsdp_fix.hf.fallback.run_description import Construction, deepspeed_precision, describe_run, optimizer_name
from trainer_fsdp_fix.hf.patches.environment import clear_fsdp_variables
from trainer_fsdp_fix.messages import logger


def fall_back_if_needed(
    config: FSDPSafeConfig, model: nn.Module | None, args: TrainingArguments, given: Construction, ranks: Ranks
) -> None:
    """Switch `args` to DeepSpeed if `config.fallback` calls for it. Every rank must call it.

    Args:
        config: The settings, of which `fallback` and `fallback_gpus` are read.
        model: The model before any wrapping, or `None` if `model_init` is yet to build it.
        args: The run's arguments, which a switch changes in place.
        given: The trainer's class, and the other arguments of its constructor.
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
    with ranks.together("choose between FSDP and DeepSpeed"):
        hardware = describe_hardware(args.device, ranks)
        smoke_test.check_collective(args.device, ranks)

        def describe() -> Run:
            # All ranks decide from rank 0's view of the model, so that they decide alike.
            return ranks.broadcast("run", describe_run(model, args, plugin, given, hardware))

        if config.fallback == "auto":
            failure = smoke_test.run_smoke_test(plugin, args.device, ranks)
            decision = _decide_after_smoke_test(config, hardware, failure, describe)
        else:
            choice = str(config.fallback)
            stage = ranks.broadcast("stage", _read_zero_config(choice)["zero_optimization"]["stage"])
            decision = decide_as_named(choice, stage, hardware, describe())
        if decision.choice:
            settings, precision = _read_zero_config(decision.choice), deepspeed_precision(model, args)
            recompute = bool(plugin and plugin.activation_checkpointing)
            _rewrite_arguments(args, settings, precision, activation_checkpointing=recompute)
            if model is not None:
                # Under `cpu_ram_efficient_loading`, a new head is still on the meta device on some ranks.
                materialise(model)
                _broadcast_buffers(model, ranks)
    if decision.message and ranks.is_main:
        logger.warning(decision.message)


def _decide_after_smoke_test(
    config: FSDPSafeConfig, hardware: Hardware, failure: smoke_test.Failure | None, describe: Callable[[], Run]
) -> Decision:
    if failure and not failure.fsdp_is_to_blame:  # DeepSpeed needs a temporary folder and memory too.
        return Decision(message=f"Staying on FSDP. The start-up drill failed through no fault of FSDP: {failure.cause}")
    reason = reason_to_switch(config, hardware, failure.cause if failure else None)
    if reason is None:
        return Decision()
    return decide_automatically(reason, hardware, describe(), fsdp_works=failure is None)


def _read_zero_config(choice: str) -> dict[str, Any]:
    """Return the DeepSpeed settings in a bundled config, given by name, or in the user's file, given by path."""
    path = Path(bundled_config(choice) if choice in ZERO_CONFIGS else choice)
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not JSON: {error}. Correct it, or name a bundled config.") from error
    if not isinstance(settings, dict) or not isinstance(settings.get("zero_optimization"), dict):
        raise CheckpointError(f"{path} has no zero_optimization section, so it is no ZeRO config.")
    stage = settings["zero_optimization"].get("stage")
    if type(stage) is not int or not 0 <= stage <= 3:
        raise CheckpointError(f"zero_optimization.stage in {path} is {json.dumps(stage)}. Write 1, 2 or 3, unquoted.")
    return settings


def _rewrite_arguments(args: Any, settings: dict[str, Any], precision: str, *, activation_checkpointing: bool) -> None:
    """Leave `args` and the environment as if the user had passed `deepspeed=settings` and never asked for FSDP."""
    if not optimizer_name(args).startswith("adamw_torch"):
        settings.setdefault("zero_force_ds_cpu_optimizer", False)  # accelerate would replace any optimizer with Adam.
    clear_fsdp_variables()
    args.fsdp, args.fsdp_plugin_args, args.parallelism_config = [], None, None
    compat.set_mixed_precision(args, precision)
    if activation_checkpointing:
        compat.enable_activation_checkpointing(args)
        if not compat.IS_V5:  # Version 4 defaults to reentrant, where frozen embeddings leave adapters no gradients.
            args.gradient_checkpointing_kwargs = {"use_reentrant": False} | (args.gradient_checkpointing_kwargs or {})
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
