"""Memory order, bytes and comparisons, against torch and NumPy."""

import itertools
import math

import pytest
import torch

from trainer_fsdp_fix.sharding.tensors import (
    as_bytes,
    dim_order_of,
    same_values,
    shares_storage,
    unflatten,
    within_rounding,
)

MATRIX = torch.arange(12.0).view(3, 4)


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 1, 4)])
def test_the_order_of_any_permutation_rebuilds_it_from_memory(shape):
    memory = torch.arange(math.prod(shape))
    for dims in itertools.permutations(range(3)):
        tensor = memory.view(shape).permute(dims)
        order = dim_order_of(tensor.shape, tensor.stride())
        assert (order == ()) == tensor.is_contiguous()
        assert torch.equal(unflatten(memory, tensor.shape, order), tensor)


@pytest.mark.parametrize("tensor", [MATRIX[:, :2], MATRIX[0].expand(2, 4)], ids=["gaps", "overlap"])
def test_a_tensor_that_is_not_dense_has_no_order(tensor):
    assert dim_order_of(tensor.shape, tensor.stride()) is None


@pytest.mark.parametrize(
    "tensor", [MATRIX, MATRIX.T, MATRIX[1], MATRIX[1, 1], MATRIX[1:2, 1], MATRIX[:0, 1], MATRIX > 3]
)
def test_bytes_are_numpys(tensor):
    assert as_bytes(tensor).numpy().tobytes() == tensor.numpy().tobytes()


def test_views_share_a_storage_and_copies_do_not():
    assert shares_storage(MATRIX[0], MATRIX[2])
    assert not shares_storage(MATRIX, MATRIX.clone())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("part", [slice(0, 8), slice(1, 9), slice(0, 7), slice(0, 16, 2)])
def test_a_change_to_any_element_is_seen_at_any_alignment(dtype, part):
    first = torch.arange(16, dtype=dtype)[part]
    assert same_values(first, first.clone()) and same_values(first * 0, first * -0.0)
    for index in range(len(first)):
        second = torch.arange(16, dtype=dtype)[part]
        second[index] += 1
        assert not same_values(first, second)


def test_nan_is_the_same_as_nan_and_nothing_else():
    values = torch.tensor([1, math.nan, math.inf])
    for compare in (same_values, within_rounding):
        assert compare(values, values.clone())
        assert not compare(values, torch.tensor([1, 0, math.inf]))
        assert not compare(values, torch.tensor([2, math.nan, math.inf]))


@pytest.mark.parametrize(("dtype", "too_far"), [(torch.float32, 1.001), (torch.bfloat16, 1.1)])
def test_the_next_float_is_within_rounding_and_a_real_change_is_not(dtype, too_far):
    values = MATRIX.to(dtype)
    assert within_rounding(torch.nextafter(values, values + 1), values)
    assert not within_rounding(values * too_far, values)


def test_a_value_near_zero_is_judged_by_the_size_of_the_others():
    assert within_rounding(torch.tensor([1e-8, 1]), torch.tensor([-1e-8, 1]))
    assert not within_rounding(torch.tensor([1e-8, 1e-8]), torch.tensor([-1e-8, 1e-8]))


def test_integers_are_not_rounded():
    assert not within_rounding(torch.tensor([10**9]), torch.tensor([10**9 + 1]))
