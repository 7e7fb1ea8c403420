"""Finishes the commits and prunings that a crash interrupted, and clears what is left. See `commit` for the rule."""

from collections.abc import Sequence
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.catalog import is_damaged, is_newer, peek
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import IN_PLACE, put_in_place, target_of
from trainer_fsdp_fix.checkpoint.save.async_executor import wait_for_background_saves
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage import folders


def recover_root(root: Path, ranks: Ranks) -> None:
    """A collective, for the folder that holds a run's checkpoints. No other job may be saving there."""
    wait_for_background_saves()
    with ranks.together(f"tidy up {root.name} after an interrupted save"):
        is_first_on_disk = detect_topology(root, ranks, must_write=False).is_first_on_disk
        published = folders.checkpoints_in(root) if is_first_on_disk else []
        _finish_commits(_staged_in(root) if is_first_on_disk else [], published, ranks)
        trash = folders.hidden_in(root, folders.Purpose.TRASH) if is_first_on_disk else {}
        pruned = {save_id for ids in ranks.gather("trash", list(trash)) for save_id in ids}
        for path in published if pruned else ():
            if (record := peek(path)) and record.save_id in pruned:
                folders.move_to_trash(path, record.save_id)
        ranks.barrier("pruned")  # Until here, one domain's trash tells the others to finish a pruning.
        for purpose in set(folders.Purpose) - {folders.Purpose.EXPORT} if is_first_on_disk else ():
            for path in folders.hidden_in(root, purpose).values():
                if purpose is not folders.Purpose.SAVE or not any(child.is_dir() for child in path.glob("*")):
                    folders.remove(path)


def recover_folder(folder: Path, ranks: Ranks) -> None:
    """A collective, for one checkpoint. Another job may be saving other checkpoints beside it."""
    wait_for_background_saves()
    with ranks.together(f"tidy up {folder.name} after an interrupted save"):
        is_first_on_disk = detect_topology(folder, ranks, must_write=False).is_first_on_disk
        beside = [path for path in _staged_in(folder.parent) if path.name == folder.name]
        inside = [path for path in _staged_in(folder) if path.name == IN_PLACE]
        _finish_commits(beside + inside if is_first_on_disk else [], [folder] if is_first_on_disk else [], ranks)


def _finish_commits(staged: Sequence[Path], published: Sequence[Path], ranks: Ranks) -> None:
    unfinished = {save_id for ids in ranks.gather("staged", [_save_id(path) for path in staged]) for save_id in ids}
    if not unfinished:
        return
    voted = {r.save_id: r for path in (*published, *staged) if (r := peek(path)) and r.save_id in unfinished}
    for other in ranks.gather_distinct("voted", voted).values():
        voted.update(other)
    replaced = []
    for temp_dir in staged:
        if (record := voted.get(_save_id(temp_dir))) and _can_be_published(record, temp_dir):
            manifest.write(record, temp_dir)
            replaced.append(put_in_place(temp_dir, record))
            logger.warning("Finished a save in %s that was interrupted while being committed.", temp_dir.parent.parent)
    ranks.barrier("recovered")  # Staging that another domain needs as proof of the vote must outlive this.
    for temp_dir in staged:
        folders.discard(temp_dir)
    for trash in filter(None, replaced):
        folders.remove(trash)


def _staged_in(home: Path) -> list[Path]:
    return [
        path
        for parent in folders.hidden_in(home, folders.Purpose.SAVE).values()
        for path in parent.glob("*")
        if path.is_dir() and not is_newer(path)
    ]


def _save_id(temp_dir: Path) -> str:
    return temp_dir.parent.name.rpartition("-")[2]


def _can_be_published(record: Manifest, temp_dir: Path) -> bool:
    """It may have lost files since, or come from a node that was away while a later save superseded it."""
    if temp_dir.name != IN_PLACE and is_damaged(temp_dir, record, quick=True, strict=True):
        return False
    current = peek(target_of(temp_dir))
    return current.created < record.created if current else not is_newer(target_of(temp_dir))
