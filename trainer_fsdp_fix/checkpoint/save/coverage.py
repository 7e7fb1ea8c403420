"""Before a byte is written, the ranks agree that each tensor is covered exactly once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.formats.safetensors_file import DTYPE_NAMES
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.coverage import solve
from trainer_fsdp_fix.sharding.region import EMPTY
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec
from trainer_fsdp_fix.sharding.tensors import DimOrder


@dataclass(frozen=True)
class Coverage:
    """`runs` says which rank supplies each range. `replicated` lists this rank's pieces by who else holds them."""

    specs: dict[TensorKey, TensorSpec]
    runs: dict[TensorKey, list[ShardSeries]]
    replicated: dict[int, list[TensorKey]]
    dim_orders: dict[TensorKey, DimOrder] = field(default_factory=dict)
    """Of the tensors whose ranges are not counted in row-major order."""


def agree(shards: Sequence[LocalShard], ranks: Ranks) -> Coverage:
    """Pool descriptions of the pieces, not their data, and settle who supplies what."""
    mine = {shard.key: shard for shard in shards}
    if len(mine) != len(shards):
        seen: set[TensorKey] = set()
        twice = [shard.key for shard in shards if shard.key in seen or seen.add(shard.key)]  # type: ignore[func-returns-value]
        raise CheckpointError(f"{listing(twice)} is held twice. Put each parameter in one optimizer group, once.")
    tables = ranks.gather_distinct("specs", {key: (shard.spec, shard.dim_order) for key, shard in mine.items()})
    specs, dim_orders = _merge(tables)
    ranges = np.array([mine[key].region if key in mine else EMPTY for key in specs], dtype=np.int64)
    reports = ranks.exchange("ranges", {0: ranges.reshape(-1, 2)})
    runs: dict[TensorKey, list[ShardSeries]] = {}
    replica_sets = {}
    if ranks.is_main:
        runs, sets = solve(specs, np.stack([reports[rank] for rank in range(ranks.size)], axis=1))
        replica_sets = dict(enumerate(sets.T))
    runs = ranks.broadcast("runs", runs)
    replicated = defaultdict(list)
    for key, replica_set in zip(specs, ranks.exchange("replicas", replica_sets)[0].tolist(), strict=True):
        if replica_set:
            replicated[replica_set].append(key)
    return Coverage(specs, runs, dict(replicated), dim_orders)


def fingerprint(shard: LocalShard) -> bytes:
    digest = xxhash.xxh3_64()
    for chunk in shard.region.chunks(WINDOW // shard.spec.dtype.itemsize):
        digest.update(shard.read(chunk).numpy().data)
    return bytes(digest.digest())


def _merge(
    tables: Mapping[int, Mapping[TensorKey, tuple[TensorSpec, DimOrder]]],
) -> tuple[dict[TensorKey, TensorSpec], dict[TensorKey, DimOrder]]:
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
