"""Checks a checkpoint's files against its manifest, each storage domain its own, the ranks sharing the reading."""

import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.replication import FileLocations
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.storage.faults import Fault, find_fault

# One reader does not keep an NVMe drive or a network filesystem busy.
_READERS = 4

Faults = dict[str, dict[int, str]]
"""For each file, what is wrong with it in each domain that has a bad copy."""


def survey(
    folder: Path,
    record: Manifest,
    paths: Collection[str],
    present: Collection[int],
    topology: DiskTopology,
    ranks: Ranks,
) -> tuple[FileLocations, Faults]:
    """A collective. `present` are the domains whose `folder` belongs to this save."""
    mine = _check(folder, record, paths, topology) if topology.my_disk in present else {}
    locations: FileLocations = {path: list(present) for path in paths}
    faults: Faults = {}
    for rank, report in enumerate(ranks.gather("faults", mine)):
        disk = topology.disk_of[rank]
        for path, fault in report.items():
            if disk in locations[path]:
                locations[path].remove(disk)
            if not fault.is_absent:
                faults.setdefault(path, {})[disk] = fault.text
    return locations, faults


def describe_losses(record: Manifest, locations: FileLocations, faults: Faults, topology: DiskTopology) -> str:
    """The files without a good copy, or nothing."""
    losses = [
        describe_fault(path, faults[path], topology)
        if path in faults
        else f"{path} is missing (written on {listing(dict.fromkeys(record.files[path].hosts), 3)})"
        for path, found in locations.items()
        if not found
    ]
    return listing(losses, 12, "; ")


def describe_fault(path: str, faults: dict[int, str], topology: DiskTopology) -> str:
    return f"{path} " + " and ".join(f"{fault} on {topology.hosts[disk]}" for disk, fault in faults.items())


def _check(folder: Path, record: Manifest, paths: Collection[str], topology: DiskTopology) -> dict[str, Fault]:
    blocks = [(path, block) for path in sorted(paths) for block in range(len(record.files[path].digest.checksums) or 1)]
    mine = [
        (path, block) for turn, (path, block) in enumerate(blocks) if _reader(path, turn, topology) == topology.rank
    ]
    with ThreadPoolExecutor(_READERS) as pool:
        results = pool.map(lambda job: find_fault(folder / job[0], record.files[job[0]].digest, [job[1]]), mine)
        return {path: fault for (path, _), fault in zip(mine, results, strict=True) if fault}


def _reader(path: str, turn: int, topology: DiskTopology) -> int:
    """A rank checks its own file where it can: the fill then finds it in that node's page cache."""
    writer = re.search(r"rank-(\d+)\.", path)
    if writer and int(writer[1]) < len(topology.disk_of) and topology.disk_of[int(writer[1])] == topology.my_disk:
        return int(writer[1])
    return topology.rank_on(topology.my_disk, turn)
