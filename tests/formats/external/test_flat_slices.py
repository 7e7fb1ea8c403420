"""Telling one rank's slice of a matrix from a vector that belongs in a model."""

import pytest
import torch

from trainer_fsdp_fix.formats.external.base import StoredWeights
from trainer_fsdp_fix.formats.external.flat_slices import evident_slices, likely_slices
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.shard import TensorSpec


def stored(shapes, source="model.safetensors"):
    tensors = {name: StoredTensor(TensorSpec(torch.float32, shape), ()) for name, shape in shapes.items()}
    return StoredWeights(source, tensors, live_names=False)


def test_flat_parameters_and_empty_weights_are_evident():
    shapes = {"a._flat_param": (9,), "b.weight": (0,), "c.weight": (0, 3), "d.mask": (0,), "e.weight": (9,)}
    assert evident_slices(stored(shapes)) == ["a._flat_param", "b.weight"]


@pytest.mark.parametrize(
    ("shapes", "slices"),
    [
        ({"a.weight": (8, 4), "norm.weight": (8,)}, []),
        ({"a.weight": (8, 4), "b.weight": (16,)}, ["b.weight"]),
        ({"a.weight": (8, 4), "norm.weight": (16,), "norm.bias": (16,)}, []),
        ({"norm.weight": (4,), "b.weight": (16,)}, ["b.weight"]),
    ],
)
def test_a_vector_longer_than_any_side_is_likely(shapes, slices):
    assert likely_slices(stored(shapes)) == slices


def test_an_adapter_may_be_nothing_but_norms():
    assert likely_slices(stored({"a.weight": (4,), "b.weight": (16,)}, "adapter_model.safetensors")) == []
