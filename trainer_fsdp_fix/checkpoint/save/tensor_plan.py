"""Decides which rank writes which file of tensors, and from which ranks' shards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import xxhash

from trainer_fsdp_fix.checkpoint.save.coverage import Coverage, agree_on_coverage
from trainer_fsdp_fix.checkpoint.save.file_parts import FilePart, deal_files, is_streamed
from trainer_fsdp_fix.checkpoint.save.weaving import parts_in_order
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
class TensorPlan:
    """One rank's part in a `TensorWrite`. It holds no values, so it serves every save of the same shards."""

    coverage: Coverage
    files: list[FilePart]
    """What this rank writes."""
    shared: dict[str, list[int]]
    """For each file that has several writers, their ranks in the order of their parts."""
    transfer: TransferPlan
    """Delivers the bytes for `files`, in order."""
    stored: dict[TensorKey, StoredTensor]
    """Where each tensor will be found, for the manifest."""


def plan_tensors(write: TensorWrite, writers: Sequence[int], ranks: Ranks) -> TensorPlan:
    """Agree with the other ranks on how to carry out a write. Every rank must call it."""
    coverage = agree_on_coverage(write.shards, ranks)
    digest = xxhash.xxh3_64_intdigest(repr(write.files).encode())
    digests, hosts = zip(*ranks.gather("files to write", (digest, ranks.host)), strict=True)
    if odd := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise CheckpointError(
            f"rank 0 and rank {odd[0]} would write different files. Give all ranks the same settings."
        )
    dealt = deal_files(write.files, coverage, writers, dict(enumerate(hosts)))
    files, stored = assign_files(write, coverage, ranks.rank, dealt)
    mine = {shard.key: shard for shard in write.shards}
    entries = [entry for file in files for entry in file.entries]
    requests = [request for entry in entries for request in requests_for(entry, coverage, mine, ranks.rank)]
    shared = {path: its for path, its in dealt.items() if len(its) > 1}
    return TensorPlan(coverage, files, shared, TransferPlan(ranks, requests), stored)


def assign_files(
    write: TensorWrite, coverage: Coverage, rank: int, dealt: Mapping[str, Sequence[int]]
) -> tuple[list[FilePart], dict[TensorKey, StoredTensor]]:
    """Return what `rank` writes, given the result of `deal_files`, and where each tensor will be found."""
    mine = [(file, dealt[file.path]) for file in write.files if rank in dealt[file.path]]
    files = [FilePart.of(file, writers.index(rank), len(writers)) for file, writers in mine]
    stored = _held_exactly(write.files, coverage.specs)
    if write.rank_files is None:
        return files, stored
    entries = []
    for key, spec in coverage.specs.items():
        if key in stored:
            continue
        name = f"{key.name}/{key.slot}" if key.slot else key.name
        suppliers = coverage.suppliers[key]
        if key in coverage.dim_orders:  # Files are row-major, so the first rank that has a part reorders all of it.
            suppliers = [ShardSeries(Region.whole(spec.numel), suppliers[0].ranks[:1])]
        extents = tuple(Extent(series, write.rank_files, name) for series in suppliers)
        stored[key] = StoredTensor(spec, extents, tiles=coverage.tiles.get(key, ()))
        for region in [series.region_of(rank) for series in suppliers if rank in series.ranks]:
            tile, place = next(one for one in coverage.places_of(key).items() if one[1].contains(region))
            entries.append(
                SliceEntry(name, TensorSpec(spec.dtype, (region.numel,)), key, region.relative_to(place), tile)
            )
    if entries:
        files.append(FilePart.of(TensorFile.of(for_rank(write.rank_files, rank), entries)))
    return files, stored


def requests_for(
    entry: FileEntry, coverage: Coverage, mine: Mapping[TensorKey, LocalShard], rank: int
) -> Iterator[ReadRequest]:
    """Yield requests for the bytes that `rank` needs to write an entry. It reads its own shards where it can."""
    if is_streamed(entry, coverage):
        needs = [entry]
    else:
        needs = [SliceEntry.whole(key.name, coverage.specs[key], key) for key in entry.sources]
    for need in needs:
        key, dtype, places = need.key, need.spec.dtype, coverage.places_of(need.key)
        for tile, region in parts_in_order(need, coverage):
            own = mine[key].region if key in mine and mine[key].tile == tile else EMPTY
            for series in coverage.suppliers[key]:
                for supplier, placed in series.split(region.shift(places[tile].start)):
                    part = placed.relative_to(places[tile])
                    yield ReadRequest(
                        rank if own.contains(part) else supplier, (key, dtype), part.scale(dtype.itemsize)
                    )


def _held_exactly(files: Sequence[TensorFile], specs: Mapping[TensorKey, TensorSpec]) -> dict[TensorKey, StoredTensor]:
    """Return the tensors that can be read back, bit for bit, from the files of whole tensors."""
    extents: dict[TensorKey, dict[int, Extent]] = defaultdict(dict)
    for file in files:
        for entry in file.entries:
            if isinstance(entry, SliceEntry) and entry.spec.dtype == specs[entry.key].dtype and entry.spec.numel:
                extent = Extent(ShardSeries(entry.region), file.path, entry.name)
                extents[entry.key].setdefault(entry.region.start, extent)
    ordered = {key: tuple(found[start] for start in sorted(found)) for key, found in extents.items()}
    return {key: StoredTensor(specs[key], found) for key, found in ordered.items() if extents_cover(found, specs[key])}
