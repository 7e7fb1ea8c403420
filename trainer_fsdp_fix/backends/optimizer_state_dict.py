"""Saves and restores this rank's part of an optimizer's own state dict, for state that is not element-wise.

Such state loads only with the same sharding. The keys of the saved dictionary are part of the format:

- `state_dict`: the optimizer's, with the local tensor in place of each DTensor.
- `cuts`: the placements, shape and strides of each of those DTensors, by parameter index and slot.
- `in_groups`: state that the optimizer keeps in its groups, by group index and option, and then by parameter index.
- `outsiders`: the values of the parameters that belong to no model.
- `sharded`: the type of each slot that is left out because it is stored as shards, by parameter index and slot.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer, is_keyed_by_parameter

Slots = Mapping[torch.Tensor, Mapping[str, torch.Tensor]]
"""Some element-wise slots of an optimizer, by parameter and name."""


def get_state(live: LiveOptimizer, sharded: Slots | None = None) -> dict[str, Any]:
    """Return this rank's state without the `sharded` slots, in the form described above. It has views, not copies."""
    with live.params_in_groups():
        state_dict, params = live.state_dict(), _params(live)
    state, layouts = _without_dtensors(state_dict.get("state", {}))
    left_out = {}
    for index, param in enumerate(params):
        for slot in (sharded or {}).get(param, ()):
            left_out[index, slot] = state[index].pop(slot).dtype
            layouts.pop((index, slot), None)
    state_in_groups = _pop_state_in_groups(state_dict.get("param_groups", ()), params)
    return {
        "state_dict": {**state_dict, "state": state} if state else state_dict,
        "cuts": layouts,
        "in_groups": state_in_groups,
        "outsiders": [local(param) for param in live.params_outside_model],
        "sharded": left_out,
    }


def add_sharded_slots(live: LiveOptimizer, saved: dict[str, Any]) -> Slots:
    """Put zeros into `saved` for the slots that `get_state` has left out, and return them for a load to write into."""
    with live.params_in_groups():
        params = _params(live)
    added: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
    for (index, slot), dtype in saved.get("sharded", {}).items():
        zeros = torch.zeros_like(params[index], dtype=dtype, requires_grad=False)
        saved["state_dict"]["state"][index][slot] = added.setdefault(params[index], {})[slot] = zeros
    return added


def set_state(live: LiveOptimizer, saved: dict[str, Any]) -> None:
    """Restore what `get_state` returned on the same rank with the same sharding, after `add_sharded_slots`."""
    state = saved["state_dict"].get("state", {})
    with live.params_in_groups():
        params = _params(live)
        for (index, slot), (placements, shape, stride) in saved["cuts"].items():
            shard, mesh = state[index][slot].to(params[index].device), params[index].device_mesh
            state[index][slot] = DTensor.from_local(shard, mesh, placements, shape=torch.Size(shape), stride=stride)
        live.load_state_dict(saved["state_dict"])
    for index, param in enumerate(params):
        _undo_casts(live.optimizer.state.get(param, {}), state.get(index, {}))
    for (number, option), values in saved.get("in_groups", {}).items():
        live.optimizer.param_groups[number][option] = {params[index]: value for index, value in values.items()}
    for param, value in zip(live.params_outside_model, saved["outsiders"], strict=True):
        local(param).copy_(value)


def _params(live: LiveOptimizer) -> list[Any]:
    """Return the parameters in the order in which a state dict numbers them."""
    return [param for group in live.optimizer.param_groups for param in group["params"]]


def _without_dtensors(state: dict[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Return a copy of `state` with local tensors in place of DTensors, and what it takes to rebuild those."""
    plain, layouts = dict(state), {}
    for index, slots in state.items():
        if not isinstance(slots, dict):
            continue
        plain[index] = dict(slots)  # `slots` is the optimizer's live dictionary.
        for slot, value in slots.items():
            if isinstance(value, DTensor):
                layouts[index, slot] = (value.placements, tuple(value.shape), value.stride())
                plain[index][slot] = local(value)
    return plain, layouts


def _pop_state_in_groups(groups: list[dict[str, Any]], params: list[Any]) -> dict[Any, Any]:
    """Remove the options that are keyed by parameter from a state dict's groups, and return them keyed by index."""
    index_of = {id(param): index for index, param in enumerate(params)}
    state = {}
    for number, group in enumerate(groups):
        for option in list(group):
            if is_keyed_by_parameter(group[option]):
                state[number, option] = {index_of[id(param)]: value for param, value in group.pop(option).items()}
    return state


def _undo_casts(loaded: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Put back the slots that `load_state_dict` has cast to the parameter's type, such as fp32 state to bf16."""
    for slot, value in saved.items():
        if isinstance(value, torch.Tensor) and getattr(loaded.get(slot), "dtype", value.dtype) != value.dtype:
            loaded[slot] = value.to(loaded[slot].device)
