"""Decides whether a run falls back to DeepSpeed, and to which config. It measures nothing and changes nothing."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from trainer_fsdp_fix.config import ZERO_CONFIGS, FSDPSafeConfig
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf.fallback.memory_estimate import Estimate, Hardware, ModelSize, Strategy, estimate

_HOW_TO_DISABLE = 'Set fallback="never" (--fsdp_safe_fallback never)'


class Decision(NamedTuple):
    """What to do about the fallback, and what to tell the user."""

    choice: str | None = None
    """The DeepSpeed config to switch to, as a bundled name or a path. `None` leaves the run as it is."""
    message: str | None = None
    """The warning to log, if any."""


def decide(
    config: FSDPSafeConfig,
    hardware: Hardware,
    size: ModelSize | None,
    smoke_test_failure: str | None = None,
    obstacle: str | None = None,
) -> Decision:
    """Return whether to switch to DeepSpeed, and to which config.

    Args:
        config: The settings. `fallback="auto"` switches after a failed smoke test, or on a GPU in `fallback_gpus`.
        hardware: The machines of the job.
        size: The model's size, or `None` if it is yet to be built.
        smoke_test_failure: What went wrong in the FSDP smoke test, if anything did.
        obstacle: Why this run cannot be switched, if the caller knows a reason.

    Raises:
        UnsupportedSetupError: FSDP failed the smoke test or the user named a config, and the run cannot be switched.
    """
    if config.fallback == "never":
        return Decision()
    choice: str | None
    if config.fallback != "auto":
        reason, choice, must_switch = f"fallback is {config.fallback}", str(config.fallback), True
    elif smoke_test_failure:
        reason = f"FSDP failed the start-up drill ({smoke_test_failure})"
        choice, must_switch = fastest_config_that_fits(size, hardware), True
    elif gpu_name := _first_listed_gpu(hardware.gpu_names, config.fallback_gpus):
        reason = f"the GPUs are {gpu_name}"
        choice, must_switch = fastest_config_that_fits(size, hardware), False
    else:
        return Decision()

    obstacle = obstacle or _obstacle_in_hardware(hardware, choice)
    if obstacle is None:
        message = f"Training with DeepSpeed ({choice}) because {reason}. {_HOW_TO_DISABLE} to turn this off."
        return Decision(choice, message)
    if must_switch:
        raise UnsupportedSetupError(f"{reason}, but {obstacle}. {_HOW_TO_DISABLE} to train as configured all the same.")
    return Decision(message=f"Staying on FSDP: {reason}, but {obstacle}. {_HOW_TO_DISABLE} to silence this.")


def fastest_config_that_fits(size: ModelSize | None, hardware: Hardware) -> str | None:
    """Return the name of the fastest bundled ZeRO config that fits in memory, or `None` if none does."""
    if size is None:
        return Strategy.ZERO3.value  # It shards all that FSDP does, so it is the safe choice for an unknown model.
    # DeepSpeed moves a model that is built already onto the GPU whole, before stage 3 partitions it.
    if not Estimate(gpu=size.weight_bytes).fits(hardware):
        return None
    return next((name for name in ZERO_CONFIGS if estimate(Strategy(name), size, hardware).fits(hardware)), None)


def _first_listed_gpu(gpu_names: Iterable[str], listed_models: Iterable[str]) -> str | None:
    """Return the first name that contains a listed model as a whole word: `A40` is not found in `RTX A4000`."""
    patterns = [rf"(?<![a-z0-9]){re.escape(model)}(?![a-z0-9])" for model in listed_models]
    for name in gpu_names:
        if any(re.search(pattern, name, re.IGNORECASE) for pattern in patterns):
            return name
    return None


def _obstacle_in_hardware(hardware: Hardware, choice: str | None) -> str | None:
    if not hardware.has_deepspeed:
        return "DeepSpeed is not installed on every node (pip install deepspeed ninja)"
    if choice is None:
        return "no bundled DeepSpeed config fits in memory"
    return None
