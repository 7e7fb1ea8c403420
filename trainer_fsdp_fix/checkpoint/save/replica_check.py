"""Compares the ranks that hold the same shard, since only one of these replicas is saved."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import xxhash

from trainer_fsdp_fix.checkpoint.save.coverage import Coverage, fingerprint
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.transfer import ReadRequest, TransferPlan
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.messages import listing, warn_once
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.sharding.tensors import within_rounding
from trainer_fsdp_fix.sharding.tile import Tile


class Differences(NamedTuple):
    """Descriptions of the replicas that are not equal."""

    within_rounding: list[str]
    beyond_rounding: list[str]


def check_replicas(shards: Mapping[TensorKey, LocalShard], coverage: Coverage, ranks: Ranks) -> None:
    """Raise if replicas differ by more than rounding, and warn once if they differ by less. Every rank must call it."""
    rounded, drifted = compare_replicas(shards, coverage, ranks)
    if drifted:
        raise CheckpointError(
            f"{listing(drifted, 4, '; ')}. These are replicas and should be equal, so nothing keeps them in step. "
            "Seed all ranks alike before building the model, and create every parameter before the model is wrapped."
        )
    if rounded and ranks.is_main:
        warn_once(
            "replicas",
            f"{listing(rounded, 2, '; ')}, by rounding only. Checkpoints hold one rank's values, so a resumed run "
            "will match this one closely, but not bit for bit.",
        )


def compare_replicas(shards: Mapping[TensorKey, LocalShard], coverage: Coverage, ranks: Ranks) -> Differences:
    """Describe the replicas that differ within rounding, and those that differ beyond it. Every rank must call it."""
    references = _first_with_other_values(shards, coverage, ranks)
    if references is None:
        return Differences([], [])
    keys, drifted = list(references), set[TensorKey]()

    def read(key: TensorKey, in_bytes: Region) -> torch.Tensor:
        return shards[key].read(in_bytes.unscale(shards[key].spec.dtype.itemsize))

    def compare(index: int, in_bytes: Region, data: torch.Tensor) -> None:
        key = keys[index]
        dtype = shards[key].spec.dtype
        if not within_rounding(read(key, in_bytes).view(dtype), data.view(dtype)):
            drifted.add(key)

    requests = [
        ReadRequest(source, key, shards[key].region.scale(shards[key].spec.dtype.itemsize))
        for key, source in references.items()
    ]
    TransferPlan(ranks, requests).run(ranks, read, compare)
    mine = [(f"{key} differs between rank {references[key]} and rank {ranks.rank}", key in drifted) for key in keys]
    found = [difference for report in ranks.gather("replica differences", mine) for difference in report]
    return Differences(
        [text for text, is_large in found if not is_large], [text for text, is_large in found if is_large]
    )


def _first_with_other_values(
    shards: Mapping[TensorKey, LocalShard], coverage: Coverage, ranks: Ranks
) -> dict[TensorKey, int] | None:
    """For each shard here that differs from its lowest-ranked replica, return that replica's rank.

    Returns `None` if the replicas are equal on all ranks.
    """
    digests = {key: fingerprint(shards[key]) for keys in coverage.replicated.values() for key in keys}
    summary = {
        replica_set: xxhash.xxh3_64_intdigest(b"".join(digests[key] for key in keys))
        for replica_set, keys in coverage.replicated.items()
    }
    seen: dict[int, int] = {}
    summaries = ranks.gather("replica digests", summary)
    if all(seen.setdefault(name, digest) == digest for other in summaries for name, digest in other.items()):
        return None
    first: dict[tuple[TensorKey, Tile, Region], tuple[int, bytes]] = {}
    details = {(key, shards[key].tile, shards[key].region): digest for key, digest in digests.items()}
    for rank, other in ranks.gather_distinct("replica details", details).items():
        for place, digest in other.items():
            first.setdefault(place, (rank, digest))
    return {place[0]: first[place][0] for place, digest in details.items() if digest != first[place][1]}
