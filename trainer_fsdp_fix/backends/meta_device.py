"""Gives memory to a model on the meta device, keeping its parameters the objects that an optimizer already holds."""

import itertools

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.backends.fsdp2 import fsdp_params


def materialise(model: nn.Module) -> None:
    """The values are undefined afterwards. Tensors that have memory already are left alone."""
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    meshes = (torch.device(tensor.device_mesh.device_type) for tensor in tensors if isinstance(tensor, DTensor))
    device = next(itertools.chain(meshes, (t.device for t in tensors if not t.is_meta)), torch.get_default_device())
    offloaded = {id(param.sharded_param) for param in fsdp_params(model) if param.offload_to_cpu}
    for tensor in tensors:
        if local(tensor).is_meta:
            blank = torch.empty_like(tensor, device="cpu" if id(tensor) in offloaded else device)
            blank = nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank
            torch.utils.swap_tensors(tensor, blank)
