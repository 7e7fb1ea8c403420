"""The backend of a model that is not sharded, against its state dict."""

import torch

from tests.support.toy_model import Toy, wrapped
from trainer_fsdp_fix.backends.base import BackendKind
from trainer_fsdp_fix.backends.detect import backend_of


def test_writing_into_the_weights_loads_a_state_dict():
    source, model = Toy().state_dict(), Toy()
    backend = backend_of(wrapped(model))
    assert (backend.kind, backend.sharded, backend.label()) == (BackendKind.UNSHARDED, False, "unsharded")
    for weight in backend.weights():
        weight.shard("model").write(weight.region, source[weight.name].flatten())
    torch.testing.assert_close(model.state_dict(), source, rtol=0, atol=0)


def test_frozen_weights_and_buffers_are_told_apart():
    weights = backend_of(Toy()).weights()
    assert [weight.name for weight in weights if weight.is_buffer] == ["scale"]
    assert [weight.name for weight in weights if not weight.trainable] == ["scale", "head.bias"]


def test_optimizer_params_are_the_models_own_objects():
    model = Toy()
    names = {id(one.param): [segment.name for segment in one.segments] for one in backend_of(model).optimizer_params()}
    assert all(names[id(param)] == [name] for name, param in model.named_parameters())
