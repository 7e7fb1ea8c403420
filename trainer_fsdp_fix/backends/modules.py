"""Walks a model under the names that its modules and tensors have without any wrappers."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from trainer_fsdp_fix.sharding.names import WRAPPED_ATTRIBUTES

_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class ModuleTensor(NamedTuple):
    """A parameter or buffer under one of its full names, with the module and the attribute that hold it."""

    name: str
    module: nn.Module
    attribute: str
    tensor: Any


class TiedTensor(NamedTuple):
    """A parameter or buffer with all its full names. It has several if it is tied."""

    names: tuple[str, ...]
    tensor: Any


def is_engine(module: nn.Module) -> bool:
    """Return whether a module is a `DeepSpeedEngine`, without importing DeepSpeed."""
    deepspeed = sys.modules.get("deepspeed")
    return isinstance(module, getattr(deepspeed, "DeepSpeedEngine", ()))


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers of DDP, DeepSpeed, FSDP1, activation checkpointing and torch.compile."""
    while True:
        children: dict[str, Any] = module._modules
        if "module" in children and (isinstance(module, _PARALLEL_WRAPPERS) or is_engine(module)):
            module = children["module"]
        elif names := children.keys() & WRAPPED_ATTRIBUTES:
            module = children[min(names)]
        else:
            return module


def named_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each unwrapped module with the prefix of its tensors' names. A shared module comes once for each name."""
    stack = [("", module)]
    while stack:
        prefix, module = stack.pop()
        if module._modules:
            module = unwrap(module)
            children = reversed(module._modules.items())
            stack += [(f"{prefix}{name}.", child) for name, child in children if child is not None]
        yield prefix, module


def hooks_of(module: nn.Module) -> list[object]:
    """Return the hooks of a module's own forward and backward pass."""
    kinds = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for hooks in kinds for hook in hooks.values()]


def global_hooks() -> list[object]:
    """Return the hooks that run in the forward and backward pass of every module."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [hook for kind in kinds for hook in getattr(nn.modules.module, f"_global_{kind}_hooks").values()]


def modules_with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that have a `get_extra_state` of their own, by their prefixes."""
    modules = named_modules(model)
    return {name: module for name, module in modules if type(module).get_extra_state is not nn.Module.get_extra_state}


def named_tensors(model: nn.Module) -> Iterator[ModuleTensor]:
    """Yield each parameter and persistent buffer, once for each of its names."""
    for prefix, module in named_modules(model):
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and attribute not in module._non_persistent_buffers_set:
                yield ModuleTensor(prefix + attribute, module, attribute, tensor)


def unsaved_buffers_of(model: nn.Module) -> Iterator[ModuleTensor]:
    """Yield each non-persistent buffer, which a state dict leaves out."""
    for prefix, module in named_modules(model):
        for attribute in sorted(module._non_persistent_buffers_set):
            if (buffer := module._buffers.get(attribute)) is not None:
                yield ModuleTensor(prefix + attribute, module, attribute, buffer)


def distinct_tensors(model: nn.Module) -> list[TiedTensor]:
    """Return each parameter and persistent buffer once, with all its names."""
    return group_ties(named_tensors(model))


def trainable_except(model: nn.Module, known: Iterable[torch.Tensor]) -> list[str]:
    """Return the first name of each trainable tensor that is not among `known`."""
    ids = set(map(id, known))
    return [names[0] for names, tensor in distinct_tensors(model) if tensor.requires_grad and id(tensor) not in ids]


def group_ties(entries: Iterable[ModuleTensor]) -> list[TiedTensor]:
    """Merge the entries that hold the same tensor, in order of first appearance."""
    names, tensors = defaultdict(list), {}
    for entry in entries:
        names[id(entry.tensor)].append(entry.name)
        tensors[id(entry.tensor)] = entry.tensor
    return [TiedTensor(tuple(names[identity]), tensor) for identity, tensor in tensors.items()]


def module_prefixes(model: nn.Module) -> dict[int, list[str]]:
    """Return every prefix that `named_modules` gives a module, by the module's `id`."""
    prefixes = defaultdict(list)
    for prefix, module in named_modules(model):
        prefixes[id(module)].append(prefix)
    return prefixes


def full_name(info: Any, prefixes: Mapping[int, list[str]]) -> str:
    """Return the first name of a parameter, given FSDP's record of its `module` and `param_name`."""
    return prefixes[id(info.module)][0] + info.param_name


def parent_prefix(name: str) -> str:
    """Return the prefix of the module that holds a tensor or a module: `a.` for both `a.weight` and `a.b.`."""
    parent, dot, _ = name.removesuffix(".").rpartition(".")
    return parent + dot


def holds_data(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's bytes are its values: it is not on the meta device, quantised, sparse or a wrapper."""
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_sparse or hasattr(tensor, "__tensor_flatten__"))
