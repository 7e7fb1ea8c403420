"""Turns agreed coverage into a plan: which rank writes which file, from whose bytes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import xxhash

from trainer_fsdp_fix.checkpoint.save.coverage import Coverage, agree
from trainer_fsdp_fix.checkpoint.save.writes import FileEntry, SliceEntry, TensorFile, TensorWrite
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.transfer import ReadRequest, TransferPlan
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.filenames import for_rank
from trainer_fsdp_fix.formats.stored_tensor import Extent, StoredTensor, extents_cover
from trainer_fsdp_fix.sharding.region import EMPTY, Region
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec


@dataclass(frozen=True)
class Plan:
    """`files` are the ones that this rank writes. `route` delivers their bytes in that order."""

    coverage: Coverage
    files: list[TensorFile]
    route: TransferPlan
    stored: dict[TensorKey, StoredTensor]


class Planner:
    """Makes plans, and keeps each for as long as no rank's pieces change in number, shape or range."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._plans: dict[str, tuple[object, Plan]] = {}

    def plan(self, contents: TensorWrite, writers: Sequence[int]) -> Plan:
        """`writers` are the ranks among which the assembled files are dealt."""
        outline = [(shard.key, shard.spec, shard.region, shard.dim_order) for shard in contents.shards]
        signature = (outline, contents.files, contents.rank_files, writers)
        known, plan = self._plans.get(contents.name, (None, None))
        if not all(self._ranks.gather(f"plan {contents.name}", known == signature)) or plan is None:
            plan = self._make(contents, writers)
            self._plans[contents.name] = (signature, plan)
        return plan

    def _make(self, contents: TensorWrite, writers: Sequence[int]) -> Plan:
        ranks = self._ranks
        coverage = agree(contents.shards, ranks)
        layouts = ranks.gather("layout", xxhash.xxh3_64_intdigest(repr(contents.files).encode()))
        if odd := [rank for rank, layout in enumerate(layouts) if layout != layouts[0]]:
            raise CheckpointError(
                f"rank 0 and rank {odd[0]} would write different files. Give all ranks the same settings."
            )
        files, stored = lay_out(contents, coverage, ranks.rank, writers)
        mine = {shard.key: shard for shard in contents.shards}
        wants = [
            request
            for file in files
            for entry in file.entries
            for request in requests_for(entry, coverage, mine, ranks.rank)
        ]
        return Plan(coverage, files, TransferPlan(ranks, wants), stored)


def lay_out(
    contents: TensorWrite, coverage: Coverage, rank: int, writers: Sequence[int]
) -> tuple[list[TensorFile], dict[TensorKey, StoredTensor]]:
    """The files that `rank` writes, and where each tensor will be found."""
    files = [file for index, file in enumerate(contents.files) if writers[index % len(writers)] == rank]
    stored = _held_exactly(contents.files, coverage.specs)
    if contents.rank_files is None:
        return files, stored
    entries = []
    for key, spec in coverage.specs.items():
        if key not in stored:
            name = f"{key.name}/{key.slot}" if key.slot else key.name
            runs = coverage.runs[key]
            if key in coverage.dim_orders:  # Files are row-major, so the first rank that has a part reorders all of it.
                runs = [ShardSeries(Region.whole(spec.numel), runs[0].ranks[:1])]
            stored[key] = StoredTensor(spec, tuple(Extent(run, contents.rank_files, name) for run in runs))
            entries += [
                SliceEntry(name, TensorSpec(spec.dtype, (run.first.numel,)), key, run.region_of(rank))
                for run in runs
                if rank in run.ranks
            ]
    if entries:
        files.append(TensorFile.of(for_rank(contents.rank_files, rank), entries))
    return files, stored


def _held_exactly(files: Sequence[TensorFile], specs: Mapping[TensorKey, TensorSpec]) -> dict[TensorKey, StoredTensor]:
    """The tensors that can be read back, bit for bit, from the assembled files."""
    extents: dict[TensorKey, dict[int, Extent]] = defaultdict(dict)
    for file in files:
        for entry in file.entries:
            if isinstance(entry, SliceEntry) and entry.spec.dtype == specs[entry.key].dtype and entry.spec.numel:
                extent = Extent(ShardSeries(entry.region), file.path, entry.name)
                extents[entry.key].setdefault(entry.region.start, extent)
    ordered = {key: tuple(found[start] for start in sorted(found)) for key, found in extents.items()}
    return {key: StoredTensor(specs[key], found) for key, found in ordered.items() if extents_cover(found, specs[key])}


def is_streamed(entry: FileEntry, coverage: Coverage) -> TypeGuard[SliceEntry]:
    """Whether its bytes go straight to the file. For any other item, the writer first assembles the whole sources."""
    return isinstance(entry, SliceEntry) and entry.key not in coverage.dim_orders


def requests_for(
    entry: FileEntry, coverage: Coverage, mine: Mapping[TensorKey, LocalShard], rank: int
) -> Iterator[ReadRequest]:
    if is_streamed(entry, coverage):
        needs = [(entry.key, entry.spec.dtype, entry.region)]
    else:
        needs = [(key, coverage.specs[key].dtype, Region.whole(coverage.specs[key].numel)) for key in entry.sources]
    for key, dtype, region in needs:
        own = mine[key].region if key in mine else EMPTY
        for series in coverage.runs[key]:
            for supplier, part in series.split(region):
                yield ReadRequest(rank if own.contains(part) else supplier, (key, dtype), part.scale(dtype.itemsize))
