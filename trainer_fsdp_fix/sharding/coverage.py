"""Checks that the ranks' shards cover each tensor once, and chooses who supplies each region."""

from collections.abc import Mapping

import numpy as np

from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec


def solve(
    specs: Mapping[TensorKey, TensorSpec], ranges: np.ndarray
) -> tuple[dict[TensorKey, list[ShardSeries]], np.ndarray]:
    """From `ranges[tensor, rank] = (start, stop)`, choose one supplier for each range. Replicas share the work.

    Also returns, by tensor and rank, a number for the set of ranks that hold the same range, or 0 if no other does.
    """
    runs: dict[TensorKey, list[ShardSeries]] = {}
    replica_sets = np.zeros(ranges.shape[:2], dtype=np.int64)
    # Their sum identifies a set of ranks.
    tokens = np.asarray(np.random.default_rng(0).integers(1, 1 << 40, ranges.shape[1]))
    loads = np.zeros(ranges.shape[1], dtype=np.int64)
    for row, (key, spec) in enumerate(specs.items()):
        ranks = np.flatnonzero(ranges[row, :, 1] > ranges[row, :, 0])
        ranks = ranks[np.lexsort((ranges[row, ranks, 1], ranges[row, ranks, 0]))]
        starts, stops = ranges[row, ranks].T
        firsts = np.flatnonzero((np.diff(starts, prepend=-1) != 0) | (np.diff(stops, prepend=-1) != 0))
        _check_tiling(key, spec, starts[firsts], stops[firsts], ranks[firsts])
        runs[key] = []
        if not len(firsts):
            continue
        counts = np.diff(firsts, append=len(ranks))
        replica_sets[row, ranks] = np.repeat(np.where(counts > 1, np.add.reduceat(tokens[ranks], firsts), 0), counts)
        replica = int(loads[: counts.min()].argmin())
        loads[replica] += spec.nbytes
        runs[key] = _compress(starts[firsts], stops[firsts] - starts[firsts], ranks[firsts + replica])
    return runs, replica_sets


def _check_tiling(key: TensorKey, spec: TensorSpec, starts: np.ndarray, stops: np.ndarray, ranks: np.ndarray) -> None:
    ends, beginnings = np.append(0, stops), np.append(starts, spec.numel)
    for index in np.flatnonzero(ends != beginnings)[:1]:
        before = f"rank {ranks[index - 1]}'s piece" if index else "the start"
        after = f"rank {ranks[index]}'s piece" if index < len(ranks) else "the end"
        low, high = sorted((ends[index], beginnings[index]))
        fault = "no rank holds" if ends[index] < beginnings[index] else "pieces overlap in"
        raise CheckpointError(
            f"{fault} elements {low}:{high} of {key}, between {before} and {after}. The ranks disagree about how it "
            "is sharded: look for code that changes parameters or optimizer state on some ranks only."
        )


def _compress(starts: np.ndarray, lengths: np.ndarray, ranks: np.ndarray) -> list[ShardSeries]:
    breaks = np.flatnonzero((np.diff(lengths, prepend=-1) != 0) | (np.diff(ranks, prepend=-2) != 1))
    rows = np.stack([starts[breaks], lengths[breaks], ranks[breaks], np.diff(breaks, append=len(starts))], axis=1)
    return [
        ShardSeries(Region.at(start, length), range(rank, rank + count)) for start, length, rank, count in rows.tolist()
    ]
