"""Saves and restores a trainer's learning-rate scheduler together with its optimizer."""

from dataclasses import dataclass
from typing import Any

from typing_extensions import override

from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite
from trainer_fsdp_fix.checkpoint.state import param_groups
from trainer_fsdp_fix.checkpoint.state.item import Restore, StatefulItem
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.formats.filenames import SCHEDULER
from trainer_fsdp_fix.hf.trainer.added_parameters import AddedParameters


@dataclass(frozen=True)
class SchedulerState(StatefulItem):
    """The scheduler of `optimizer`, restored only if that is. Load it first, since it sets learning rates."""

    scheduler: Any
    optimizer: OptimizerState
    added: AddedParameters | None = None
    """For a load, the parameters that may have brought groups with schedules of their own."""

    @override
    def writes(self, ranks: Ranks) -> list[BytesWrite]:
        if not ranks.is_main or self.scheduler is None:
            return []
        return [BytesWrite.pickled(SCHEDULER, self.scheduler.state_dict(), "the scheduler's state")]

    @override
    def prepare_load(self, source: CheckpointSource) -> Restore:
        state = source.read_state(SCHEDULER)

        def restore() -> None:
            matches = self.optimizer.group_matches
            if matches is None:
                return
            if state is not None:
                if self.added:
                    self.added.extend_schedule(self.scheduler, param_groups.regrouped(state, matches))
                param_groups.restore_scheduler(self.scheduler, state, matches)
            elif not source.has_manifest:
                raise DamagedCheckpointError(f"{SCHEDULER} is missing. Resume from an earlier checkpoint.")

        return restore
