"""Decides whether a run falls back to DeepSpeed, and to which config. It measures nothing and changes nothing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from packaging.version import Version

from trainer_fsdp_fix.config import ZERO_CONFIGS, FSDPSafeConfig
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf.fallback.memory_estimate import (
    Estimate,
    Fit,
    Hardware,
    ModelSize,
    Setup,
    Strategy,
    estimate,
    zero_weight_bytes,
)
from trainer_fsdp_fix.messages import readable_size

# Earlier releases round a model's buffers, such as rotary frequencies, to 16 bits. That is not to happen unasked.
OLDEST_AUTOMATIC_DEEPSPEED = (0, 20)
# How much more of a GPU a config may need than FSDP, and still count as needing about the same.
_EXTRA_SHARE = 0.05

_HOW_TO_DISABLE = 'Set fallback="never" (--fsdp_safe_fallback never)'


class Conflict(NamedTuple):
    """A feature of a run that ZeRO would break. It rules out an automatic switch."""

    reason: str
    stage: int = 0
    """The lowest stage of ZeRO that breaks it."""
    is_fatal: bool = False
    """Whether the run could not train at all, which also rules out a config that the user has named."""


@dataclass(frozen=True)
class Run:
    """What the policy knows about a run."""

    size: ModelSize | None
    """`None` if the model is yet to be built."""
    setup: Setup
    asks_for_fsdp: bool = True
    obstacle: str | None = None
    """Why the run cannot be switched to any config, if it cannot."""
    conflicts: tuple[Conflict, ...] = ()


class Decision(NamedTuple):
    """What to do about the fallback, and what to tell the user."""

    choice: str | None = None
    """The DeepSpeed config to switch to, as a bundled name or a path. `None` leaves the run as it is."""
    message: str | None = None
    """The warning to log, if any."""


class Selection(NamedTuple):
    """The bundled config that can stand in for FSDP, or else why there is none."""

    strategy: Strategy | None = None
    objection: str | None = None


def reason_to_switch(config: FSDPSafeConfig, hardware: Hardware, fsdp_failure: str | None) -> str | None:
    """Return why `fallback="auto"` wants to switch, if it does: FSDP has failed its smoke test, or a GPU is listed."""
    if fsdp_failure:
        return f"FSDP failed the start-up drill ({fsdp_failure})"
    gpu_name = first_listed_gpu(hardware.gpu_names, config.fallback_gpus)
    return gpu_name and f"the GPUs are {gpu_name}"


def decide_automatically(reason: str, hardware: Hardware, run: Run, *, fsdp_works: bool = True) -> Decision:
    """Decide for `fallback="auto"`, once there is a reason to switch.

    Raises:
        UnsupportedSetupError: FSDP does not work, and the run cannot be switched.
    """
    strategy, objection = None, run.obstacle or deepspeed_objection(hardware)
    if objection is None:
        strategy, objection = select_config(run, hardware, fsdp_works=fsdp_works)
    if strategy:
        return _switch(strategy.value, reason)
    if not fsdp_works:
        raise _refusal(reason, objection)
    return _stay(reason, objection)


def decide_as_named(choice: str, stage: int, hardware: Hardware, run: Run) -> Decision:
    """Decide for a `fallback` that names a config of ZeRO stage `stage`. Memory is then the user's concern.

    Raises:
        UnsupportedSetupError: The run cannot be switched. If only a `Conflict` prevents that and the run asks for FSDP,
            it stays on FSDP instead.
    """
    reason = f"fallback is {choice}"
    if run.obstacle or hardware.deepspeed_version is None:
        raise _refusal(reason, run.obstacle or deepspeed_objection(hardware))
    conflict = next((one for one in run.conflicts if one.is_fatal and one.stage <= stage), None)
    if conflict is None:
        return _switch(choice, reason)
    if not run.asks_for_fsdp:
        raise _refusal(reason, conflict.reason)
    return _stay(reason, conflict.reason)


def select_config(run: Run, hardware: Hardware, *, fsdp_works: bool = True) -> Selection:
    """Return the fastest bundled config that breaks nothing and needs about as little GPU memory as the run's FSDP.

    If there is none and FSDP does not work, return the one that fits with the least GPU memory. Configs that offload
    are considered only if the run's FSDP offloads.
    """
    allowed = [one for one in map(Strategy, ZERO_CONFIGS) if run.setup.fsdp_offloads or not one.offloads]
    conflict = min(run.conflicts, key=lambda one: one.stage, default=None)
    usable = [one for one in allowed if conflict is None or one.zero_stage < conflict.stage]
    if conflict and not usable:
        return Selection(objection=conflict.reason)
    if run.size is None:
        if fsdp_works:
            return Selection(objection="model_init has yet to build the model, so its size is not known")
        return Selection(usable[-1])  # It shards the most.
    weights = zero_weight_bytes(run.size, run.setup)
    if Estimate(weights, weights).fit(hardware) is not Fit.YES:
        return Selection(objection=f"DeepSpeed would first move all {readable_size(weights)} of weights to each GPU")

    fsdp = estimate(Strategy.FSDP, run.size, run.setup, hardware)
    needs = {one: estimate(one, run.size, run.setup, hardware) for one in usable}
    # Activations are the same either way and of unknown size, so compare the state beside them and at its peak.
    extra = {one: max(zero.gpu_at_loss - fsdp.gpu_at_loss, zero.gpu - fsdp.gpu) for one, zero in needs.items()}
    spare = max(0, hardware.device_memory - fsdp.gpu)
    allowance = min(_EXTRA_SHARE * hardware.device_memory, spare / 4)
    fitting = [one for one in usable if needs[one].fit(hardware) is not Fit.NO]
    if equals := [one for one in fitting if extra[one] <= allowance]:
        return Selection(equals[0])
    if fitting and not fsdp_works:
        return Selection(min(fitting, key=extra.__getitem__))
    leanest = min(usable, key=extra.__getitem__)
    if extra[leanest] > allowance:
        objection = f"{leanest.value} would need {readable_size(extra[leanest])} more of each GPU than FSDP"
    else:
        objection = f"{leanest.value} would not fit in memory"
    return Selection(objection=f"{conflict.reason}, and {objection}" if conflict else objection)


def deepspeed_objection(hardware: Hardware) -> str | None:
    """Return why the job's DeepSpeed is not one to switch to automatically, or `None` if it is."""
    if hardware.deepspeed_version is None:
        return "DeepSpeed is not installed on every node (pip install deepspeed ninja)"
    if Version(hardware.deepspeed_version).release < OLDEST_AUTOMATIC_DEEPSPEED:
        oldest = ".".join(map(str, OLDEST_AUTOMATIC_DEEPSPEED))
        return f"an automatic switch needs DeepSpeed {oldest} on every node, and one has {hardware.deepspeed_version}"
    return None


def first_listed_gpu(gpu_names: Iterable[str], listed_models: Iterable[str]) -> str | None:
    """Return the first name that contains a listed model as a whole word: `A40` is not found in `RTX A4000`."""
    patterns = [rf"(?<![a-z0-9]){re.escape(model)}(?![a-z0-9])" for model in listed_models]
    for name in gpu_names:
        if any(re.search(pattern, name, re.IGNORECASE) for pattern in patterns):
            return name
    return None


def _switch(choice: str, reason: str) -> Decision:
    return Decision(choice, f"Training with DeepSpeed ({choice}) because {reason}. {_HOW_TO_DISABLE} to turn this off.")


def _stay(reason: str, objection: str | None) -> Decision:
    return Decision(message=f"Staying on FSDP: {reason}, but {objection}. {_HOW_TO_DISABLE} to silence this.")


def _refusal(reason: str, objection: str | None) -> UnsupportedSetupError:
    return UnsupportedSetupError(f"{reason}, but {objection}. {_HOW_TO_DISABLE} to train as configured all the same.")
