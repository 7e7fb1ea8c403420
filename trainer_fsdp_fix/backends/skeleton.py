"""An unwrapped twin of a model, usually without data, on which transformers and PEFT can work out names and write configs."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

import torch
from torch import nn
from torch.distributed.fsdp import FlatParameter

from trainer_fsdp_fix.backends.base import Weight, unwrap
from trainer_fsdp_fix.backends.fsdp2 import original_class


def skeleton(
    model: nn.Module, weights: Iterable[Weight], values: Mapping[str, torch.Tensor]
) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    """The model as it was before any wrapping, made of the whole tensors in `values`, and those under all their names.

    Configs and other attributes are shared with `model`.
    """
    twin = _copy_tree(model, {})
    tensors: dict[str, torch.Tensor] = {}
    for weight in weights:
        tensor = values[weight.name]
        if not weight.is_buffer:
            tensor = nn.Parameter(tensor, requires_grad=weight.trainable)
        for name in weight.names:
            path, _, attribute = name.rpartition(".")
            module = twin.get_submodule(path)
            vars(module).pop(attribute, None)  # FSDP1 leaves views here, which would hide the parameter.
            (module._buffers if weight.is_buffer else module._parameters)[attribute] = tensor  # type: ignore[index]
            tensors[name] = tensor
    return twin, tensors


def _copy_tree(module: nn.Module, copies: dict[int, nn.Module]) -> nn.Module:
    module = unwrap(module)
    if id(module) not in copies:
        twin = copies[id(module)] = object.__new__(original_class(module))
        vars(twin).update(
            vars(module),
            _modules={
                name: child if child is None else _copy_tree(child, copies) for name, child in module._modules.items()
            },
            _parameters={
                name: param for name, param in module._parameters.items() if not isinstance(param, FlatParameter)
            },
            _buffers=dict(module._buffers),
            _state_dict_pre_hooks=OrderedDict(),  # FSDP2's would act on the live model.
        )
    return copies[id(module)]
