"""`StatefulItem`: one named part of a run's state, which knows what to write and how to restore itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.save.plan import Captured
from trainer_fsdp_fix.checkpoint.save.snapshot import Snapshots
from trainer_fsdp_fix.checkpoint.save.writes import Write
from trainer_fsdp_fix.distributed.ranks import Ranks

Restore = Callable[[], None]
"""Changes live state to what a checkpoint holds. Every rank calls it."""


class StatefulItem(ABC):
    """Something that `CheckpointManager` saves and loads, such as a model's weights or a scheduler.

    An item may hold views of live memory, so make it anew for each save or load. All ranks must have the same items in
    the same order, because both methods may use collectives.
    """

    @abstractmethod
    def writes(self, ranks: Ranks) -> Sequence[Write]:
        """Return what this rank has to write. The `TensorWrite`s must have the same names on every rank."""

    def capture(self, snapshots: Snapshots, ranks: Ranks) -> Captured:
        """Return the item as it is now, with its tensors in a snapshot. It must use no collective.

        The default calls `writes`, so an item whose `writes` uses a collective must override this to be captured.
        """
        writes = [snapshots.of(write) for write in self.writes(ranks)]
        return Captured(lambda _: writes)

    @abstractmethod
    def prepare_load(self, source: CheckpointSource) -> Restore | None:
        """Check that a checkpoint fits this item, without changing the item.

        Returns what restores it, or `None` if there is nothing to restore. No item is restored until all have been
        prepared on all ranks, so an error here leaves the whole run as it was.
        """
