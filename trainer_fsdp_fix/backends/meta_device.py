"""Gives memory to a model on the meta device, keeping its parameters the objects that an optimizer already holds."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.backends.fsdp2 import fsdp_params


def materialise(model: nn.Module) -> None:
    """Allocate uninitialised memory for each parameter and buffer that is on the meta device."""
    tensors = [*model.parameters(), *model.buffers()]
    device = _device_for(tensors)
    offloaded = {id(param.sharded_param) for param in fsdp_params(model) if param.offload_to_cpu}
    for tensor in tensors:
        if local(tensor).is_meta:
            allocated = torch.empty_like(tensor, device="cpu" if id(tensor) in offloaded else device)
            if isinstance(tensor, nn.Parameter):
                allocated = nn.Parameter(allocated, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, allocated)


def _device_for(tensors: list[torch.Tensor]) -> torch.device:
    """Return the device of the first mesh, or else of the first tensor that has memory, or else the default one."""
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            return torch.device(tensor.device_mesh.device_type)
    return next((tensor.device for tensor in tensors if not tensor.is_meta), torch.get_default_device())
