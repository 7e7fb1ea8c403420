"""Deletes old checkpoints from every disk, by one decision for all ranks."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.lifecycle.catalog import is_damaged, is_newer, looks_ours, peek
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.formats.filenames import TRAINER_STATE
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage import folders


class Retention(NamedTuple):
    """Which checkpoints to keep: the newest up to `limit`, and those named in `protected` even beyond it."""

    limit: int | None = None
    protected: Collection[str] = ()

    @property
    def keeps_all(self) -> bool:
        return self.limit is None or self.limit <= 0

    def expired(self, oldest_first: Sequence[str]) -> list[str]:
        """Return the checkpoints to delete. Protected ones count towards the limit."""
        if self.keeps_all:
            return []
        surplus = max(0, len(oldest_first) - (self.limit or 0))
        return [name for name in oldest_first if name not in self.protected][:surplus]


class _Candidate(NamedTuple):
    """A checkpoint as one disk has it."""

    created: float
    save_id: str | None
    damaged: bool


def prune(root: Path, retention: Retention, damaged: Collection[str], topology: DiskTopology, ranks: Ranks) -> None:
    """Delete the checkpoints in `root` that have expired. Every rank must call it.

    Damaged checkpoints do not count towards the limit, and are quarantined instead of deleted. They are those in
    `damaged`, and those with a file of the wrong size.
    """
    if retention.keeps_all:
        return
    with ranks.together("delete old checkpoints"):
        paths = folders.checkpoints_in(root) if topology.is_first_on_disk else []
        mine = {path.name: candidate for path in paths if (candidate := _examine(path))}
        created: dict[str, float] = {}
        bad = set(damaged)
        for report in ranks.gather("checkpoints", mine):
            for name, candidate in report.items():
                created[name] = max(candidate.created, created.get(name, 0))
                if candidate.damaged:
                    bad.add(name)
        bad.difference_update(retention.protected)
        for name in bad & mine.keys():
            kept = folders.quarantine(root / name, folders.new_id())
            logger.warning("%s is damaged. It is kept as %s.", root / name, kept)
        oldest_first = sorted(created.keys() - bad, key=lambda name: (created[name], folders.step_of(name)))
        expired = retention.expired(oldest_first)
        trash = [folders.move_to_trash(root / name, mine[name].save_id) for name in expired if name in mine]
        ranks.barrier("in the trash")  # After a crash, one disk's trash tells the others to finish this pruning.
        for path in trash:
            folders.remove(path)
    if expired and ranks.is_main:
        logger.info("Deleted %s because of save_total_limit", ", ".join(expired))


def _examine(folder: Path) -> _Candidate | None:
    """Return `None` for a folder that merely has a checkpoint's name, or that a later release wrote."""
    if record := peek(folder):
        return _Candidate(record.created, record.save_id, is_damaged(folder, record, quick=True))
    if looks_ours(folder):
        return None if is_newer(folder) else _Candidate(0, None, damaged=True)
    state = folder / TRAINER_STATE
    return _Candidate(state.stat().st_mtime, None, damaged=False) if state.is_file() else None
