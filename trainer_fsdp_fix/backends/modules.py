"""Walks a model under the names that its modules and tensors have without any wrappers."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trainer_fsdp_fix.sharding.names import WRAPPED_ATTRIBUTES

_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def is_engine(module: nn.Module) -> bool:
    """Whether it is a `DeepSpeedEngine`, without importing DeepSpeed."""
    deepspeed = sys.modules.get("deepspeed")
    return isinstance(module, getattr(deepspeed, "DeepSpeedEngine", ()))


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any number of wrappers."""
    while True:
        children: dict[str, Any] = module._modules
        if "module" in children and (isinstance(module, _PARALLEL_WRAPPERS) or is_engine(module)):
            module = children["module"]
        elif names := children.keys() & WRAPPED_ATTRIBUTES:
            module = children[min(names)]
        else:
            return module


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module with the prefix that its tensors would have without wrappers. A shared one comes once per name."""
    module = unwrap(module)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, f"{prefix}{name}.")


def named_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """The full name, module, attribute and value of each parameter and persistent buffer."""
    for prefix, module in named_modules(model):
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and attribute not in module._non_persistent_buffers_set:
                yield prefix + attribute, module, attribute, tensor


def unsaved_buffers_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """As `named_tensors`, for the buffers that a state dict leaves out."""
    for prefix, module in named_modules(model):
        for attribute in sorted(module._non_persistent_buffers_set):
            if (buffer := module._buffers.get(attribute)) is not None:
                yield prefix + attribute, module, attribute, buffer


def group_ties(named: Iterator[tuple[str, torch.Tensor]]) -> list[tuple[tuple[str, ...], torch.Tensor]]:
    """Each distinct tensor with all its names, in order of first appearance."""
    names, tensors = defaultdict(list), {}
    for name, tensor in named:
        names[id(tensor)].append(name)
        tensors[id(tensor)] = tensor
    return [(tuple(names[identity]), tensor) for identity, tensor in tensors.items()]


def module_prefixes(model: nn.Module) -> dict[int, list[str]]:
    """By the `id` of each module, every prefix that `named_modules` gives it."""
    prefixes = defaultdict(list)
    for prefix, module in named_modules(model):
        prefixes[id(module)].append(prefix)
    return prefixes


def holds_data(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary dense tensor with memory, whose bytes are its values."""
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_sparse or hasattr(tensor, "__tensor_flatten__"))
