"""Knows what the `on_save` of each of transformers' trackers does, and lets some of them upload from another thread."""

import contextlib
import enum
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch, SideEffect
from trainer_fsdp_fix.hf.patches.overlay import Overlay

_MODULE = "transformers.integrations.integration_utils"

ON_SAVE = Patch(
    "transformers:TrainerCallback.on_save",
    reason="Does nothing after a background save, on a tracker's callback whose upload a thread makes instead.",
    lifetime=Lifetime.BLOCK,
)
MLFLOW_RUNS = SideEffect(
    "`_active_run_stack` of `mlflow.tracking.fluent`",
    reason="MLflow keeps one for each thread. That of the upload's thread gets the active run of training. If MLflow "
    "no longer has it, saves block.",
    lifetime=Lifetime.BLOCK,
)


class OnSave(enum.Enum):
    """What a callback's `on_save` needs."""

    IGNORES_FOLDER = enum.auto()
    CAN_RUN_LATER = enum.auto()
    NEEDS_FOLDER_NOW = enum.auto()


def classify(callback: Any) -> OnSave:
    """Return what a callback's `on_save` needs. Whatever is not known here needs the finished folder at once."""
    try:
        return _classify(callback)
    except AttributeError:  # A release of transformers has renamed a setting.
        return OnSave.NEEDS_FOLDER_NOW


def _classify(callback: Any) -> OnSave:
    tracker, needs = tracker_of(callback, "on_save"), OnSave.NEEDS_FOLDER_NOW
    if tracker in ("TrackioCallback", "SwanLabCallback"):
        uploads = False
    elif tracker == "WandbCallback":
        uploads, needs = callback._log_model == "checkpoint", OnSave.CAN_RUN_LATER
    elif tracker == "MLflowCallback":  # DagsHub's callback inherits this `on_save`.
        uploads = callback._log_artifacts
        if _mlflow_runs() is not None:
            needs = OnSave.CAN_RUN_LATER
    elif tracker == "ClearMLCallback":  # It edits the task that training logs to, which may not be thread-safe.
        uploads = callback._log_model
    elif tracker == "NeptuneCallback":  # Each evaluation changes whether it uploads, and it stops and reopens its run.
        uploads = callback._log_checkpoints is not None
    elif tracker == "DVCLiveCallback":  # It adds the whole output folder, in which the next save would be under way.
        uploads = callback._log_model == "all"
    elif tracker == "FlyteCallback":  # A retried task resumes from this copy, so it must not lag behind training.
        uploads = callback.sync_checkpoints
    else:
        uploads = True
    return needs if uploads else OnSave.IGNORES_FOLDER


def tracker_of(callback: Any, event: str) -> str | None:
    """Return the name of the stock tracker class that defines a callback's `event` method, or `None` if none does."""
    function = getattr(getattr(callback, event, None), "__func__", None)
    if function is None or function.__module__ != _MODULE or hasattr(function, "__wrapped__"):
        return None
    return function.__qualname__.partition(".")[0]


def postponed_on_save(
    callback: Any, args: TrainingArguments, state: TrainerState, control: TrainerControl
) -> Callable[[], object]:
    """Return the call of an `on_save` that can run later, for any thread. Call this on the training thread."""
    tracker, on_save = tracker_of(callback, "on_save"), callback.on_save.__func__
    if tracker == "WandbCallback" and callback._wandb.run is not None:
        # The artifact's metadata are the run's latest metrics, which later steps overwrite.
        callback = Overlay(callback, _wandb=Overlay(callback._wandb, summary=dict(callback._wandb.summary)))
    run = callback._ml_flow.active_run() if tracker == "MLflowCallback" else None
    call = functools.partial(on_save, callback, args, state, control)
    return call if run is None else _in_mlflow_run(run)(call)


def without_on_save(callback: Any) -> contextlib.AbstractContextManager[None]:
    """Make a callback's `on_save` do nothing for a block."""
    return ON_SAVE.replaced(lambda *_, **__: None, on=callback)


@contextlib.contextmanager
def _in_mlflow_run(run: object) -> Iterator[None]:
    """Make `run` this thread's active run. The public way to leave a run would mark it as finished."""
    runs = _mlflow_runs()
    assert runs is not None
    if run in runs:  # An early release of MLflow, in which all threads share one list.
        yield
        return
    runs.append(run)
    try:
        yield
    finally:
        runs.remove(run)


def _mlflow_runs() -> list[object] | None:
    """Return the list of this thread's active runs, if MLflow keeps it in a way that we know."""
    stack: Any = getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_run_stack", None)
    runs = stack.get() if hasattr(stack, "get") else stack
    return runs if isinstance(runs, list) else None
