"""An optimizer's own state dict, for state that cannot be cut by element, and what that state dict leaves out."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer, is_keyed_by_parameter


def get_state(live: LiveOptimizer) -> dict[str, Any]:
    """The state dict, with this rank's part in place of each DTensor, and indices in place of parameters."""
    with live.params_in_groups():
        state, index_of = live.optimizer.state_dict(), {id(param): n for n, param in enumerate(_params(live))}
    cuts = {}
    slots = {
        index: dict(entry) if isinstance(entry, dict) else entry for index, entry in state.get("state", {}).items()
    }
    for index, entry in slots.items():
        for slot, value in entry.items() if isinstance(entry, dict) else ():
            if isinstance(value, DTensor):
                cuts[index, slot] = (value.placements, tuple(value.shape), value.stride())
                entry[slot] = local(value)
    in_groups = {}
    for number, group in enumerate(state.get("param_groups", ())):
        for option in [option for option, value in group.items() if is_keyed_by_parameter(value)]:
            in_groups[number, option] = {index_of[id(param)]: value for param, value in group.pop(option).items()}
    return {
        "state_dict": {**state, "state": slots} if slots else state,
        "cuts": cuts,
        "in_groups": in_groups,
        "outsiders": [local(param) for param in live.params_outside_model],
    }


def set_state(live: LiveOptimizer, saved: dict[str, Any]) -> None:
    """Takes what `get_state` gave on the same layout."""
    with live.params_in_groups():
        params, slots = _params(live), saved["state_dict"].get("state", {})
        for (index, slot), (placements, shape, stride) in saved["cuts"].items():
            part = slots[index][slot].to(params[index].device)
            mesh = params[index].device_mesh
            slots[index][slot] = DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=stride)
        live.optimizer.load_state_dict(saved["state_dict"])
    for index, param in enumerate(params):
        state = live.optimizer.state.get(param, {})
        for slot, value in slots.get(index, {}).items():
            # load_state_dict casts to the parameter's type, which would round fp32 state beside bf16 weights.
            if isinstance(value, torch.Tensor) and getattr(state.get(slot), "dtype", value.dtype) != value.dtype:
                state[slot] = value.to(state[slot].device)
    for (number, option), values in saved.get("in_groups", {}).items():
        live.optimizer.param_groups[number][option] = {params[index]: value for index, value in values.items()}
    for param, value in zip(live.params_outside_model, saved["outsiders"], strict=True):
        local(param).copy_(value)


def _params(live: LiveOptimizer) -> list[Any]:
    return [param for group in live.optimizer.param_groups for param in group["params"]]
