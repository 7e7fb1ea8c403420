"""Copies files between disks, for nodes that share no filesystem, so that a checkpoint survives the loss of one."""

import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from trainer_fsdp_fix.distributed.file_sink import IncomingFile, append, receive_files
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.distributed.transfer import ReadRequest, TransferPlan
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.manifest import FileRecord, Placement
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.storage import files

FileLocations = Mapping[str, list[int]]
"""For each file, the disks that have a good copy. A disk is identified by its lowest rank."""


class Copy(NamedTuple):
    """A file that is to be sent from one disk to another."""

    path: str
    source: int
    target: int


def missing_copies(
    records: Mapping[str, FileRecord], locations: FileLocations, disks: Collection[int], count: int
) -> list[Copy]:
    """Return the copies that put each file on the disks that its placement names, and on `count` disks at least.

    Where there is a choice, a copy goes to the disk that holds the fewest bytes so far.
    """
    loads = dict.fromkeys(disks, 0)
    for path, record in records.items():
        for disk in locations[path]:
            loads[disk] += record.digest.size
    needed = []
    for path in sorted(records, key=lambda path: (-records[path].digest.size, path)):
        have = locations[path]
        required = {Placement.ALL: disks, Placement.MAIN: [0], Placement.ANY: []}[records[path].placement]
        targets = [disk for disk in required if disk not in have]
        others = sorted((disk for disk in disks if disk not in have + targets), key=loads.__getitem__)
        targets += others[: max(0, count - len(have) - len(targets))]
        for index, target in enumerate(targets):
            loads[target] += records[path].digest.size
            needed.append(Copy(path, have[index % len(have)], target))
    return needed


def with_copies(locations: FileLocations, made: Sequence[Copy]) -> FileLocations:
    """Return where the files are once these copies have been made."""
    result = {path: list(disks) for path, disks in locations.items()}
    for copy in made:
        result[copy.path].append(copy.target)
    return result


def copy_files(
    needed: Sequence[Copy],
    records: Mapping[str, FileRecord],
    source: Path,
    target: Path,
    topology: DiskTopology,
    ranks: Ranks,
) -> None:
    """Make copies, and check them on arrival. Every rank must call it.

    A file is read from the sender's `source` folder and written to the receiver's `target` folder.
    """
    if not needed:
        return
    requests, incoming = [], []
    for turn, copy in enumerate(needed):
        if topology.rank_on(copy.target, turn) == ranks.rank:
            size = records[copy.path].digest.size
            requests.append(ReadRequest(topology.rank_on(copy.source, turn), copy.path, Region.whole(size)))
            incoming.append(IncomingFile(copy.path, size, functools.partial(append, size)))

    def read(path: str, region: Region) -> torch.Tensor:
        data = torch.empty(region.numel, dtype=torch.uint8, device="cpu")
        files.read_into(source / path, region.start, data.numpy().data)
        return data

    for path, digest in receive_files(incoming, target, TransferPlan(ranks, requests), read, ranks).items():
        if digest != records[path].digest:
            raise CheckpointError(
                f"the copy of {path} does not match its checksum. Check the sender's disk and the network."
            )
    ranks.barrier("copies made")  # A sender that could not read says so here, ahead of any other step.
