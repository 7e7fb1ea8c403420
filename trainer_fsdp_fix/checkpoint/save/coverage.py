"""Checks, before a byte is written, that the ranks' shards cover each tensor, and picks who supplies which part."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.formats.safetensors_file import DTYPE_NAMES
from trainer_fsdp_fix.formats.tensor_table import can_store
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.coverage import solve
from trainer_fsdp_fix.sharding.region import EMPTY, Region
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec
from trainer_fsdp_fix.sharding.tensors import DimOrder
from trainer_fsdp_fix.sharding.tile import WHOLE, Tile, end_to_end, is_tiling


@dataclass(frozen=True)
class Coverage:
    """How the ranks' shards make up a set of tensors."""

    specs: dict[TensorKey, TensorSpec]
    suppliers: dict[TensorKey, list[ShardSeries]]
    """Which rank supplies each region of a tensor. Of several replicas, only one does."""
    replicated: dict[int, list[TensorKey]]
    """This rank's shards that other ranks hold too, grouped by an id for the set of those ranks."""
    dim_orders: dict[TensorKey, DimOrder] = field(default_factory=dict)
    """The memory order of each tensor whose regions are not counted in row-major order."""
    tiles: dict[TensorKey, tuple[Tile, ...]] = field(default_factory=dict)
    """The tiles of each tensor that has several. For such a tensor, `suppliers` count the elements tile by tile."""

    def places_of(self, key: TensorKey) -> dict[Tile, Region]:
        """Return the range that each of a tensor's tiles occupies in the numbering that `suppliers` use."""
        return end_to_end(self.tiles.get(key, ()), self.specs[key].numel)


def agree_on_coverage(shards: Sequence[LocalShard], ranks: Ranks) -> Coverage:
    """Compare the descriptions of all ranks' shards, and raise if they do not fit. Every rank must call it."""
    mine = {shard.key: shard for shard in shards}
    if twice := [key for key, count in Counter(shard.key for shard in shards).items() if count > 1]:
        raise CheckpointError(f"{listing(twice)} is held twice. Put each parameter in one optimizer group, once.")
    tables = ranks.gather_distinct("specs", {key: (shard.spec, shard.dim_order) for key, shard in mine.items()})
    specs, dim_orders = _merge(tables)
    tiles = _agree_on_tiles(shards, specs, ranks)
    placed = {shard.key: _tile_by_tile(shard, tiles.get(shard.key, ())) for shard in shards}
    regions = np.array([placed.get(key, EMPTY) for key in specs], dtype=np.int64)
    reports = ranks.exchange("regions", {0: regions.reshape(-1, 2)})
    suppliers: dict[TensorKey, list[ShardSeries]] = {}
    replica_sets = {}
    if ranks.is_main:  # Only one rank holds the table of all tensors by all ranks.
        suppliers, sets = solve(specs, np.stack([reports[rank] for rank in range(ranks.size)], axis=1))
        replica_sets = dict(enumerate(sets.T))
    suppliers = ranks.broadcast("suppliers", suppliers)
    replicated = defaultdict(list)
    for key, replica_set in zip(specs, ranks.exchange("replicas", replica_sets)[0].tolist(), strict=True):
        if replica_set:
            replicated[replica_set].append(key)
    return Coverage(specs, suppliers, dict(replicated), dim_orders, tiles)


def fingerprint(shard: LocalShard) -> bytes:
    """Return a hash of a shard's values."""
    digest = xxhash.xxh3_64()
    for chunk in shard.region.chunks(WINDOW // shard.spec.dtype.itemsize):
        digest.update(shard.read(chunk).numpy().data)
    return bytes(digest.digest())


def _agree_on_tiles(
    shards: Sequence[LocalShard], specs: Mapping[TensorKey, TensorSpec], ranks: Ranks
) -> dict[TensorKey, tuple[Tile, ...]]:
    """Return the tiles of each tensor that has several. Every rank must call it."""
    mine = {shard.key: shard.tile for shard in shards if shard.tile != WHOLE and shard.tile.columns}
    found = defaultdict(set)
    for report in ranks.gather_distinct("tiles", mine).values():
        for key, tile in report.items():
            found[key].add(tile)
    for shard in shards:
        if shard.key in found and not shard.region.is_empty:
            found[shard.key].add(shard.tile)
    tiles = {key: tuple(sorted(its)) for key, its in found.items()}
    if odd := [key for key in tiles if not is_tiling(tiles[key], specs[key].numel)]:
        raise UnsupportedSetupError(
            f"the ranks' parts of {listing(odd)} overlap or leave gaps, so they cannot be saved. Give all ranks the "
            "same plan for tensor parallelism, with a size that divides the numbers of heads."
        )
    if fine := [key for key in tiles if not can_store(tiles[key])]:
        raise UnsupportedSetupError(
            f"{listing(fine)} is cut into more parts than a manifest can list. Pack fewer projections into one weight, "
            "or use a smaller size for tensor parallelism."
        )
    return tiles


def _tile_by_tile(shard: LocalShard, tiles: Sequence[Tile]) -> Region:
    """Return a shard's region when the tensor's elements are numbered tile by tile."""
    if not tiles or shard.region.is_empty:
        return shard.region
    return shard.region.shift(end_to_end(tiles, shard.spec.numel)[shard.tile].start)


def _merge(
    tables: Mapping[int, Mapping[TensorKey, tuple[TensorSpec, DimOrder]]],
) -> tuple[dict[TensorKey, TensorSpec], dict[TensorKey, DimOrder]]:
    """Make one table of the ranks' tensors. Raises if two ranks describe one differently, or one lacks a weight."""
    specs: dict[TensorKey, TensorSpec] = {}
    dim_orders: dict[TensorKey, DimOrder] = {}
    source: dict[TensorKey, int] = {}
    for rank, table in tables.items():
        for key, (spec, dim_order) in table.items():
            if specs.setdefault(key, spec) != spec:
                raise CheckpointError(
                    f"{key} is {specs[key]} on rank {source[key]} and {spec} on rank {rank}. "
                    "Build the same model on every rank."
                )
            if dim_orders.setdefault(key, dim_order) != dim_order:
                raise CheckpointError(
                    f"{key} has another memory format on rank {source[key]} than on rank {rank}. "
                    "Build the same model on every rank."
                )
            source.setdefault(key, rank)
    weights = [key for key in specs if not key.slot]
    for rank, table in tables.items():
        if absent := [key for key in weights if key not in table]:
            raise CheckpointError(
                f"{listing(absent)} exists on rank {source[absent[0]]} and not on rank {rank}. "
                "Build the same model on every rank."
            )
    if odd := [f"{key} is {spec}" for key, spec in specs.items() if spec.dtype not in DTYPE_NAMES]:
        raise UnsupportedSetupError(f"{listing(odd)}, a type that safetensors cannot store. Use another.")
    return specs, {key: dim_order for key, dim_order in dim_orders.items() if dim_order}
