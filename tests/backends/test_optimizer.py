"""A live optimizer's state by name, judged by continuing to train with torch's own optimizers."""

import copy

import pytest
import torch
from torch import optim

from tests.support.toy_model import Toy, step
from trainer_fsdp_fix import UnsupportedSetupError
from trainer_fsdp_fix.backends.base import OptimizerParam, Segment
from trainer_fsdp_fix.backends.detect import live_optimizer
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer, ScalarState
from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.sharding.region import EMPTY, Region


def trained(kind, **options):
    model = Toy()
    optimizer = kind(model.parameters(), **options)
    step(model, optimizer)
    return model, optimizer, live_optimizer(optimizer, {"": model})


def transfer(source, target):
    """Copy the state by name, as a save and a load do."""
    shards, counters = {shard.key: shard for shard in source.shards("optimizer")}, source.counters()
    for group in target.groups:
        for param in group.optimizer_params:
            name = param.segments[0].name
            slots = {key.slot: shard.spec.dtype for key, shard in shards.items() if key.name == name}
            target.allocate(group, param, slots, counters.get(name, {}))
    for shard in target.shards("optimizer"):
        shard.write(shard.region, shards[shard.key].data.flatten())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.AdamW, {"amsgrad": True}),
        (optim.SGD, {"momentum": 0.9}),
        (optim.NAdam, {}),
        (optim.ASGD, {}),
        (optim.Adagrad, {}),
    ],
)
def test_shards_and_counters_are_all_that_training_needs_to_continue(kind, options):
    model, optimizer, live = trained(kind, **options)
    assert live.is_elementwise()
    other = copy.deepcopy(model)
    fresh = kind(list(other.parameters())[::-1], **options)
    transfer(live, live_optimizer(fresh, {"": other}))
    step(model, optimizer)
    step(other, fresh)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_flat_parameters_slots_are_cut_into_its_weights():
    flat = torch.nn.Parameter(torch.zeros(5))
    segments = (Segment("a", (2, 2), Region(2, 4)), Segment("b", (6,), Region(0, 3), 2), Segment("c", (1,), EMPTY))

    class Flat(ReplicatedBackend):
        def optimizer_params(self):
            return [OptimizerParam(flat, segments)]

    optimizer = optim.SGD([flat])
    optimizer.state[flat] = {"momentum_buffer": torch.arange(5.0), "step": 3}
    live = LiveOptimizer(optimizer, {"model_1:": Flat(torch.nn.Module())})
    shards = {shard.key.name: shard.data.tolist() for shard in live.shards("optimizer")}
    assert shards == {"model_1:a": [0, 1], "model_1:b": [2, 3, 4], "model_1:c": []}
    assert live.counters() == {name: {"step": ScalarState(3)} for name in ("model_1:a", "model_1:b")}


def test_a_scalar_parameters_slots_are_not_taken_for_counters():
    model = torch.nn.ParameterDict({"temperature": torch.nn.Parameter(torch.tensor(1.0))})
    optimizer, model["temperature"].grad = optim.Adam(model.parameters()), torch.tensor(1.0)
    optimizer.step()
    live = live_optimizer(optimizer, {"": model})
    assert [shard.key.slot for shard in live.shards("optimizer")] == ["exp_avg", "exp_avg_sq"]
    assert live.counters() == {"temperature": {"step": ScalarState(1, torch.float32)}}


def test_allocating_reuses_memory_and_turns_deepspeeds_step_into_torchs():
    model, optimizer, live = trained(optim.Adam)
    group, old = live.groups[0], optimizer.state[model.embed.weight]["exp_avg"]
    live.allocate(group, group.optimizer_params[0], {"exp_avg": torch.float32}, {"step": ScalarState(7)})
    state = optimizer.state[model.embed.weight]
    assert state["exp_avg"] is old
    torch.testing.assert_close(state, {"step": torch.tensor(7.0), "exp_avg": torch.zeros(5, 3)})


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer, param: optimizer.state[param].update(rows=torch.ones(5)),
        lambda optimizer, param: optimizer.state[param].update(codes=torch.ones(5, 3, dtype=torch.uint8)),
        lambda optimizer, param: optimizer.state[param].update(history=[1.0]),
        lambda optimizer, param: optimizer.state.update(total={"step": 1}),
        lambda optimizer, param: optimizer.param_groups[0].update(momenta={param: torch.ones(5, 3)}),
        lambda optimizer, param: optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]}),
    ],
    ids=["factored", "quantised", "a list", "global state", "state in a group", "a parameter outside the model"],
)
def test_state_that_is_not_elementwise(change):
    model, optimizer, _ = trained(optim.Adam)
    change(optimizer, model.embed.weight)
    assert not live_optimizer(optimizer, {"": model}).is_elementwise()


def test_another_models_optimizer_is_refused():
    with pytest.raises(UnsupportedSetupError, match=r"\(Adam\) holds none of the model's parameters"):
        live_optimizer(optim.Adam(Toy().parameters()), {"": Toy()})
