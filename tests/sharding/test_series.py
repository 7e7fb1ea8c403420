"""A series against `torch.split` of the elements that it covers."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.series import ShardSeries

SMALL, POSITIVE = st.integers(0, 5), st.integers(1, 4)


@given(SMALL, POSITIVE, SMALL, POSITIVE, POSITIVE, st.integers(0, 24), st.integers(0, 24))
def test_each_rank_holds_the_next_equal_part(start, length, first_rank, count, step, wanted_start, wanted_numel):
    ranks, wanted = range(first_rank, first_rank + count * step, step), Region.at(wanted_start, wanted_numel)
    series, elements = ShardSeries(Region.at(start, length), ranks), torch.arange(start, start + length * count)
    held = {rank: part.tolist() for rank, part in zip(ranks, elements.split(length), strict=True)}
    assert list(range(*series.region)) == elements.tolist()
    assert [list(range(*series.region_of(rank))) for rank in range(24)] == [held.get(rank, []) for rank in range(24)]
    expected = [(rank, [index for index in held[rank] if index in range(*wanted)]) for rank in ranks]
    assert [(rank, list(range(*part))) for rank, part in series.split(wanted)] == [pair for pair in expected if pair[1]]
