"""`Region` and `LocalShard`, against Python's sets and real tensors."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer_fsdp_fix.sharding.region import EMPTY, Region, covers_once
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec

REGIONS = st.builds(Region.at, st.integers(0, 20), st.integers(0, 20))


def elements(region):
    return list(range(50_000)[region.slice])


def regions_in(numel):
    return st.lists(st.integers(0, numel), min_size=2, max_size=2).map(lambda ends: Region(*sorted(ends)))


@st.composite
def strided_tensors(draw):
    """Distinct values, with the dimensions in any order and perhaps with gaps in memory."""
    shape = draw(st.lists(st.integers(1, 4), max_size=4))
    tensor = (
        torch.arange(float(torch.Size(shape).numel())).view(shape).permute(draw(st.permutations(range(len(shape)))))
    )
    return tensor[..., ::2] if shape and draw(st.booleans()) else tensor


@given(REGIONS, REGIONS)
def test_intersect_and_contains_agree_with_sets(first, second):
    shared = first.intersect(second)
    assert elements(shared) == sorted(set(elements(first)) & set(elements(second)))
    assert shared == second.intersect(first)
    assert shared.is_empty == (shared == EMPTY)
    assert first.contains(second) == (set(elements(second)) <= set(elements(first)))


@given(REGIONS, REGIONS)
def test_relative_to_indexes_a_tensor_that_holds_only_the_outer_region(outer, other):
    inner = outer.intersect(other)
    assert elements(outer)[inner.relative_to(outer).slice] == elements(inner)


@given(REGIONS, st.integers(0, 9))
def test_shift(region, offset):
    assert elements(region.shift(offset)) == [index + offset for index in elements(region)]


@given(REGIONS, st.sampled_from([torch.uint8, torch.int16, torch.int64]))
def test_scale_turns_elements_into_bytes_and_back(region, dtype):
    tensor, in_bytes = torch.arange(40).to(dtype), region.scale(dtype.itemsize)
    assert tensor.view(torch.uint8)[in_bytes.slice].view(dtype).tolist() == elements(region)
    assert in_bytes.unscale(dtype.itemsize) == region


@given(REGIONS, st.integers(1, 9))
def test_chunks(region, size):
    chunks = list(region.chunks(size))
    assert [index for chunk in chunks for index in elements(chunk)] == elements(region)
    assert all(0 < chunk.numel <= size for chunk in chunks)


@given(st.integers(0, 30), st.integers(1, 8))
def test_even_shares_are_those_of_torch_chunk(numel, count):
    shares = [Region.even_share(numel, index, count) for index in range(count)]
    expected = [part.tolist() for part in torch.arange(numel).chunk(count)]
    assert list(map(elements, shares)) == expected + [[]] * (count - len(expected))
    assert covers_once(shares, numel)


@given(st.lists(regions_in(4).filter(lambda region: not region.is_empty), max_size=4), st.integers(0, 4))
def test_covers_once(regions, numel):
    listed = list(itertools.chain.from_iterable(map(elements, regions)))
    assert covers_once(regions, numel) == (listed == list(range(numel)))


@given(strided_tensors(), st.data())
def test_read_and_write_are_row_major_whatever_the_strides(tensor, data):
    region, expected = data.draw(regions_in(tensor.numel())), tensor.flatten().clone()
    assert torch.equal(region.read(tensor), expected[region.slice])
    expected[region.slice] = -1 - torch.arange(region.numel)
    region.write(tensor, expected[region.slice].double())
    assert torch.equal(tensor.flatten(), expected)


@given(strided_tensors(), st.integers(0, 9), st.data())
def test_a_shard_is_addressed_by_positions_in_the_whole_tensor(tensor, start, data):
    shard = LocalShard(TensorKey("model", "w"), TensorSpec.of(tensor), Region.at(start, tensor.numel()), tensor)
    part, expected = data.draw(regions_in(tensor.numel())), tensor.flatten().clone()
    assert torch.equal(shard.read(part.shift(start)).view(torch.float32), expected[part.slice])
    expected[part.slice] = -1 - torch.arange(part.numel)
    shard.write(part.shift(start), expected[part.slice])
    assert torch.equal(tensor.flatten(), expected)
