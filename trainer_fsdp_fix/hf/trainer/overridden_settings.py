"""Warns if a checkpoint's optimizer or scheduler has overridden a setting that the script has changed for the resume.

Their state dicts mix settings with running values. The settings are taken to be the arguments of their constructors.
"""

import contextlib
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler

from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import torch_save
from trainer_fsdp_fix.formats.filenames import TRAINING_ARGS
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.messages import listing, logger

_RATE = "learning_rate"
# Arguments of schedulers that are not settings, or that change as the schedule runs.
_NOT_SETTINGS = {"last_epoch", "last_batch_iteration", "verbose", "reset_start"}
# Schedulers keep these arguments once for each parameter group: in the group itself, or in a list of their own.
_SPREAD_IN_GROUPS = {"max_lr", "min_lr", "base_momentum", "max_momentum"}
_SPREAD_IN_LISTS = {"min_lrs", "max_lrs", "base_momentums", "max_momentums"}


class _Setting(NamedTuple):
    name: str
    group: int | None = None
    """The index of the parameter group that has it, or `None` if the scheduler has it."""


class OverriddenSettings:
    """Compares the settings at three moments: as the script made them, as they were loaded, and as training starts.

    Make it before the optimizer is loaded.
    """

    def __init__(self, context: TrainerContext, source: CheckpointSource) -> None:
        self._context = context
        self._wanted = self._read()
        self._overridden: dict[_Setting, Any] = {}
        self._correct_rates(_saved_learning_rate(source))

    def note_load(self, regrouped: Collection[int]) -> None:
        """Note which settings the load has changed. The groups in `regrouped` have had a warning of their own."""
        self._overridden = {
            setting: value
            for setting, value in self._read().items()
            if self._wanted.get(setting, value) != value and (setting.name == _RATE or setting.group not in regrouped)
        }

    def warn(self) -> None:
        """Warn, once, of the loaded values that no callback has replaced."""
        overridden, self._overridden = self._overridden, {}
        if not (overridden and self._context.ranks.is_main):
            return
        now = self._read()
        changes = dict.fromkeys(
            f"{setting.name} is {value}, not {self._wanted[setting]}"
            for setting, value in overridden.items()
            if now.get(setting) == value
        )
        if changes:
            logger.warning(
                "The checkpoint's optimizer and scheduler override this run's settings: %s. To use the new values, set "
                'them in a callback\'s on_train_begin (see "Changing the learning rate" in docs/state.md), or load the '
                "checkpoint with from_pretrained and train without resuming.",
                listing(changes, 8, "; "),
            )

    @property
    def _scheduler(self) -> Any:
        """The trainer's scheduler, without accelerate's wrapper."""
        scheduler = self._context.trainer.lr_scheduler
        return getattr(scheduler, "scheduler", scheduler)

    def _correct_rates(self, saved_rate: object) -> None:
        """Use the training arguments where the optimizer cannot tell whether the script has changed the rate."""
        trainer = self._context.trainer
        has_changed = saved_rate not in (None, trainer.args.learning_rate)
        # DeepSpeed's schedulers save only their position, and compute each rate from this run's config.
        follows_config = hasattr(self._scheduler, "last_batch_iteration")
        for index, group in enumerate(self._context.optimizer().groups):
            setting, has_base = _Setting(_RATE, index), "initial_lr" in group.options
            if follows_config or not (has_base or has_changed):  # Without a base rate, a schedule may have moved `lr`.
                self._wanted.pop(setting, None)
            elif has_changed and self._wanted.get(setting) == saved_rate:  # The optimizer is an earlier `train()`'s.
                self._wanted[setting] = trainer.args.learning_rate

    def _read(self) -> dict[_Setting, Any]:
        live, scheduler = self._context.optimizer(), self._scheduler
        names = (_arguments_of(live.optimizer) | _SPREAD_IN_GROUPS) - {"params", "lr"}
        if any(getattr(one, "cycle_momentum", False) for _, one in _with_inner(scheduler)):
            names -= {"betas", "momentum"}
        values = {}
        for index, group in enumerate(live.groups):
            if group.names:
                values[_Setting(_RATE, index)] = group.options.get("initial_lr", group.options.get("lr"))
                values |= {_Setting(name, index): value for name, value in _among(group.options, names)}
        for label, one in _with_inner(scheduler):
            names = (_arguments_of(one) | _SPREAD_IN_LISTS) - _NOT_SETTINGS
            values |= {_Setting(f"{label}'s {name}"): value for name, value in _among(vars(one), names)}
        return {setting: plain for setting, value in values.items() if (plain := _plain(value)) is not None}


def _with_inner(scheduler: Any, label: str = "the scheduler") -> Iterator[tuple[str, Any]]:
    """Yield a scheduler and those that it chains, each with its name for a message."""
    if scheduler is not None:
        yield label, scheduler
        listed = [one for value in vars(scheduler).values() if isinstance(value, list | tuple) for one in value]
        for index, inner in enumerate(one for one in listed if isinstance(one, LRScheduler)):
            yield from _with_inner(inner, f"{label}'s part {index}")


def _arguments_of(obj: object) -> set[str]:
    constructors = [vars(kind).get("__init__") for kind in type(obj).__mro__]
    return {name for one in constructors if inspect.isfunction(one) for name in inspect.signature(one).parameters}


def _among(values: Mapping[str, Any], names: Collection[str]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in values.items() if name in names]


def _plain(value: object) -> Any:
    """Return a number, a text or a tuple of those, which compares alike on all backends. Anything else gives `None`."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, list | tuple):
        items = tuple(map(_plain, value))
        return None if None in items else items
    return value if isinstance(value, int | float | str) else None


def _saved_learning_rate(source: CheckpointSource) -> object:
    """Return `learning_rate` from the checkpoint's training arguments, if this rank can read that."""
    if TRAINING_ARGS in source.files and source.files.is_on_this_disk(TRAINING_ARGS):
        with contextlib.suppress(CheckpointError, AttributeError, KeyError, TypeError):
            return torch_save.read(source.files.path_of(TRAINING_ARGS)).state["learning_rate"]
    return None
