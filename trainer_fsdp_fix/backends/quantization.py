"""Finds the weights of quantised layers. Their bytes are codes or scales, and a cast would change what they mean.

bitsandbytes can pack 4-bit codes into a floating-point tensor, so that FSDP can shard it. The type alone does not tell.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainer_fsdp_fix.backends.base import Weight
from trainer_fsdp_fix.backends.modules import named_modules, parent_prefix
from trainer_fsdp_fix.sharding.shard import TensorSpec

# A state dict has a 4-bit weight's quantisation state under the weight's name, followed by this and `nf4` or `fp4`.
_QUANT_STATE = ".quant_state.bitsandbytes__"


def packed_names(specs: Mapping[str, TensorSpec], four_bit: Collection[str] = ()) -> set[str]:
    """Return the tensors of a state dict that belong to a quantised layer: all that it has, except its bias.

    `four_bit` are weights that bitsandbytes has packed, if `specs` lacks the entries that say so.
    """
    codes = {*four_bit, *(name.partition(_QUANT_STATE)[0] for name in specs if _QUANT_STATE in name)}
    codes |= {name for name, spec in specs.items() if _holds_codes(name, spec)}
    if not codes:
        return set()
    owners = {*map(parent_prefix, codes), *(f"{name}." for name in codes)}
    return {name for name in specs if _QUANT_STATE in name or (parent_prefix(name) in owners and _leaf(name) != "bias")}


def with_packed_marked(model: nn.Module, weights: Sequence[Weight]) -> list[Weight]:
    """Return a model's weights, with `is_packed` set on the frozen ones of its quantised layers."""
    four_bit = [f"{prefix}weight" for prefix, module in named_modules(model) if _is_4bit(module)]
    packed = packed_names({weight.name: weight.spec for weight in weights}, four_bit)
    return [replace(one, is_packed=True) if one.name in packed and not one.trainable else one for one in weights]


def attach_scales(model: nn.Module, copy: nn.Module) -> None:
    """Give the weights in an unwrapped copy of `model` the scales that bitsandbytes keeps as their attributes."""
    for prefix, live in _bitsandbytes_layers(model):
        layer: Any = copy.get_submodule(prefix.removesuffix("."))
        if _is_4bit(live):  # The layer keeps `quant_state` too, because FSDP replaces its weight.
            layer.weight.quant_state = live.quant_state or getattr(live.weight, "quant_state", None)
            layer.support_avx512bf16_for_cpu = False  # That kernel repacks the state, which the two models share.
        else:
            layer.weight.SCB = getattr(live.weight, "SCB", None)


def scales_of(copy: nn.Module) -> dict[str, torch.Tensor]:
    """Return what the layers of bitsandbytes add to the state dict of a model that has been through `attach_scales`."""
    return {
        prefix + name: value
        for prefix, layer in _bitsandbytes_layers(copy)
        for name, value in layer.state_dict().items()
        if name not in ("weight", "bias")
    }


def _bitsandbytes_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, module in named_modules(model):
        if _is_4bit(module) or hasattr(vars(module).get("state"), "SCB"):
            yield prefix, module


def _is_4bit(module: nn.Module) -> bool:
    return "quant_storage" in vars(module) and "quant_state" in vars(module)


def _holds_codes(name: str, spec: TensorSpec) -> bool:
    """Return whether a tensor has 8-bit floats, or is a weight of integers. Other integers are indices and masks."""
    if spec.dtype.is_floating_point or spec.dtype.is_complex:
        return spec.dtype.itemsize == 1
    is_weight = _leaf(name) in ("weight", "qweight", "weight_packed") or name.endswith("_blocks")
    return is_weight and spec.dtype != torch.bool


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
