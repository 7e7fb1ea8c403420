"""Keeps in step the tensor-parallel parameters that were added after FSDP had sharded the model, such as LoRA's.

FSDP does not know them, and stock `Trainer` averages the gradients of plain tensors only. Each data-parallel group
would train an adapter of its own, and no checkpoint could hold them all.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import Trainer

from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer.data.global_batch import data_parallel_size

_HAS_HOOK = "_fsdp_safe_averages_gradient"


def synchronise(trainer: Trainer) -> None:
    """Give them the first group's values, and average their gradients from now on. Every rank must call it."""
    model, accelerator = trainer.model, trainer.accelerator
    if model is None or not compat.is_sharded_on_load(model) or data_parallel_size(trainer) == 1:
        return
    for param in model.parameters():
        if isinstance(param, DTensor) and param.requires_grad and param.device_mesh.mesh_dim_names == ("tp",):
            group = accelerator.torch_device_mesh["dp_shard"].get_group()
            dist.broadcast(local(param), dist.get_global_rank(group, 0), group)
            if not hasattr(param, _HAS_HOOK):
                param.register_post_accumulate_grad_hook(functools.partial(_average_gradient, accelerator, group))
                setattr(param, _HAS_HOOK, True)


def _average_gradient(accelerator: Any, group: dist.ProcessGroup, param: torch.Tensor) -> None:
    if accelerator.sync_gradients and param.grad is not None:
        dist.all_reduce(local(param.grad).div_(group.size()), group=group)
