"""`Entry`: what the catalog knows about one checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trainer_fsdp_fix.checkpoint.catalog.naming import EARLIER_PREFIX, Naming
from trainer_fsdp_fix.enums import StrEnum
from trainer_fsdp_fix.errors import CheckpointError, NewerFormatError, UnreadableCheckpointError
from trainer_fsdp_fix.formats.lineage import Lineage


class Status(StrEnum):
    """The state of a checkpoint. The values are what `inspect` prints."""

    WHOLE = "whole"
    WEIGHTS_ONLY = "weights only"
    """Its optimizer's state was never saved, or has been removed."""
    BEING_WRITTEN = "being written"
    """A temporary directory whose job is not known to have ended."""
    INCOMPLETE = "half-written"
    """A save that was never finished. It is deleted only if it is a temporary directory of ours."""
    CORRUPT = "damaged"
    """A file is known to be changed or missing. It is renamed, and never deleted."""
    UNREADABLE = "unreadable"
    """Reading gave errors, so nothing is known about it."""
    NEWER = "newer format"
    AMBIGUOUS = "several runs"
    """The nodes have checkpoints of unrelated runs under this name."""


@dataclass(frozen=True)
class Entry:
    """One name in a folder of checkpoints, on all disks together. Its files are judged by their sizes."""

    name: str
    number: int
    """The number in its name, or 0 if that has none."""
    status: Status
    problem: str = ""
    save_id: str | None = None
    """It is `None` for another program's checkpoint, and if the manifest cannot be read."""
    lineage: Lineage | None = None
    finite: bool = True
    """False only if the save has noted a NaN or an infinity."""
    lost_optimizer: bool = False
    """Whether it was saved with its optimizer's state, and has it no more."""
    can_be_thinned: bool = False
    """Whether its manifest lists files of an optimizer."""
    is_protected: bool = False
    """Whether it is read-only or a symbolic link, on any disk."""
    lacks_copies: bool = False
    """Whether some file is on fewer disks than it should be."""
    runs: frozenset[str] = frozenset()
    """The runs that have a save of this name on any disk."""
    starting_point: str | None = None
    """The checkpoint that its job was told to resume from, if `auto_resume` was set too."""
    retention: Mapping[str, Any] = field(default_factory=dict)
    """What `Retention.recorded` returned in the job that saved it."""

    @cached_property
    def has_weights(self) -> bool:
        """Whether its weights can be loaded, as far as is known."""
        return self.status in (Status.WHOLE, Status.WEIGHTS_ONLY)

    @cached_property
    def is_displaced(self) -> bool:
        """Whether it was renamed to `earlier-...` because a later save took its name."""
        return self.name.startswith(EARLIER_PREFIX)

    @cached_property
    def progress(self) -> int:
        """How far its run had come: the step, or the number of saves where names do not give the step."""
        if Naming.SAVES.value not in self.name:
            return self.number
        return self.lineage.count if self.lineage else self.number + 1

    @cached_property
    def age_key(self) -> tuple[tuple[int, int], int, bool, str]:
        """Sorts checkpoints from the oldest to the newest. Those without a lineage come first, by number."""
        return self.lineage.order if self.lineage else (0, 0), self.number, not self.is_displaced, self.name

    def continues(self, other: "Entry") -> bool:
        """Return whether `other` is this checkpoint, or one that its training has passed through."""
        if other.lineage:
            return self.lineage is not None and self.lineage.includes(other.lineage)
        base = self.lineage.base if self.lineage else self.number
        return base is not None and other.number <= base

    def was_continued_by(self, other: "Entry") -> bool:
        """Return whether `other` is untracked, has appeared since this one was saved, and has a higher step."""
        if self.lineage is None or other.lineage is not None:
            return False
        return other.number > self.number and not self.lineage.follows(None, other.number)

    def is_related_to(self, other: "Entry") -> bool:
        """Return whether `other` belongs to this checkpoint's run. If this one has no lineage, compare the names."""
        return self.lineage.run in other.runs if self.lineage else self.name == other.name

    def require_readable(self) -> None:
        """Raise if reading it gave errors."""
        if self.status is Status.UNREADABLE:
            raise UnreadableCheckpointError(
                f"{self.problem}. Nothing was done to {self.name}. Check that disk and the permissions, and try again."
            )

    def require_known(self) -> None:
        """Raise if it cannot be told what the checkpoint holds."""
        self.require_readable()
        if self.status is Status.NEWER:
            raise NewerFormatError(self.problem)
        if self.status is Status.AMBIGUOUS:
            raise CheckpointError(self.problem)


def require_all_readable(entries: Iterable[Entry]) -> None:
    """Raise if reading any of some checkpoints gave errors, since that one may be the newest."""
    for entry in entries:
        entry.require_readable()
