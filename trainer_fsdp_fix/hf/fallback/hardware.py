"""Measures the job's hardware and a model, for the memory estimate."""

import importlib.util
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from trainer_fsdp_fix.backends.zero import full_numel
from trainer_fsdp_fix.distributed.host_memory import host_memory
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf.fallback.memory_estimate import Hardware, ModelSize


class _RankHardware(NamedTuple):
    gpu_name: str | None
    gpu_memory: int
    host: str
    host_memory: int
    has_deepspeed: bool


def describe_hardware(device: torch.device, ranks: Ranks) -> Hardware:
    """Return the hardware of the whole job, given this rank's device. Every rank must call it."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    mine = _RankHardware(
        gpu_name=gpu.name if gpu else None,
        gpu_memory=gpu.total_memory if gpu else 0,
        host=ranks.host,
        host_memory=host_memory().total,
        has_deepspeed=importlib.util.find_spec("deepspeed") is not None,
    )
    by_rank = ranks.gather("hardware", mine)
    return Hardware(
        gpu_names=tuple(dict.fromkeys(rank.gpu_name for rank in by_rank if rank.gpu_name)),
        gpu_memory=min(rank.gpu_memory for rank in by_rank),
        host_memory=min(rank.host_memory for rank in by_rank),
        ranks=ranks.size,
        ranks_per_node=max(Counter(rank.host for rank in by_rank).values()),
        has_deepspeed=all(rank.has_deepspeed for rank in by_rank),
    )


def describe_model(model: nn.Module, bytes_per_value: int) -> ModelSize:
    """Count a model's parameters. They may be on the meta device, or partitioned by ZeRO-3."""
    params = list(model.parameters())
    param_sizes = [full_numel(param) for param in params]
    block_sizes = [sum(map(full_numel, block.parameters())) for block in repeated_blocks(model)]
    return ModelSize(
        total=max(1, sum(param_sizes)),  # The estimate divides by it.
        trainable=sum(full_numel(param) for param in params if param.requires_grad),
        largest_layer=max([*block_sizes, *param_sizes], default=0),
        bytes_per_value=bytes_per_value,
    )


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the members of every `ModuleList`, which is where a transformer keeps its layers."""
    return [block for module in model.modules() if isinstance(module, nn.ModuleList) for block in module]
