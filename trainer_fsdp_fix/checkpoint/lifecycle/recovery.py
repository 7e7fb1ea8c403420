"""Finishes the commits and prunings that a crash interrupted, and deletes what is left. `transaction` has the rule."""

from collections.abc import Sequence
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.catalog import is_damaged, is_newer, peek
from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode, TempDir, unfinished_saves
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.folders import Purpose


def recover_root(root: Path, ranks: Ranks) -> None:
    """Recover the folder that holds a run's checkpoints. Every rank must call it, and no job may be saving there."""
    with ranks.together(f"tidy up {root.name} after an interrupted save"):
        is_first_on_disk = detect_topology(root, ranks, must_write=False).is_first_on_disk
        unfinished, published, trash = [], [], []
        if is_first_on_disk:
            unfinished, published = unfinished_saves(root), folders.checkpoints_in(root)
        _finish_commits(unfinished, published, ranks)
        if is_first_on_disk:
            trash = list(folders.hidden_in(root, Purpose.TRASH))
        _finish_pruning(trash, published, ranks)
        if is_first_on_disk:
            _remove_leftovers(root)


def recover_folder(folder: Path, ranks: Ranks) -> None:
    """Recover one checkpoint. Every rank must call it. Another job may be saving other checkpoints beside it."""
    with ranks.together(f"tidy up {folder.name} after an interrupted save"):
        unfinished, published = [], []
        if detect_topology(folder, ranks, must_write=False).is_first_on_disk:
            nearby = [*unfinished_saves(folder.parent), *unfinished_saves(folder)]
            unfinished, published = [temp_dir for temp_dir in nearby if temp_dir.target == folder], [folder]
        _finish_commits(unfinished, published, ranks)


def _finish_commits(unfinished: Sequence[TempDir], published: Sequence[Path], ranks: Ranks) -> None:
    """Publish each temporary directory whose manifest is on any disk, and delete the others."""
    unfinished = [temp_dir for temp_dir in unfinished if not is_newer(temp_dir.path)]
    reports = ranks.gather("unfinished saves", [temp_dir.id for temp_dir in unfinished])
    save_ids = {save_id for report in reports for save_id in report}
    if not save_ids:
        return
    records = map(peek, (*published, *(temp_dir.path for temp_dir in unfinished)))
    committed = {record.save_id: record for record in records if record and record.save_id in save_ids}
    for report in ranks.gather_distinct("committed saves", committed).values():
        committed.update(report)
    replaced = []
    for temp_dir in unfinished:
        record = committed.get(temp_dir.id)
        if record and _can_be_published(record, temp_dir):
            manifest.write(record, temp_dir.path)
            replaced.append(temp_dir.publish(record))
            home = temp_dir.path.parent.parent
            logger.warning("Finished a save in %s that was interrupted while being committed.", home)
    ranks.barrier("recovered")  # Until here, another disk may need these manifests as proof of the commit.
    for temp_dir in unfinished:
        temp_dir.discard()
    for trash in filter(None, replaced):
        folders.remove(trash)


def _can_be_published(record: Manifest, temp_dir: TempDir) -> bool:
    """Return false if it has lost files since, or if its node was away while a later save superseded it."""
    # A merge that was interrupted has moved some of its files already.
    if temp_dir.mode is not Mode.MERGE and is_damaged(temp_dir.path, record, quick=True, strict=True):
        return False
    current = peek(temp_dir.target)
    return current.created < record.created if current else not is_newer(temp_dir.target)


def _finish_pruning(trash: list[str], published: Sequence[Path], ranks: Ranks) -> None:
    """Move to the trash each checkpoint that is there on another disk. `trash` has the save ids of this disk's."""
    pruned = {save_id for report in ranks.gather("trash", trash) for save_id in report}
    if pruned:
        for path in published:
            if (record := peek(path)) and record.save_id in pruned:
                folders.move_to_trash(path, record.save_id)
    ranks.barrier("pruned")  # Until here, another disk may need this one's trash as proof of the pruning.


def _remove_leftovers(root: Path) -> None:
    for purpose in (Purpose.TRASH, Purpose.SCRATCH, Purpose.PROBE):
        for path in folders.hidden_in(root, purpose).values():
            folders.remove(path)
    for path in folders.hidden_in(root, Purpose.SAVE).values():
        if not any(child.is_dir() for child in path.glob("*")):  # One that is still there is of a later release.
            folders.remove(path)
