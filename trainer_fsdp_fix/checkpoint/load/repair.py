"""Restores the files of a checkpoint on the disks that have lost them, from the good copies on other disks."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.lifecycle.file_copies import Copy, copy_files, missing_copies, with_copies
from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import Transaction
from trainer_fsdp_fix.checkpoint.load.source import CheckpointFiles
from trainer_fsdp_fix.checkpoint.load.verify import Faults
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import logger, readable_size
from trainer_fsdp_fix.storage import folders


def restore_copies(
    files: CheckpointFiles, record: Manifest, faults: Faults, present: Collection[int], count: int
) -> CheckpointFiles:
    """Replace the bad files, and give each file `count` copies again. Every rank must call it.

    `present` are the disks that have a folder of this save. The others get one.
    """
    good, disks = files.locations, files.topology.ranks_on
    needed = [Copy(path, good[path][0], disk) for path, bad in faults.items() for disk in bad]
    further = missing_copies({path: record.files[path] for path in good}, with_copies(good, needed), disks, count)
    needed += [copy._replace(source=good[copy.path][0]) for copy in further]  # Copy only from a disk that is good now.
    files = add_copies(files, record, needed, absent=[disk for disk in disks if disk not in present])
    if needed and files.ranks.is_main:
        size = readable_size(sum(record.files[copy.path].digest.size for copy in needed))
        logger.warning("Restored %d files (%s) of %s on nodes that lacked them.", len(needed), size, files.folder)
    return files


def add_copies(
    files: CheckpointFiles, record: Manifest, needed: Sequence[Copy], absent: Collection[int] = ()
) -> CheckpointFiles:
    """Make some copies, and return the files with them. Every rank must call it.

    The disks in `absent` have no folder of this save, and get one with the manifest.
    """
    if not needed:
        return files
    folder, topology, ranks = files.folder, files.topology, files.ranks
    is_absent = topology.my_disk in absent
    # A `checkpoint-N` of another save is replaced. A folder with any other name may hold the user's own files.
    is_users_folder = folder.exists() and Naming.of(folder.name) is None
    mode = Mode.REPLACE if is_absent and not is_users_folder else Mode.ADD
    receives = is_absent or any(copy.target == topology.my_disk for copy in needed)
    transaction = Transaction(folder, mode, folders.Purpose.SCRATCH, topology, ranks, on_this_disk=receives)
    try:
        transaction.begin(ranks)
        copy_files(needed, record.files, folder, transaction.folder, topology, ranks)
        transaction.commit(ranks, record if is_absent else None)
    except BaseException:
        transaction.abort()
        raise
    return replace(files, locations=with_copies(files.locations, needed))
