"""Picks the backend by looking at the live model, never at settings."""

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from trainer_fsdp_fix.backends.base import Backend
from trainer_fsdp_fix.backends.fsdp1 import FSDP1Backend
from trainer_fsdp_fix.backends.fsdp2 import FSDP2Backend
from trainer_fsdp_fix.backends.plain import PlainBackend


def backend_of(model: nn.Module) -> Backend:
    modules = list(model.modules())
    if any(isinstance(module, FullyShardedDataParallel) for module in modules):
        return FSDP1Backend(model)
    if any(isinstance(module, FSDPModule) for module in modules):
        return FSDP2Backend(model)
    if any(isinstance(param, DTensor) for param in model.parameters()):
        return FSDP2Backend(model)
    return PlainBackend(model)
