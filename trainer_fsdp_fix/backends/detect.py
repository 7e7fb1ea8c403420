"""Picks the backend by looking at the live model, never at settings."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from trainer_fsdp_fix.backends import autotp
from trainer_fsdp_fix.backends.base import Backend
from trainer_fsdp_fix.backends.fsdp1 import FSDP1Backend
from trainer_fsdp_fix.backends.fsdp2 import FSDP2Backend
from trainer_fsdp_fix.backends.modules import is_engine
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.backends.zero import ZeROBackend, ZeROOptimizer, is_partitioned, is_zero_optimizer

_fixed: ContextVar[Mapping[nn.Module, Backend] | None] = ContextVar("fixed backends", default=None)


@contextlib.contextmanager
def fixed_backends(backends: Mapping[nn.Module, Backend]) -> Iterator[None]:
    """Make `backend_of` return these backends for their models, in this thread only. `held.py` makes such backends."""
    token = _fixed.set(backends)
    try:
        yield
    finally:
        _fixed.reset(token)


def backend_of(model: nn.Module) -> Backend:
    """Return the backend of a model, which must be given with all its wrappers."""
    if fixed := (_fixed.get() or {}).get(model):
        return fixed
    modules = list(model.modules())
    params = [param for module in modules for param in module._parameters.values() if param is not None]
    if is_engine(model) or any(map(is_partitioned, params)) or any(map(autotp.is_cut, params)):
        return ZeROBackend(model)
    if any(isinstance(module, FullyShardedDataParallel) for module in modules):
        return FSDP1Backend(model)
    has_dtensors = any(isinstance(param, DTensor) for param in params)
    if has_dtensors or any(isinstance(module, FSDPModule) for module in modules):
        return FSDP2Backend(model)
    return ReplicatedBackend(model)


def live_optimizer(optimizer: Any, models: Mapping[str, nn.Module]) -> LiveOptimizer:
    """Reshard the models, and return a view of an optimizer's state.

    `models` are those whose parameters it may step, each under the prefix that its parameters' names are to get.
    """
    backends = {prefix: backend_of(model) for prefix, model in models.items()}
    for backend in backends.values():
        backend.reshard()
    return optimizer_over(optimizer, backends)


def optimizer_over(optimizer: Any, backends: Mapping[str, Backend]) -> LiveOptimizer:
    """Return a view of an optimizer's state, given the backends of its models. They must have just been resharded."""
    if is_zero_optimizer(optimizer):
        return ZeROOptimizer(optimizer, backends)
    return LiveOptimizer(optimizer, backends)
