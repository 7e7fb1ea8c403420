"""Reads what a backend's mixed precision casts, so that an unwrapped copy of the model can do the same."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from trainer_fsdp_fix.backends.fsdp2 import fsdp_params
from trainer_fsdp_fix.backends.modules import named_modules, parent_prefix, unwrap
from trainer_fsdp_fix.backends.zero import is_partitioned


class Casts(NamedTuple):
    """The types that floating-point tensors get in one module. `None` leaves them as they are."""

    entry: torch.dtype | None = None
    """For its inputs, when it is called from outside the model."""
    buffers: torch.dtype | None = None
    inputs: torch.dtype | None = None
    """For its inputs, in every call."""
    outputs: torch.dtype | None = None


def casts_by_module(model: nn.Module) -> dict[str, Casts]:
    """Return the casts of each module by its prefix. Inside an FSDP unit, `entry` and `buffers` are the unit's."""
    of_units = _zero_3_casts(model) | _fsdp1_casts(model) | _fsdp2_casts(model)
    casts: dict[str, Casts] = {}
    for prefix, module in named_modules(model):
        parent = casts.get(parent_prefix(prefix), Casts())
        casts[prefix] = of_units.get(id(module), Casts(entry=parent.entry, buffers=parent.buffers))
    return casts


def parameter_dtypes(model: nn.Module) -> dict[str, torch.dtype]:
    """Return the types in which FSDP gathers the parameters that it casts. A tied one may have only one name here."""
    by_module: dict[int, dict[str, Any]] = {}
    for param in fsdp_params(model):
        info = param._module_info
        by_module.setdefault(id(info.module), {})[info.param_name] = param.mp_policy.param_dtype
    unit: Any
    for unit in FullyShardedDataParallel.fsdp_modules(model):
        if not unit._handle:
            continue
        for info in unit._handle.flat_param._param_infos:
            by_module.setdefault(id(info.module), {})[info.param_name] = unit.mixed_precision.param_dtype
    return {
        prefix + name: dtype
        for prefix, module in named_modules(model)
        for name, dtype in by_module.get(id(module), {}).items()
        if dtype is not None
    }


def _fsdp1_casts(model: nn.Module) -> dict[int, Casts]:
    units: list[Any] = FullyShardedDataParallel.fsdp_modules(model)
    casts = {}
    for unit in units:
        policy, module = unit.mixed_precision, unwrap(unit)
        inputs = policy.param_dtype if policy.cast_forward_inputs else None
        entry = policy.param_dtype if policy.cast_root_forward_inputs else inputs
        casts[id(module)] = Casts(entry=entry, buffers=policy.buffer_dtype, inputs=inputs)
        if hasattr(module, "_wrap_overrides"):  # FSDP runs batch norms in fp32, and casts their results back.
            casts[id(module)] = Casts(inputs=torch.float32, outputs=units[0].mixed_precision.param_dtype)
    ignored = {id(module): Casts() for unit in units for module in unit._ignored_modules}
    return ignored | casts


def _fsdp2_casts(model: nn.Module) -> dict[int, Casts]:
    casts = {}
    for unit in model.modules():
        if isinstance(unit, FSDPModule):
            policy = unit._get_fsdp_state()._mp_policy
            inputs = policy.param_dtype if policy.cast_forward_inputs else None
            casts[id(unwrap(unit))] = Casts(entry=inputs, inputs=inputs, outputs=policy.output_dtype)
    return casts


def _zero_3_casts(model: nn.Module) -> dict[int, Casts]:
    """Return the cast of the whole model's inputs: ZeRO keeps the weights in 16 bits, and Trainer casts to match."""
    dtypes = {param.dtype for param in model.parameters() if is_partitioned(param)} & {torch.bfloat16, torch.float16}
    return {id(unwrap(model)): Casts(entry=dtypes.pop())} if len(dtypes) == 1 else {}
