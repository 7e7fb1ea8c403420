"""Naming the parameters of an optimizer that was saved by index."""

import pytest
import torch

from trainer_fsdp_fix import OptimizerMismatchError
from trainer_fsdp_fix.checkpoint.load.external_optimizer import name_optimizer
from trainer_fsdp_fix.checkpoint.load.source import LiveParameters
from trainer_fsdp_fix.formats.external.base import StoredOptimizer
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec

SHAPES = {"weight": (2, 3), "bias": (2,)}


def saved(keys, **options):
    state = {
        key: {"exp_avg": StoredTensor(TensorSpec(torch.float32, shape), ()), "step": torch.tensor(4.0)}
        for key, shape in zip(keys, SHAPES.values(), strict=True)
    }
    return StoredOptimizer(state=state, groups=[{"params": list(keys), "lr": 0.1, "fused": True, **options}])


def test_the_first_order_in_which_all_shapes_fit_is_taken():
    orders = [[["weight"], ["bias"]], [["bias", "weight"]], [["weight", "bias"]]]
    metadata, slots = name_optimizer(saved([0, 1]), "optimizer", LiveParameters(SHAPES, orders))
    assert {key.name: tensor.spec.shape for key, tensor in slots.items()} == SHAPES
    assert metadata.groups == [(["weight", "bias"], {"lr": 0.1})]
    assert metadata.scalars["bias"]["step"].value == 4


def test_recorded_names_need_no_order():
    optimizer = saved([0, 1], param_names=list(SHAPES))
    assert (
        TensorKey("optimizer", "bias", "exp_avg")
        in name_optimizer(optimizer, "optimizer", LiveParameters(SHAPES)).slots
    )


def test_state_that_was_saved_by_name_needs_no_model():
    assert [key.name for key in name_optimizer(saved(SHAPES), "optimizer", None).slots] == list(SHAPES)


def test_indices_are_never_guessed():
    with pytest.raises(OptimizerMismatchError, match="does not fit"):
        name_optimizer(saved([0, 1]), "optimizer", LiveParameters(SHAPES, [[["bias", "weight"]]]))
