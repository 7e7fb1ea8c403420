"""An optimizer's own state dict, through a file and back."""

import copy

import torch

from tests.support.toy_model import Toy, step
from trainer_fsdp_fix.backends.detect import live_optimizer
from trainer_fsdp_fix.backends.optimizer_state_dict import get_state, set_state


def transfer(path, source, target):
    """Each of the two is an optimizer and its model."""
    torch.save(get_state(live_optimizer(source[0], {"": source[1]})), path)
    set_state(live_optimizer(target[0], {"": target[1]}), torch.load(path, weights_only=True))


def test_adafactor_continues_exactly(tmp_path):
    model = Toy()
    optimizer = torch.optim.Adafactor(model.parameters())
    step(model, optimizer)
    other = copy.deepcopy(model)
    fresh = torch.optim.Adafactor(other.parameters())
    transfer(tmp_path / "state", (optimizer, model), (fresh, other))
    step(model, optimizer)
    step(other, fresh)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_what_load_state_dict_would_round_or_lose_comes_back(tmp_path):
    def build():
        model, temperature = Toy().bfloat16(), torch.nn.Parameter(torch.rand(1))
        return torch.optim.SGD([*model.parameters(), temperature]), model

    (optimizer, model), (fresh, other), precise = build(), build(), torch.rand(5, 3)
    optimizer.state[model.embed.weight]["momentum_buffer"] = precise
    optimizer.param_groups[0]["counts"] = {model.head.bias: 3}
    transfer(tmp_path / "state", (optimizer, model), (fresh, other))
    assert torch.equal(fresh.state[other.embed.weight]["momentum_buffer"], precise)
    assert fresh.param_groups[0]["counts"][other.head.bias] == optimizer.param_groups[0]["counts"][model.head.bias] == 3
    assert torch.equal(fresh.param_groups[0]["params"][-1], optimizer.param_groups[0]["params"][-1])
