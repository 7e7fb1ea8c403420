"""Describes the live hardware and a live model, for the memory estimate."""

import importlib.util
from collections import Counter

import torch
from torch import nn

from trainer_fsdp_fix.backends.zero import full_numel
from trainer_fsdp_fix.distributed.host_memory import host_memory
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf.fallback.memory_estimate import Hardware, ModelSize


def describe_hardware(device: torch.device, ranks: Ranks) -> Hardware:
    """A collective."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    has_deepspeed = importlib.util.find_spec("deepspeed") is not None
    mine = (gpu and gpu.name, gpu.total_memory if gpu else 0, host_memory().total, ranks.host, has_deepspeed)
    names, gpu_memory, memory, hosts, installed = zip(*ranks.gather("hardware", mine), strict=True)
    gpu_names = tuple(dict.fromkeys(name for name in names if name))
    return Hardware(gpu_names, min(gpu_memory), min(memory), ranks.size, max(Counter(hosts).values()), all(installed))


def describe_model(model: nn.Module, width: int) -> ModelSize:
    """Works on the meta device."""
    params = list(model.parameters())
    blocks = [block for module in model.modules() if isinstance(module, nn.ModuleList) for block in module]
    layers = [sum(map(full_numel, block.parameters())) for block in blocks]
    trainable = sum(full_numel(param) for param in params if param.requires_grad)
    return ModelSize(
        max(1, sum(map(full_numel, params))), trainable, max([0, *layers, *map(full_numel, params)]), width
    )
