"""Holds on to a model's shards as they are between two steps, so that another thread can save them during the next.

During a step, FSDP swaps gathered parameters in and out of the modules, and the forward pass may update buffers. The
shards themselves stay where they are, and keep their values until the optimizer steps.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from trainer_fsdp_fix.backends.base import Backend, BackendKind, Weight
from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.backends.modules import holds_data
from trainer_fsdp_fix.sharding.keeper import Keeper


def hold(backend: Backend, keeper: Keeper) -> Backend:
    """Return a copy of `backend` whose weights, optimizer parameters and extra states are fixed as they are now.

    Its `reshard` does nothing. Its parameters are still views of live memory, so they are valid only for as long as
    `keeper` reports no change.
    """
    backend.reshard()
    held = _with_weights(backend, [_kept(weight, keeper) for weight in backend.weights()])
    optimizer_params, extra_states = backend.optimizer_params(), kept_state(backend.extra_states(), keeper)
    if backend.kind is BackendKind.FSDP1:
        optimizer_params = [replace(one, held=one.param.detach()) for one in optimizer_params]
    vars(held).update(optimizer_params=lambda: optimizer_params, extra_states=lambda: extra_states)
    if backend.has_masters:
        buffers = {weight.name: weight for weight in held.weights() if weight.is_buffer}
        rounded = [buffers.get(weight.name) or _kept(weight, keeper) for weight in backend.as_computed().weights()]
        computed = _with_weights(backend.as_computed(), rounded)
        vars(computed).update(masters=held, extra_states=held.extra_states)
        vars(held).update(as_computed=lambda: computed)
    return held


def is_held(backend: Backend) -> bool:
    """Return whether `backend` is a result of `hold`."""
    return "weights" in vars(backend)


def kept_state(states: Mapping[str, Any], keeper: Keeper) -> dict[str, Any]:
    """Return a deep copy of some Python states, by name. It shares the tensors that `keeper` has no room for."""
    shared: dict[int, Any] = {}
    for name, state in states.items():
        for tensor in tensors_in(state):
            if holds_data(local(tensor)):
                is_copied = keeper.reserve(f"the state of {name!r}", local(tensor))
                shared[id(tensor)] = tensor.detach().clone() if is_copied else tensor
    return copy.deepcopy(dict(states), shared)


def revisions_of(optimizer: Any) -> list[tuple[int, int]]:
    """Return a value that differs once a tensor of the optimizer's state has been replaced or changed in place.

    It reads no data, and so misses a change through `.data`.
    """
    states = list(getattr(optimizer, "state", {}).values())
    return [(id(tensor), tensor._version) for tensor in tensors_in(states)]


def tensors_in(state: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in a nest of mappings, lists and tuples."""
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, Mapping | list | tuple):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from tensors_in(part)


def _kept(weight: Weight, keeper: Keeper) -> Weight:
    """Return a parameter as it is, with `keeper` watching it, and a buffer as a copy if `keeper` has room for one."""
    if not holds_data(weight.data):
        return weight
    if not weight.is_buffer:
        keeper.watch(weight.name, weight.data)
    elif keeper.reserve(weight.name, weight.data):
        return replace(weight, data=weight.data.clone())
    return weight


def _with_weights(backend: Backend, weights: list[Weight]) -> Backend:
    """Return a shallow copy of `backend`, of the same class, that has fixed `weights` and never reshards."""
    fixed = copy.copy(backend)
    vars(fixed).update(weights=lambda: weights, reshard=lambda: None)
    return fixed
