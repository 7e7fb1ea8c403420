"""Where the nodes share no disk, puts each file in every storage domain that should hold it."""

from collections.abc import Collection, Generator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.distributed.transfer import ReadRequest, TransferPlan
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.manifest import FileRecord, Placement
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.checksum import Digest

FileLocations = dict[str, list[int]]
"""For each file, the domains that have a good copy."""


class Copy(NamedTuple):
    path: str
    source: int
    target: int


def missing_copies(
    records: Mapping[str, FileRecord], locations: FileLocations, topology: Collection[int], copies: int
) -> list[Copy]:
    """The copies that satisfy each file's placement and make up its number. Spares go to the emptiest domain."""
    loads = dict.fromkeys(topology, 0)
    for path, record in records.items():
        for disk in locations[path]:
            loads[disk] += record.digest.size
    needed = []
    for path, record in sorted(records.items(), key=lambda item: (-item[1].digest.size, item[0])):
        have = locations[path]
        required = {Placement.ALL: topology, Placement.MAIN: [0], Placement.ANY: []}[record.placement]
        targets = [disk for disk in required if disk not in have]
        others = sorted((disk for disk in topology if disk not in have + targets), key=loads.__getitem__)
        targets += others[: max(0, copies - len(have) - len(targets))]
        for index, target in enumerate(targets):
            loads[target] += record.digest.size
            needed.append(Copy(path, have[index % len(have)], target))
    return needed


def with_copies(locations: FileLocations, made: Sequence[Copy]) -> FileLocations:
    result = {path: list(topology) for path, topology in locations.items()}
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
    """A collective: read under each sender's `source`, write under each receiver's `target`, and check on arrival."""
    if not needed:
        return
    mine = [(turn, copy) for turn, copy in enumerate(needed) if topology.rank_on(copy.target, turn) == ranks.rank]
    wants = [
        ReadRequest(topology.rank_on(copy.source, turn), copy.path, Region.whole(records[copy.path].digest.size))
        for turn, copy in mine
    ]
    route = TransferPlan(ranks, wants)

    def read(path: str, region: Region) -> torch.Tensor:
        data = torch.empty(region.numel, dtype=torch.uint8, device="cpu")
        files.read_into(source / path, region.start, data.numpy().data)
        return data

    sink = _receive({copy.path: records[copy.path].digest for _, copy in mine}, target)
    try:
        next(sink)
        route.run(ranks, read, lambda _want, _offset, data: sink.send(data))
    finally:
        sink.close()
    ranks.barrier("copies made")  # A sender that could not read says so here, ahead of any other step.


def _receive(expected: Mapping[str, Digest], folder: Path) -> Generator[None, torch.Tensor, None]:
    for path, digest in expected.items():
        writer = files.FileWriter(folder / path, digest.size)
        try:
            left = digest.size
            while left:
                data = yield
                writer.write(data.numpy().data)
                left -= len(data)
            if writer.finish() != digest:
                raise CheckpointError(
                    f"the copy of {path} does not match its checksum. Check the sender's disk and the network."
                )
        finally:
            writer.close()
    yield
