"""Describes the job's hardware, for the memory estimate."""

import importlib.metadata
from collections import Counter
from typing import NamedTuple

import torch
from packaging.version import Version

from trainer_fsdp_fix.distributed.host_memory import host_memory
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf.fallback.memory_estimate import Hardware


class _RankHardware(NamedTuple):
    gpu_name: str | None
    gpu_memory: int
    host: str
    host_memory: int
    deepspeed_version: str | None


def describe_hardware(device: torch.device, ranks: Ranks) -> Hardware:
    """Return the hardware of the whole job, given this rank's device. Every rank must call it."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    mine = _RankHardware(
        gpu_name=gpu.name if gpu else None,
        gpu_memory=gpu.total_memory if gpu else 0,
        host=ranks.host,
        host_memory=host_memory().total,
        deepspeed_version=installed_version("deepspeed"),
    )
    by_rank = ranks.gather("hardware", mine)
    versions = [rank.deepspeed_version for rank in by_rank if rank.deepspeed_version]
    return Hardware(
        gpu_names=tuple(dict.fromkeys(rank.gpu_name for rank in by_rank if rank.gpu_name)),
        gpu_memory=min(rank.gpu_memory for rank in by_rank),
        host_memory=min(rank.host_memory for rank in by_rank),
        ranks=ranks.size,
        ranks_per_node=max(Counter(rank.host for rank in by_rank).values()),
        deepspeed_version=min(versions, key=Version) if len(versions) == ranks.size else None,
    )


def installed_version(package: str) -> str | None:
    """Return a package's version without importing it, or `None` if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
