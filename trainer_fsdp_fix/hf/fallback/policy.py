"""Whether to fall back, and to which config. A pure function of descriptions."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from trainer_fsdp_fix.config import ZERO_CONFIGS, FSDPSafeConfig
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf.fallback.memory_estimate import Estimate, Hardware, ModelSize, estimate

_NO_DEEPSPEED = "DeepSpeed is not installed on every node (pip install deepspeed ninja)"
_OFF = 'Set fallback="never" (--fsdp_safe_fallback never)'


class Decision(NamedTuple):
    """`choice` is a bundled name or a path, or `None` to stay. `message` is the line to log, if any."""

    choice: str | None = None
    message: str = ""


def decide(
    config: FSDPSafeConfig, hardware: Hardware, size: ModelSize | None, smoke_test_failure: str = "", obstacle: str = ""
) -> Decision:
    """`size` is `None` if the model is yet to be built. `obstacle` is a reason why this run cannot be switched."""
    listed = next((name for name in hardware.gpu_names if is_listed(name, config.fallback_gpus)), None)
    choice: str | None
    if config.fallback == "never" or (config.fallback == "auto" and not (smoke_test_failure or listed)):
        return Decision()
    if config.fallback == "auto":
        reason = (
            f"FSDP failed the start-up drill ({smoke_test_failure})" if smoke_test_failure else f"the GPUs are {listed}"
        )
        choice = first_that_fits(size, hardware)
    else:
        reason, choice = f"fallback is {config.fallback}", str(config.fallback)
    obstacle = obstacle or ("" if hardware.has_deepspeed else _NO_DEEPSPEED)
    obstacle = obstacle or ("" if choice else "no bundled DeepSpeed config fits in memory")
    if not obstacle:
        return Decision(choice, f"Training with DeepSpeed ({choice}) because {reason}. {_OFF} to turn this off.")
    if smoke_test_failure or config.fallback != "auto":
        raise UnsupportedSetupError(f"{reason}, but {obstacle}. {_OFF} to train as configured all the same.")
    return Decision(None, f"Staying on FSDP: {reason}, but {obstacle}. {_OFF} to silence this.")


def is_listed(gpu_name: str, models: Iterable[str]) -> bool:
    """By whole words, so that `A40` is not found in `RTX A4000`."""
    return any(re.search(rf"(?<![a-z0-9]){re.escape(model)}(?![a-z0-9])", gpu_name, re.IGNORECASE) for model in models)


def first_that_fits(size: ModelSize | None, hardware: Hardware) -> str | None:
    if size is None:
        return "zero3"  # It shards all that FSDP does.
    # DeepSpeed moves a model that is built already onto the GPU whole, before stage 3 partitions it.
    if not Estimate(size.total * size.width, 0).fits(hardware):
        return None
    return next((name for name in ZERO_CONFIGS if estimate(name, size, hardware).fits(hardware)), None)
