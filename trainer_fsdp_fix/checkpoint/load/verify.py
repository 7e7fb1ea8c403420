"""Checks a checkpoint's files against its manifest. Each disk's ranks share the reading of that disk's files."""

from collections.abc import Collection, Iterable
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.file_copies import FileLocations
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.formats.filenames import rank_of
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.storage.faults import Fault, find_fault
from trainer_fsdp_fix.storage.files import READERS
from trainer_fsdp_fix.storage.threads import for_each

Faults = dict[str, dict[int, Fault]]
"""For each file, what is wrong with it on each disk that has a bad copy. Disks that lack the file are not listed."""


def check_files(
    folder: Path,
    record: Manifest,
    paths: Collection[str],
    present: Collection[int],
    topology: DiskTopology,
    ranks: Ranks,
    *,
    checksums: bool = True,
) -> tuple[FileLocations, Faults]:
    """Return where `paths` have good copies, and where bad ones. Every rank must call it.

    `present` are the disks whose `folder` belongs to this save. Without `checksums`, only sizes are compared.
    """
    mine = {}
    if topology.my_disk in present and checksums:
        mine = _check_own_share(folder, record, paths, topology)
    elif topology.rank in present:
        mine = {path: fault for path in paths if (fault := find_fault(folder / path, record.files[path].digest, ()))}
    locations = {path: list(present) for path in paths}
    faults: Faults = {}
    for rank, report in enumerate(ranks.gather("faults", mine)):
        disk = topology.disk_of[rank]
        for path, fault in report.items():
            if disk in locations[path]:
                locations[path].remove(disk)
            if not fault.is_absent:
                faults.setdefault(path, {})[disk] = fault
    return locations, faults


def describe_losses(record: Manifest, lost: Iterable[str], faults: Faults, topology: DiskTopology) -> list[str]:
    """Say what has become of each of some files that have no good copy."""
    losses = []
    for path in lost:
        if path in faults:
            losses.append(describe_fault(path, faults[path], topology))
        else:
            losses.append(f"{path} is missing (written on {listing(dict.fromkeys(record.files[path].hosts), 3)})")
    return losses


def describe_fault(path: str, faults: dict[int, Fault], topology: DiskTopology) -> str:
    """Say what is wrong with a file on each host."""
    return f"{path} " + " and ".join(f"{fault.text} on {topology.hosts[disk]}" for disk, fault in faults.items())


def _check_own_share(
    folder: Path, record: Manifest, paths: Collection[str], topology: DiskTopology
) -> dict[str, Fault]:
    # An empty file has no checksum, but must still be looked for.
    blocks = [(path, block) for path in sorted(paths) for block in range(len(record.files[path].digest.checksums) or 1)]
    mine = [(path, n) for turn, (path, n) in enumerate(blocks) if _checking_rank(path, turn, topology) == topology.rank]

    faults: dict[tuple[str, int], Fault | None] = dict.fromkeys(mine)

    def check(block: tuple[str, int]) -> None:
        path, index = block
        faults[block] = find_fault(folder / path, record.files[path].digest, [index])

    for_each(mine, check, READERS)
    return {path: fault for (path, _), fault in faults.items() if fault}


def _checking_rank(path: str, turn: int, topology: DiskTopology) -> int:
    """Pick the rank that checks a block: the file's own rank if possible, whose page cache then serves the load."""
    writer = rank_of(path)
    if writer is not None and writer in topology.ranks_on[topology.my_disk]:
        return writer
    return topology.rank_on(topology.my_disk, turn)
