"""Copies a wrapped, sharded model as it was before any wrapping, with whole tensors that the caller supplies.

With tensors on the meta device, the copy takes no memory, and transformers and PEFT can work out names and
configs on it.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FlatParameter, FSDPModule

from trainer_fsdp_fix.backends.base import Weight
from trainer_fsdp_fix.backends.fsdp2 import original_class
from trainer_fsdp_fix.backends.modules import unwrap

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# The containers in a module that the copy must not share with the original.
_COPIED_CONTAINERS = {
    "_buffers",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
}


def unwrapped_copy(
    model: nn.Module, weights: Iterable[Weight], values: Mapping[str, torch.Tensor]
) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    """Return a copy of `model` without wrappers and backend hooks, and the copy's tensors under all their names.

    `values` has a whole tensor under the first name of each of `weights`. Configs and other attributes are shared with
    `model`.
    """
    unwrapped = _copy_tree(model, {})
    tensors: dict[str, torch.Tensor] = {}
    for weight in weights:
        tensor = values[weight.name]
        if not weight.is_buffer:
            tensor = nn.Parameter(tensor, requires_grad=weight.trainable)
        for name in weight.names:
            path, _, attribute = name.rpartition(".")
            module = unwrapped.get_submodule(path)
            vars(module).pop(attribute, None)  # FSDP1 leaves views here, which would hide the parameter.
            registry: Any = module._buffers if weight.is_buffer else module._parameters
            registry[attribute] = tensor
            tensors[name] = tensor
    return unwrapped, tensors


@contextlib.contextmanager
def calls_redirected(model: nn.Module, **methods: Callable[..., Any]) -> Iterator[None]:
    """For a block, replace `methods` on a model and on each wrapper around it, and suspend their forward hooks."""
    layers = [model]
    while layers[-1] is not unwrap(model):
        layers.append(next(child for child in layers[-1].children() if unwrap(child) is unwrap(model)))
    changes = {**methods, **{name: OrderedDict() for name in _HOOKS}}
    before = [{name: vars(layer)[name] for name in changes if name in vars(layer)} for layer in layers]
    for layer in layers:
        vars(layer).update(changes)
    try:
        yield
    finally:
        for layer, attributes in zip(layers, before, strict=True):
            for name in changes:
                del vars(layer)[name]
            vars(layer).update(attributes)


def _copy_tree(module: nn.Module, copies: dict[int, nn.Module]) -> nn.Module:
    """Copy a module and its children, but no tensors. `copies` goes by `id`, so that shared modules stay shared."""
    module = unwrap(module)
    if id(module) in copies:
        return copies[id(module)]
    copy = copies[id(module)] = object.__new__(original_class(module))
    original, attributes = vars(module), vars(copy)
    attributes.update(original)
    attributes.pop("_compiled_call_impl", None)
    for name in _COPIED_CONTAINERS:
        attributes[name] = original[name].copy()
    for name in (*_HOOKS, "_load_state_dict_post_hooks"):
        attributes[name] = OrderedDict(
            (key, hook) for key, hook in original[name].items() if not _is_backend_hook(hook)
        )
    attributes["_state_dict_pre_hooks"] = OrderedDict()  # FSDP2's would act on the live model.
    _rebind_methods(module, copy)
    attributes["_parameters"] = {
        name: param for name, param in module._parameters.items() if not isinstance(param, FlatParameter)
    }
    attributes["_modules"] = {
        name: None if child is None else _copy_tree(child, copies) for name, child in module._modules.items()
    }
    return copy


def _rebind_methods(module: nn.Module, copy: nn.Module) -> None:
    """Bind to `copy` the methods that were set on the instance `module`, such as accelerate's `forward`."""
    for name, value in vars(module).items():
        if type(value) is MethodType and value.__self__ is module:
            if name != "forward" and isinstance(module, FSDPModule):  # FSDP2 wraps `generate` to gather first.
                del vars(copy)[name]
            else:
                vars(copy)[name] = MethodType(value.__func__, copy)


def _is_backend_hook(hook: Any) -> bool:
    function = getattr(hook, "func", hook)  # It may be a `functools.partial`.
    return str(getattr(function, "__module__", "")).startswith(("torch.distributed.", "deepspeed."))
