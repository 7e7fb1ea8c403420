"""Gives a resumed optimizer the parameters that a callback added to it in mid-run, for example to unfreeze a block.

The callback may add them again when training resumes, or may never fire again. So this runs just before the first
forward pass, and adds only what is still missing then.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from trainer_fsdp_fix.backends.base import Backend
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.optimizer_metadata import SavedGroup
from trainer_fsdp_fix.checkpoint.state import param_groups
from trainer_fsdp_fix.errors import OptimizerMismatchError
from trainer_fsdp_fix.hf.patches.trainer_instance import replace_add_param_group
from trainer_fsdp_fix.sharding.names import OPTIMIZER


class AddedParameters:
    """The parameters `names`, which joined the optimizer after the start of the run that saved `saved_groups`."""

    def __init__(self, names: Collection[str], saved_groups: Sequence[SavedGroup]) -> None:
        self._names, self._saved_groups = set(names), saved_groups
        self._guessed_schedules: range = range(0)
        self._was_added_twice = False

    @classmethod
    def of(cls, source: CheckpointSource) -> "AddedParameters":
        """Return the added parameters that a checkpoint lists. Checkpoints of other programs list none."""
        if not (source.has_manifest and source.holds(OPTIMIZER)):
            return cls((), ())
        metadata = source.optimizer(OPTIMIZER).metadata
        return cls(metadata.added, metadata.groups)

    def are_missing_from(self, live: LiveOptimizer) -> bool:
        """Return whether an optimizer lacks any of the added parameters."""
        return not self._names <= live.names

    def add_to(self, live: LiveOptimizer, backend: Backend) -> None:
        """Put each missing parameter back in the group that it had, and make it trainable."""
        missing, registered = self._names - live.names, set(map(id, backend.model.parameters()))
        candidates = [one for one in backend.optimizer_params() if id(one.param) in registered]
        params = {segment.name: one.param for one in candidates for segment in one.segments}
        matches = param_groups.match_groups([group.names for group in live.groups], self._saved_groups)
        added: set[int] = set()
        for index, saved in enumerate(self._saved_groups):
            found = {id(params[name]): params[name] for name in saved.names if name in missing and name in params}
            for param in found.values():
                param.requires_grad_(True)
            if found and index < len(live.groups) and matches[index] == index:
                live.groups[index].options["params"].extend(found.values())
            elif found:
                live.optimizer.add_param_group({"params": list(found.values())})
            added.update(found)
        if added:
            self._ignore_second_addition(live.optimizer, added)

    def extend_schedule(self, scheduler: Any, state: Mapping[str, Any]) -> None:
        """Give each new group the first group's schedule function, since those are not saved. See `check_schedule`."""
        if not self._names:
            return
        functions = getattr(scheduler, "lr_lambdas", [])
        self._guessed_schedules = range(len(functions), len(state.get("lr_lambdas", ())))
        functions.extend(functions[0] for _ in self._guessed_schedules)

    def check_schedule(self, scheduler: Any) -> None:
        """Raise unless the functions that were assumed give the learning rates that were saved."""
        if not isinstance(scheduler, LambdaLR):
            return
        for index in self._guessed_schedules:
            rate = scheduler.base_lrs[index] * scheduler.lr_lambdas[index](scheduler.last_epoch)
            if not math.isclose(rate, scheduler.optimizer.param_groups[index]["lr"]):
                raise OptimizerMismatchError(
                    f"parameter group {index} was added in mid-run with a schedule of its own, which cannot be saved. "
                    "Let the callback add the group again in on_train_begin when the run resumes."
                )

    def trim_schedule(self, scheduler: Any) -> None:
        """Shorten the scheduler's lists again, if a callback has lengthened them for a group that it added twice."""
        if self._was_added_twice:
            self._was_added_twice = False
            for name in param_groups.PER_GROUP:
                del getattr(scheduler, name, [])[len(scheduler.optimizer.param_groups) :]

    def _ignore_second_addition(self, optimizer: torch.optim.Optimizer, added: Collection[int]) -> None:
        """Make `add_param_group` skip a group of parameters that `add_to` has put back. `added` has their ids."""
        add_param_group = optimizer.add_param_group

        def add_unless_present(param_group: dict[str, Any]) -> None:
            given = param_group["params"]
            params: list[Any] = [given] if isinstance(given, torch.Tensor) else list(given)
            if params and all(id(param) in added for param in params):
                self._was_added_twice = True
            else:
                add_param_group({**param_group, "params": params})

        replace_add_param_group(optimizer, add_unless_present)
