"""Choosing which rank supplies each region of a tensor."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer_fsdp_fix import CheckpointError
from trainer_fsdp_fix.sharding.coverage import solve
from trainer_fsdp_fix.sharding.region import Region, covers_once
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec

KEY = TensorKey("model", "weight")
LENGTHS = st.lists(st.integers(0, 5), min_size=1, max_size=7)


def ranges_of(lengths):
    return list(itertools.pairwise([0, *itertools.accumulate(lengths)]))


def solved(ranges, numel):
    return solve({KEY: TensorSpec(torch.float32, (numel,))}, np.array([ranges]))[0][KEY]


@given(LENGTHS, st.integers(1, 3), st.data())
def test_each_wanted_element_comes_once_from_a_rank_that_holds_it(lengths, replicas, data):
    ranges, numel = data.draw(st.permutations(ranges_of(lengths) * replicas)), sum(lengths)
    runs = solved(ranges, numel)
    assert covers_once([series.region for series in runs], numel)
    start = data.draw(st.integers(0, numel))
    wanted = Region(start, data.draw(st.integers(start, numel)))
    parts = [(rank, series.region_of(rank), part) for series in runs for rank, part in series.split(wanted)]
    assert [index for _, _, part in parts for index in range(*part)] == list(range(*wanted))
    for rank, region, part in parts:
        assert region == ranges[rank]
        assert region.contains(part)


@given(LENGTHS.filter(any), st.data())
def test_a_missing_piece_is_a_hole(lengths, data):
    ranges = ranges_of(lengths)
    lost = data.draw(st.sampled_from([pair for pair in ranges if pair[0] < pair[1]]))
    with pytest.raises(CheckpointError, match=f"no rank holds elements {lost[0]}:{lost[1]} of weight"):
        solved([(0, 0) if pair == lost else pair for pair in ranges], sum(lengths))


@given(st.lists(st.sets(st.integers(1, 9)), min_size=1, max_size=4), st.data())
def test_replicas_may_be_cut_at_different_places(cuts, data):
    ranges = data.draw(st.permutations([pair for cut in cuts for pair in itertools.pairwise([0, *sorted(cut), 10])]))
    runs = solved(ranges, 10)
    assert covers_once([series.region for series in runs], 10)
    assert all(series.region_of(rank) == ranges[rank] for series in runs for rank in series.ranks)


def test_an_overlap_names_both_ranks():
    with pytest.raises(CheckpointError, match="overlap in elements 2:3 of weight, between rank 0's piece and rank 1's"):
        solved([(0, 3), (2, 5)], 5)


def test_even_sharding_is_one_run_and_replicas_share_the_work():
    assert len(solved(ranges_of([4] * 100), 400)) == 1
    specs = {TensorKey("model", name): TensorSpec(torch.float32, (4,)) for name in "abcd"}
    runs, _ = solve(specs, np.array([[(0, 4), (0, 4)]] * 4))
    assert sorted(found[0].ranks[0] for found in runs.values()) == [0, 0, 1, 1]
