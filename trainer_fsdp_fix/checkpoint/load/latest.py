"""Chooses the checkpoint that `resume_from_checkpoint=True` means, and restores the lost copies of the others."""

import functools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from trainer_fsdp_fix.checkpoint.catalog.catalog import Catalog
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint, open_checkpoint
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import (
    CheckpointError,
    DamagedCheckpointError,
    NoCheckpointError,
    UnreadableCheckpointError,
)
from trainer_fsdp_fix.messages import listing, logger


class Fallback(Protocol):
    """Another location of a folder's checkpoints, from which they can be fetched. Every rank calls each method."""

    def combined(self, local: Iterable[Entry], naming: Naming) -> list[Entry]:
        """Return one entry for each save that is in the folder, there, or in both."""

    def open(self, folder: Path, wanted: Entry, open_here: Callable[[], OpenCheckpoint]) -> OpenCheckpoint:
        """Fetch what `folder` lacks of one of those saves, and open it."""


class Latest(NamedTuple):
    """The newest good checkpoint on the line that was trained last, if there is one."""

    checkpoint: OpenCheckpoint | None
    passed_over: dict[str, str]
    """What is wrong with each newer one, by name."""
    history: History

    @property
    def has_none(self) -> bool:
        """Whether no save on the line was ever finished. A save that was damaged afterwards counts as finished."""
        return all(entry.status is Status.INCOMPLETE for entry in self.history.line)

    def require(self, root: Path, ranks: Ranks) -> OpenCheckpoint:
        """Return the checkpoint, and warn if it is not the one with the highest step. Every rank must call it.

        Raises:
            NoCheckpointError: If `root` has no checkpoint.
            DamagedCheckpointError: If none on the line is whole.
        """
        others = [entry for entry in (*self.history.branches, *self.history.other_runs) if entry.has_weights]
        if self.checkpoint is None and self.passed_over:
            problems = listing(self.passed_over.values(), 3, " ")
            if others:
                problems += f" To go on from {others[0].name}, which is of another run or branch, give its path."
            raise DamagedCheckpointError(f"no checkpoint is whole: {problems}")
        if self.checkpoint is None:
            shown = ranks.broadcast("root", root)
            raise NoCheckpointError(f"No valid checkpoint found in output directory ({shown}), on any node.")
        chosen = self.checkpoint.entry
        if ranks.is_main and self.passed_over:
            problems = listing(self.passed_over.values(), 4, " ")
            logger.warning("Resuming from %s, the newest good checkpoint: %s", self.checkpoint.folder, problems)
        further = [entry.name for entry in others if chosen and entry.progress > chosen.progress]
        if ranks.is_main and further:
            logger.warning(
                "Resuming from %s, on the line that was trained last. An earlier run, or this one before a rollback, "
                "came further: %s. To go on from there instead, give that path.",
                self.checkpoint.folder,
                listing(further, 4),
            )
        return self.checkpoint


def open_latest(
    root: Path,
    catalog: Catalog,
    ranks: Ranks,
    *,
    repair_to: int | None = None,
    needs_optimizer: bool = True,
    skip: Collection[str] = (),
    fallback: Fallback | None = None,
) -> Latest:
    """Open the newest checkpoint that is whole and finite, but none in `skip`. Every rank must call it.

    A checkpoint with NaN or infinity is taken only if there is no better one. With `needs_optimizer`, the same holds
    for one that has lost its optimizer's state.
    """
    local = catalog.scan(ranks)
    history = History.of(fallback.combined(local.values(), catalog.naming) if fallback else local.values())
    history.require_certain()
    passed_over = {
        entry.name: f"{entry.problem}. Without its manifest, it cannot be told whether a later run saved {entry.name}."
        for entry in (*history.branches, *history.other_runs)
        if entry.status is Status.CORRUPT and entry.save_id is None
    }
    line = [entry for entry in history.line if entry.name not in skip]
    for entry in sorted(line, key=lambda entry: (not entry.finite, needs_optimizer and entry.lost_optimizer)):
        if entry.status is Status.INCOMPLETE:
            passed_over[entry.name] = f"{entry.problem}, which is written last."
            continue
        open_here = functools.partial(open_checkpoint, root / entry.name, ranks, repair_to=repair_to)
        try:
            checkpoint = fallback.open(root / entry.name, entry, open_here) if fallback else open_here()
        except (DamagedCheckpointError, NoCheckpointError) as error:
            passed_over[entry.name] = str(error)
            if entry.name in local and local[entry.name].save_id == entry.save_id:
                catalog.note_corrupt(entry.name, str(error))
            continue
        if fallback:  # It may have repaired files in the folder, which a scan would not notice.
            catalog.refresh([entry.name], ranks)
        newer = {other.name: _drawback(other) for other in line[: line.index(entry)]}
        return Latest(checkpoint, newer | passed_over, history)
    return Latest(None, passed_over, history)


def check_earlier_run(root: Path, catalog: Catalog, origin: Entry | None, ranks: Ranks) -> None:
    """Warn if a job does not continue what its output folder holds. Every rank must call it.

    It verifies the checkpoint that a resume would have taken, since pruning may keep only that one of the earlier run.
    """
    usable = [entry for entry in History.of(catalog.scan(ranks).values()).entries if entry.has_weights]
    if not usable or (origin and any(origin.is_related_to(entry) for entry in usable)):
        return
    newest = root / usable[0].name
    try:
        if checkpoint := open_latest(root, catalog, ranks).checkpoint:
            newest = checkpoint.folder
    except UnreadableCheckpointError:  # It is not known to be whole, so nothing may be pruned in its favour.
        raise
    except CheckpointError:  # A resume would say why. The new run does not depend on it.
        pass
    if ranks.is_main:
        logger.warning(
            "%s holds checkpoints of an earlier run (%s), and this run does not continue it. To do that instead, stop "
            "now and give %s%r. That run's furthest checkpoint is kept until this one has passed it; its others may be "
            "replaced or pruned.",
            root,
            listing((entry.name for entry in usable), 4),
            "resume_from_checkpoint=" if catalog.naming is Naming.STEPS else "load_state the folder ",
            str(newest),
        )


def restore_other_copies(root: Path, catalog: Catalog, resumed: Entry, ranks: Ranks, copy_count: int) -> None:
    """Recreate the copies that the other checkpoints in `root` have lost with a disk. Every rank must call it."""
    lacking = [entry for entry in catalog.scan(ranks, again=[resumed.name]).values() if entry.lacks_copies]
    for entry in sorted(lacking, key=lambda entry: entry.age_key, reverse=True):
        is_strangers = resumed.lineage and entry.lineage and not resumed.lineage.knows(entry.lineage.run)
        if is_strangers or not entry.has_weights:
            continue
        try:
            open_checkpoint(root / entry.name, ranks, repair_to=copy_count)
        except (DamagedCheckpointError, NoCheckpointError) as error:
            catalog.note_corrupt(entry.name, str(error))
            if ranks.is_main:
                logger.warning("The lost copies of %s cannot be restored: %s", entry.name, error)
    catalog.refresh([entry.name for entry in lacking], ranks)


def _drawback(entry: Entry) -> str:
    if not entry.finite:
        return f"{entry.name} has values that are not finite."
    return f"{entry.name} has lost its optimizer's state (allow_fresh_optimizer goes on from its weights)."
