"""An unwrapped twin of a model, usually without data, on which transformers and PEFT work out names and configs."""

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
_BOOKKEEPING = {
    "_buffers",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
}


def unwrapped_copy(
    model: nn.Module, weights: Iterable[Weight], values: Mapping[str, torch.Tensor]
) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    """The model as it was before any wrapping, made of the whole tensors in `values`, and those under all their names.

    Configs and other attributes are shared with `model`.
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
            (module._buffers if weight.is_buffer else module._parameters)[attribute] = tensor  # type: ignore[assignment,index]
            tensors[name] = tensor
    return unwrapped, tensors


@contextlib.contextmanager
def calls_redirected(model: nn.Module, **methods: Callable[..., Any]) -> Iterator[None]:
    """Send calls of a model, and of each wrapper around it, to other functions, past the backend's hooks."""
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
    module = unwrap(module)
    if id(module) not in copies:
        unwrapped = copies[id(module)] = object.__new__(original_class(module))
        attributes = vars(unwrapped)
        attributes.update(vars(module), **{name: vars(module)[name].copy() for name in _BOOKKEEPING})
        attributes.pop("_compiled_call_impl", None)
        for name, value in vars(module).items():
            if type(value) is MethodType and value.__self__ is module:
                attributes[name] = MethodType(value.__func__, unwrapped)
                if name != "forward" and isinstance(module, FSDPModule):  # FSDP2 wraps `generate` to gather first.
                    del attributes[name]
        attributes.update(
            {
                name: OrderedDict(item for item in vars(module)[name].items() if not _is_backends(item[1]))
                for name in _HOOKS
            },
            _modules={
                name: child if child is None else _copy_tree(child, copies) for name, child in module._modules.items()
            },
            _parameters={
                name: param for name, param in module._parameters.items() if not isinstance(param, FlatParameter)
            },
            _state_dict_pre_hooks=OrderedDict(),  # FSDP2's would act on the live model.
        )
    return copies[id(module)]


def _is_backends(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(("torch.distributed.", "deepspeed."))
