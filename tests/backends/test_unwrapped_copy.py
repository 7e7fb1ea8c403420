"""The copy of a model without its wrappers."""

from types import MethodType

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.support.toy_model import Toy, wrapped
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.unwrapped_copy import calls_redirected, unwrapped_copy

TOKENS = torch.arange(5)


def copy_of(model, values):
    return unwrapped_copy(model, backend_of(model).weights(), values)


def test_the_copy_is_the_plain_model_with_the_given_values_and_the_original_is_untouched():
    model, reference = Toy(), Toy()
    before = model(TOKENS)
    copy, tensors = copy_of(wrapped(model), reference.state_dict())
    assert repr(copy) == repr(reference)
    assert torch.equal(copy(TOKENS), reference(TOKENS))
    assert tensors.keys() == reference.state_dict().keys()
    assert copy.head.weight is copy.embed.weight
    assert copy.blocks[0] is copy.blocks[1]
    assert not copy.head.bias.requires_grad
    assert torch.equal(model(TOKENS), before)


def test_the_scripts_hooks_and_bound_methods_act_on_the_copy():
    model, reference = Toy(), Toy()
    model.forward = MethodType(lambda self, tokens: Toy.forward(self, tokens) + 1, model)
    model.register_forward_hook(lambda module, inputs, output: output * 2)
    copy, _ = copy_of(model, reference.state_dict())
    assert torch.equal(copy(TOKENS), (reference(TOKENS) + 1) * 2)
    copy.register_forward_hook(lambda *_: None)
    assert len(model._forward_hooks) == 1


def test_calls_are_redirected_past_the_hooks_for_the_block_only():
    model = Toy()
    model.register_forward_hook(lambda module, inputs, output: output * 2)
    outer, before = checkpoint_wrapper(model), model(TOKENS)
    with pytest.raises(KeyError), calls_redirected(outer, forward=lambda tokens: "other"):
        assert outer(TOKENS) == model(TOKENS) == "other"
        raise KeyError
    assert torch.equal(outer(TOKENS), before)
