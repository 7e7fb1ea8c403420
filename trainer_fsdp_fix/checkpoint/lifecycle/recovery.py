"""Finishes the commits and prunings that a crash interrupted. `transaction` has the rule for commits.

A job that takes a folder over also deletes what is left. A reader only ever finishes a commit.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.catalog import Catalog
from trainer_fsdp_fix.checkpoint.catalog.entry import Status
from trainer_fsdp_fix.checkpoint.lifecycle.amendment import read_if_valid
from trainer_fsdp_fix.checkpoint.lifecycle.publish import (
    Mode,
    TempDir,
    refresh_listing,
    unfinished_saves,
    unfinished_saves_of,
)
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology, detect_topology
from trainer_fsdp_fix.errors import DamagedCheckpointError, NewerFormatError, UnreadableCheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage import folders, owner
from trainer_fsdp_fix.storage.faults import FaultKind, find_fault
from trainer_fsdp_fix.storage.folders import Purpose

# How long a reader waits for a job that may be alive to finish its own commit, which takes a few renames.
_PATIENCE_SECONDS = 10.0

_TargetOf = Callable[[str], Path]
"""Gives this rank's path for what another disk has reported as the name of a save's target."""


def recover_root(root: Path, catalog: Catalog, topology: DiskTopology, ranks: Ranks) -> None:
    """Recover an output folder that this job has claimed. Every rank must call it."""
    unfinished = unfinished_saves(root) if topology.is_first_on_disk else []
    _finish_or_discard(unfinished, root.joinpath, topology, ranks)
    _finish_pruning(root, catalog, topology, ranks)
    if topology.is_first_on_disk:
        _remove_leftovers(root)


def recover_folder(folder: Path, topology: DiskTopology, ranks: Ranks) -> None:
    """Recover one checkpoint that this job is about to replace. Every rank must call it."""
    unfinished = unfinished_saves_of(folder) if topology.is_first_on_disk else []
    _finish_or_discard(unfinished, lambda _: folder, topology, ranks)


def finish_commits(path: Path, ranks: Ranks, *, is_root: bool = False) -> None:
    """Make the committed saves of a checkpoint, or of an output folder, ready to be read. Every rank must call it.

    A save that is still being written is left alone, and so is a commit whose job is known to be alive.
    """
    with ranks.together(f"finish an interrupted save of {path.name}"):
        topology, began = detect_topology(path, ranks, must_write=False), time.monotonic()
        find, target_of = (unfinished_saves, path.joinpath) if is_root else (unfinished_saves_of, lambda _: path)
        while True:
            unfinished = _in_known_format(find(path) if topology.is_first_on_disk else [])
            committed = _committed(unfinished, target_of, topology, ranks)
            unfinished = [temp_dir for temp_dir in unfinished if temp_dir.save_id in committed]
            mine = {owner.is_in_use(temp_dir.path.parent) for temp_dir in unfinished}
            in_use = set().union(*ranks.gather("in use", mine)) if committed else set()
            if in_use <= {False} or ranks.broadcast("waited", time.monotonic() - began > _PATIENCE_SECONDS):
                break
            time.sleep(0.05)
        if in_use and True not in in_use:
            _finish_or_discard(unfinished, target_of, topology, ranks)


def _finish_or_discard(found: Sequence[TempDir], target_of: _TargetOf, topology: DiskTopology, ranks: Ranks) -> None:
    """Publish each temporary directory whose manifest is on any disk, and delete the others."""
    unfinished = [seized for temp_dir in _in_known_format(found) if (seized := temp_dir.seize())]
    committed = _committed(unfinished, target_of, topology, ranks)
    replaced = []
    for temp_dir in unfinished:
        record = committed.get(temp_dir.save_id)
        if record and _has_its_files(temp_dir, record):
            manifest.write(record, temp_dir.path)
            replaced.append(temp_dir.publish(record))
            logger.warning("Finished the save of %s, which was interrupted while being committed.", temp_dir.target)
    # Until all ranks are here, another disk may need these manifests as proof of the commit.
    names = set().union(*ranks.gather("recovered", {temp_dir.target.name for temp_dir in unfinished}))
    for name in names:
        refresh_listing(target_of(name))
    for temp_dir in unfinished:
        temp_dir.discard()
    for trash in filter(None, replaced):
        folders.remove(trash)


def _in_known_format(unfinished: Sequence[TempDir]) -> list[TempDir]:
    """Leave out the saves of a later release, and those with a corrupt manifest. Neither is known to be incomplete."""
    known = []
    for temp_dir in unfinished:
        try:
            manifest.read_summary(temp_dir.path)
        except (NewerFormatError, DamagedCheckpointError):
            continue
        known.append(temp_dir)
    return known


def _committed(
    unfinished: Sequence[TempDir], target_of: _TargetOf, topology: DiskTopology, ranks: Ranks
) -> Mapping[str, Manifest]:
    """Return the manifest of each unfinished save that any disk has one of, published or not, by the save's id."""
    reports = ranks.gather("unfinished saves", {temp_dir.save_id: temp_dir.target.name for temp_dir in unfinished})
    names = {save_id: name for report in reports for save_id, name in report.items()}
    if not names:
        return {}
    places = [temp_dir.path for temp_dir in unfinished]
    if topology.is_first_on_disk:
        places += map(target_of, names.values())
    committed = {record.save_id: record for record in map(read_if_valid, places) if record and record.save_id in names}
    for report in ranks.gather_distinct("committed saves", committed).values():
        committed.update(report)
    return committed


def _has_its_files(temp_dir: TempDir, record: Manifest) -> bool:
    """Return false if a committed save has lost files since."""
    if temp_dir.mode is Mode.MERGE:  # An interrupted merge has moved some of them already.
        return True
    for path, (digest, _, hosts) in record.files.items():
        fault = find_fault(temp_dir.path / path, digest, ())
        if fault and fault.kind is FaultKind.UNREADABLE:
            raise UnreadableCheckpointError(f"{temp_dir.path / path} {fault.text}. Check that disk, and try again.")
        may_be_elsewhere = len(hosts) != record.info.get("domains")
        if fault and not (fault.is_absent and may_be_elsewhere):
            return False
    return True


def _finish_pruning(root: Path, catalog: Catalog, topology: DiskTopology, ranks: Ranks) -> None:
    """Delete the remains of each checkpoint that some disk has only in its trash.

    One that is still whole stays, since someone may have put it back.
    """
    trash: set[str] = set()
    if topology.is_first_on_disk:  # A revoked claim is trash, with its job's trash inside.
        for home in (root, *folders.hidden_in(root, Purpose.TRASH).values()):
            trash.update(folders.hidden_in(home, Purpose.TRASH))
    if not any(ranks.gather("trash", bool(trash))):
        return
    remains = [entry for entry in catalog.scan(ranks).values() if entry.status is Status.CORRUPT]
    mine = [entry.name for entry in remains if entry.save_id in trash and not (root / entry.name).exists()]
    for name in set().union(*ranks.gather("half pruned", mine)):
        if topology.is_first_on_disk and (root / name).exists():
            folders.move_to_trash(root / name, root)
    ranks.barrier("pruned")  # Until here, another disk may need this one's trash as proof of the pruning.


def _remove_leftovers(root: Path) -> None:
    for purpose in (Purpose.TRASH, Purpose.SCRATCH, Purpose.PROBE):
        for path in folders.hidden_in(root, purpose).values():
            if purpose is not Purpose.SCRATCH or not owner.is_in_use(path):  # `save_model` may be using it.
                folders.remove(path)
    for path in folders.hidden_in(root, Purpose.SAVE).values():
        if not any(child.is_dir() for child in folders.children(path)):
            folders.remove(path)
