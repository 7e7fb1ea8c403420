"""Names the parameters in another program's optimizer state, which mostly knows them by index only."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trainer_fsdp_fix.backends.optimizer import ScalarState
from trainer_fsdp_fix.checkpoint.load.source import LiveParameters, SavedOptimizer
from trainer_fsdp_fix.checkpoint.optimizer_metadata import NOT_STATE, OptimizerMetadata, SavedGroup
from trainer_fsdp_fix.errors import OptimizerMismatchError
from trainer_fsdp_fix.formats.external.base import StoredOptimizer
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.shard import TensorKey

_Names = Mapping[Any, str]
"""The live name for each index or name in a state dict."""


def name_optimizer(saved: StoredOptimizer, item: str, live: LiveParameters | None) -> SavedOptimizer:
    """Key an optimizer's state by parameter name, using the first mapping of indices to names that fits all shapes.

    Without `live` parameters, that works only for state that was saved by name.
    """
    live = live or LiveParameters(_stored_shapes(saved))
    names = next((names for names in _namings(saved, live) if _fits(saved, names, live.shapes)), None)
    if names is None:
        raise OptimizerMismatchError(
            "its optimizer state does not fit this run's parameters, or is not element-wise. Use the model and the "
            "parameter groups that saved it, or set allow_fresh_optimizer=True to start a new optimizer."
        )
    slots: dict[TensorKey, StoredTensor] = {}
    scalars: dict[str, dict[str, ScalarState]] = {}
    for param, state in saved.state.items():
        for slot, value in state.items():
            if isinstance(value, StoredTensor):
                slots[TensorKey(item, names[param], slot)] = value
            else:
                scalars.setdefault(names[param], {})[slot] = _scalar(value)
    groups = [SavedGroup([names[param] for param in group["params"]], _options(group)) for group in saved.groups]
    dtypes = {key.name: tensor.spec.dtype for key, tensor in slots.items()}
    return SavedOptimizer(OptimizerMetadata(None, groups, saved.extra, dtypes=dtypes, scalars=scalars), slots)


def _namings(saved: StoredOptimizer, live: LiveParameters) -> Iterator[_Names]:
    """Yield each candidate mapping to live names whose groups have the same sizes as the saved groups."""
    params = [param for group in saved.groups for param in group["params"]]
    if all(isinstance(param, str) for param in params):
        yield {param: live.prefix + param for param in (*params, *saved.state)}
        return
    lengths = [len(group["params"]) for group in saved.groups if group["params"]]
    recorded = [group.get("param_names", ()) for group in saved.groups]
    for order in (recorded, *live.orders):
        if [len(group) for group in order if group] == lengths:
            yield dict(zip(params, (name for group in order for name in group), strict=True))


def _fits(saved: StoredOptimizer, names: _Names, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Return whether every slot is one number, or has one float for each element of its parameter."""

    def is_elementwise(value: Any, shape: tuple[int, ...] | None) -> bool:
        if isinstance(value, StoredTensor):
            return value.spec.shape == shape and value.spec.dtype.is_floating_point
        return value is None or isinstance(value, torch.Tensor | int | float)

    return all(
        is_elementwise(value, shapes.get(names.get(param, "")))
        for param, state in saved.state.items()
        for value in state.values()
    )


def _stored_shapes(saved: StoredOptimizer) -> dict[str, tuple[int, ...]]:
    return {
        param: value.spec.shape
        for param, state in saved.state.items()
        for value in state.values()
        if isinstance(value, StoredTensor)
    }


def _scalar(value: Any) -> ScalarState:
    return ScalarState(value.item(), value.dtype) if isinstance(value, torch.Tensor) else ScalarState(value)


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group's options. One that is a tensor, as a learning rate may be, has its content in `value`."""
    return {name: getattr(value, "value", value) for name, value in group.items() if name not in NOT_STATE}
