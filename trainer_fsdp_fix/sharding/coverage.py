"""Checks that the ranks' shards cover each tensor once, and chooses the rank that supplies each region.

It works on NumPy arrays instead of `Region`s, since a large job has thousands of tensors on each of thousands of ranks.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec


class Solution(NamedTuple):
    """Which rank supplies each region, and which ranks are replicas of each other."""

    series: dict[TensorKey, list[ShardSeries]]
    """For each tensor, its regions in order, with the rank that supplies each."""
    replica_sets: np.ndarray
    """By tensor and rank, an id of the set of ranks that hold the same region, or 0 if no other rank does."""


def solve(specs: Mapping[TensorKey, TensorSpec], regions: np.ndarray) -> Solution:
    """Choose one rank to supply each region, spreading the work over replicas.

    `regions[tensor, rank]` is `(start, stop)`, with the tensors in the order of `specs`. A tiled tensor's elements are
    counted tile by tile. Raises `CheckpointError` if the regions of a tensor do not make whole replicas of it.
    """
    tensor_count, rank_count, _ = regions.shape
    series: dict[TensorKey, list[ShardSeries]] = {}
    replica_sets = np.zeros((tensor_count, rank_count), dtype=np.int64)
    # Each rank gets a large random number, and the id of a set of ranks is the sum of theirs. So a set has the same id
    # for every tensor, and two different sets almost never share one.
    rank_ids = np.asarray(np.random.default_rng(0).integers(1, 1 << 40, rank_count))
    # The bytes given so far to the first replica of each region, to the second, and so on.
    loads = np.zeros(rank_count, dtype=np.int64)
    for row, (key, spec) in enumerate(specs.items()):
        # Sort the ranks that hold anything by their region. Replicas become neighbours, and `firsts` has the position
        # of the first of each set.
        ranks = np.flatnonzero(regions[row, :, 1] > regions[row, :, 0])
        ranks = ranks[np.lexsort((regions[row, ranks, 1], regions[row, ranks, 0]))]
        ranks = ranks[_of_one_cut(regions[row, ranks], spec.numel)]
        starts, stops = regions[row, ranks].T
        firsts = np.flatnonzero((np.diff(starts, prepend=-1) != 0) | (np.diff(stops, prepend=-1) != 0))
        _check_covered_once(key, spec, starts[firsts], stops[firsts], ranks[firsts])
        if not len(firsts):
            series[key] = []
            continue
        replica_counts = np.diff(firsts, append=len(ranks))
        set_ids = np.where(replica_counts > 1, np.add.reduceat(rank_ids[ranks], firsts), 0)
        replica_sets[row, ranks] = np.repeat(set_ids, replica_counts)
        replica = int(loads[: replica_counts.min()].argmin())
        loads[replica] += spec.nbytes
        series[key] = _to_series(starts[firsts], stops[firsts] - starts[firsts], ranks[firsts + replica])
    return Solution(series, replica_sets)


def _of_one_cut(regions: np.ndarray, numel: int) -> np.ndarray | slice:
    """Select all of these sorted regions, or those of one cut if they make whole replicas that are cut differently.

    ZeRO does that to a replicated weight when the ranks of an AutoTP group have flat buffers of different lengths.
    """
    starts, stops = regions.T
    is_equal_or_disjoint = (stops[:-1] <= starts[1:]) | ((starts[:-1] == starts[1:]) & (stops[:-1] == stops[1:]))
    if is_equal_or_disjoint.all() or not np.array_equal(starts[starts != 0], np.sort(stops[stops != numel])):
        return slice(None)
    selected, position = np.zeros(len(regions), dtype=bool), 0
    while position < numel:
        stop = stops[np.searchsorted(starts, position)]
        selected |= (starts == position) & (stops == stop)
        position = stop
    return selected


def _check_covered_once(
    key: TensorKey, spec: TensorSpec, starts: np.ndarray, stops: np.ndarray, ranks: np.ndarray
) -> None:
    """Raise unless each of these sorted regions starts where the one before it stops, from 0 to the tensor's end."""
    expected, actual = np.append(0, stops), np.append(starts, spec.numel)
    mismatches = np.flatnonzero(expected != actual)
    if not len(mismatches):
        return
    index = mismatches[0]
    before = f"rank {ranks[index - 1]}'s piece" if index else "the start"
    after = f"rank {ranks[index]}'s piece" if index < len(ranks) else "the end"
    low, high = sorted((expected[index], actual[index]))
    fault = "no rank holds" if expected[index] < actual[index] else "pieces overlap in"
    raise CheckpointError(
        f"{fault} elements {low}:{high} of {key}, between {before} and {after}. The ranks disagree about how it "
        "is sharded: look for code that changes parameters or optimizer state on some ranks only."
    )


def _to_series(starts: np.ndarray, lengths: np.ndarray, ranks: np.ndarray) -> list[ShardSeries]:
    """Merge adjacent regions into a series for as long as they have the same length and evenly spaced ranks.

    All series of a tensor get the same step: the distance between its first two ranks.
    """
    step = max(1, int(ranks[1] - ranks[0])) if len(ranks) > 1 else 1
    breaks = np.flatnonzero((np.diff(lengths, prepend=-1) != 0) | (np.diff(ranks, prepend=ranks[0]) != step))
    rows = np.stack([starts[breaks], lengths[breaks], ranks[breaks], np.diff(breaks, append=len(starts))], axis=1)
    return [
        ShardSeries(Region.at(start, length), range(rank, rank + count * step, step))
        for start, length, rank, count in rows.tolist()
    ]
