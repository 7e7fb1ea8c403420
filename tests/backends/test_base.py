"""Where a weight falls in a partition of a flat buffer, against indexing a real buffer."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer_fsdp_fix.backends.base import Segment
from trainer_fsdp_fix.sharding.region import Region


@given(st.integers(0, 14), st.integers(0, 3))
def test_a_segment_selects_the_same_elements_from_the_weight_and_from_the_partition(position, rank):
    buffer = torch.arange(20)
    weight, partition = buffer[position : position + 6], buffer.chunk(4)[rank]
    segment = Segment.in_partition("weight", (2, 3), position, Region.at(5 * rank, 5))
    shared = weight[torch.isin(weight, partition)].tolist()
    assert weight[segment.region.slice].tolist() == partition[segment.in_param.slice].tolist() == shared
