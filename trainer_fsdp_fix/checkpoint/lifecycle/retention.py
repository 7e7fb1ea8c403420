"""Deletes old checkpoints, in every storage domain, by one decision."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.lifecycle.catalog import is_damaged, is_newer, looks_ours, peek
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage import folders


class _Seen(NamedTuple):
    created: float
    save_id: str | None
    damaged: bool


def prune(
    root: Path, limit: int | None, keep: Collection[str], damaged: Collection[str], topology: DiskTopology, ranks: Ranks
) -> None:
    """A collective. Damaged checkpoints do not count towards `limit`, and are set aside instead of being deleted."""
    if not limit or limit < 0:
        return
    with ranks.together("delete old checkpoints"):
        paths = folders.checkpoints_in(root) if topology.is_first_on_disk else []
        mine = {path.name: seen for path in paths if (seen := _look_at(path))}
        created: dict[str, float] = {}
        bad = set(damaged)
        for report in ranks.gather("checkpoints", mine):
            for name, seen in report.items():
                created[name] = max(seen.created, created.get(name, 0))
                bad |= {name} if seen.damaged else set()
        bad -= set(keep)
        oldest_first = sorted(created.keys() - bad, key=lambda name: (created[name], folders.step_of(name)))
        for name in bad & mine.keys():
            logger.warning(
                "%s is damaged. It is kept as %s.", root / name, folders.quarantine(root / name, folders.new_id())
            )
        old = expired(oldest_first, limit, keep)
        trash = [folders.move_to_trash(root / name, mine[name].save_id) for name in old if name in mine]
        ranks.barrier("retired")  # Trash tells the next run to finish this pruning, so it stays until all have renamed.
        for path in trash:
            folders.remove(path)
    if old and ranks.is_main:
        logger.info("Deleted %s because of save_total_limit", ", ".join(old))


def _look_at(folder: Path) -> _Seen | None:
    """`None` for a folder that merely has a checkpoint's name, or that a later release wrote."""
    if record := peek(folder):
        return _Seen(record.created, record.save_id, is_damaged(folder, record, quick=True))
    if looks_ours(folder):
        return None if is_newer(folder) else _Seen(0, None, True)
    state = folder / "trainer_state.json"
    return _Seen(state.stat().st_mtime, None, False) if state.is_file() else None


def expired(oldest_first: Sequence[str], limit: int | None, protected: Collection[str]) -> list[str]:
    """The oldest checkpoints beyond `limit`. Protected ones count towards the limit, and stay even beyond it."""
    if limit is None or limit <= 0:
        return []
    return [name for name in oldest_first if name not in protected][: max(0, len(oldest_first) - limit)]
