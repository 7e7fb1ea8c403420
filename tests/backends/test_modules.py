"""Walking a wrapped model, against torch's own names for the plain one."""

import pytest
import torch

from tests.support.toy_model import Toy, wrapped
from trainer_fsdp_fix.backends import modules


def test_wrappers_are_seen_through():
    plain, model = Toy(), Toy()
    outer = wrapped(model)
    assert modules.unwrap(outer) is model
    assert [entry.name for entry in modules.named_tensors(outer)] == list(plain.state_dict())
    names = [prefix.removesuffix(".") for prefix, _ in modules.named_modules(outer)]
    assert names == [name for name, _ in plain.named_modules(remove_duplicate=False)]
    assert [entry.name for entry in modules.unsaved_buffers_of(outer)] == ["shift"]


def test_a_child_that_is_merely_called_module_is_no_wrapper():
    model = torch.nn.ModuleDict({"module": torch.nn.Linear(1, 1)})
    assert modules.unwrap(model) is model


def test_tied_tensors_and_shared_modules_come_once_with_all_their_names():
    model = Toy()
    assert [tied.names for tied in modules.distinct_tensors(model)] == [
        ("scale",),
        ("embed.weight", "head.weight"),
        ("blocks.0.weight", "blocks.1.weight"),
        ("blocks.0.bias", "blocks.1.bias"),
        ("head.bias",),
    ]
    assert modules.module_prefixes(model)[id(model.blocks[0])] == ["blocks.0.", "blocks.1."]
    assert modules.trainable_except(model, model.blocks.parameters()) == ["embed.weight"]


@pytest.mark.parametrize(
    ("name", "parent"), [("a.b.weight", "a.b."), ("a.b.", "a."), ("weight", ""), ("a.", ""), ("", "")]
)
def test_the_parent_of_a_name(name, parent):
    assert modules.parent_prefix(name) == parent


def test_only_a_dense_tensor_with_memory_holds_data():
    tensor = torch.eye(2)
    assert [modules.holds_data(one) for one in (tensor, tensor.to("meta"), tensor.to_sparse())] == [True, False, False]
