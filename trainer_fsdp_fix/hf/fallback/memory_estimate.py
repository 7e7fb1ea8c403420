"""Estimates the memory that a model's training state takes under each strategy. `activations` has the rest of a step.

`plan --help` imports this module, so it imports neither torch nor transformers.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from trainer_fsdp_fix.config import bundled_config

# The rest of a GPU is left to the CUDA context, NCCL's buffers and fragmentation.
GPU_SHARE = 0.85
# The rest of a host is left to data loaders, the page cache and the system.
HOST_SHARE = 0.8

FP32_BYTES = 4
# Two moments of one byte, each with an fp32 scale for every 256 values.
_LOW_BIT_ADAM_BYTES = 2 * (1 + FP32_BYTES / 256)
# With double quantization, 64 weights share a scale of one byte, and 256 of those scales share one in fp32.
_SCALE_BYTES = (1 + FP32_BYTES / 256) / 64


class Strategy(Enum):
    """How training state is spread over the GPUs, in order of preference. ZeRO's values name bundled configs."""

    DDP = "ddp"
    FSDP = "fsdp"
    ZERO2 = "zero2"
    ZERO3 = "zero3"
    ZERO2_OFFLOAD = "zero2_offload"
    ZERO3_OFFLOAD = "zero3_offload"

    @property
    def offloads(self) -> bool:
        return self in (Strategy.ZERO2_OFFLOAD, Strategy.ZERO3_OFFLOAD)

    @property
    def zero_stage(self) -> int:
        """0 for DDP and FSDP."""
        if self in (Strategy.DDP, Strategy.FSDP):
            return 0
        return 2 if self in (Strategy.ZERO2, Strategy.ZERO2_OFFLOAD) else 3


class Fit(IntEnum):
    """Whether a job fits in memory, best first."""

    YES = 0
    TIGHT = 1
    """It fits by the estimate, with too little to spare for what the estimate leaves out."""
    NO = 2


@dataclass(frozen=True)
class ModelSize:
    """A model's size, in numbers of parameters."""

    total: int
    trainable: int
    largest_layer: int
    """The most parameters that are gathered at once."""
    largest_tensor: int
    quantized: int = 0
    """How many of the frozen parameters are packed into 4 bits."""
    frozen_value_bytes: float = 2
    """The size of each other frozen parameter, as it was loaded."""


@dataclass(frozen=True)
class Setup:
    """The settings of a run that decide how large its state is. The defaults are mixed precision with full sharding."""

    compute_bytes: int = 2
    """The precision of the forward pass: 2 for bf16 and fp16, 4 for fp32."""
    master_bytes: int = FP32_BYTES
    """The precision in which DDP and FSDP update the weights: 2 for pure bf16. ZeRO always updates them in fp32."""
    low_bit_optimizer: bool = False
    accumulates: bool = False
    sync_each_batch: bool = False
    """Whether FSDP reduces the gradients of each micro-batch. If not, every rank keeps them whole."""
    fsdp_shards: int | None = None
    """Among how many ranks FSDP shards, if not among all."""
    fsdp_reshards: bool = True
    """Whether FSDP frees a layer's gathered weights between the forward and the backward pass."""
    fsdp_offloads: bool = False
    zero_settings: Mapping[str, Any] | None = None
    """The `zero_optimization` section that sizes ZeRO's buffers, if it is not the bundled config's."""


@dataclass(frozen=True)
class Hardware:
    """The machines of a job. Memory is in bytes, on the smallest GPU and the smallest host."""

    gpu_names: tuple[str, ...]
    """The distinct GPU models. Empty for a job on CPUs."""
    gpu_memory: int
    host_memory: int
    ranks: int
    ranks_per_node: int
    deepspeed_version: str | None = None
    """The oldest on any node, or `None` if some node has none."""

    @property
    def device_memory(self) -> float:
        """The memory of a rank's GPU, or on CPUs its share of the host's."""
        return self.gpu_memory if self.gpu_names else self.host_memory / self.ranks_per_node


class Estimate(NamedTuple):
    """The bytes of state that a step needs. A GPU's vary within the step, and activations come on top of them."""

    gpu: float
    """On each GPU at its fullest, which is at the end of the backward pass or in the optimizer's step."""
    gpu_at_loss: float
    """On each GPU at the end of the forward pass, when the activations are at their largest."""
    host: float = 0

    def peak(self, activations: float) -> float:
        """Return the most that a GPU holds in a step, given the bytes of activations at the end of the forward pass."""
        return max(self.gpu, self.gpu_at_loss + activations)

    def fit(self, hardware: Hardware, activations: float = 0) -> Fit:
        """Return whether a step fits on the GPUs and in the hosts."""
        gpu, host = self.peak(activations), self.host
        if not hardware.gpu_names:  # What each rank would keep on its GPU is in host memory too.
            gpu, host = 0, host + gpu * hardware.ranks_per_node
        if gpu > hardware.gpu_memory or host > hardware.host_memory:
            return Fit.NO
        if gpu > GPU_SHARE * hardware.gpu_memory or host > HOST_SHARE * hardware.host_memory:
            return Fit.TIGHT
        return Fit.YES


def estimate(strategy: Strategy, size: ModelSize, setup: Setup, hardware: Hardware) -> Estimate:
    """Return the memory for weights, gradients, a fused AdamW's state and the strategy's own buffers."""
    if strategy is Strategy.DDP:
        return _ddp(size, setup, hardware)
    if strategy is Strategy.FSDP:
        return _fsdp(size, setup, hardware)
    settings = setup.zero_settings or json.loads(Path(bundled_config(strategy.value)).read_bytes())["zero_optimization"]
    stage = _zero2 if strategy.zero_stage == 2 else _zero3
    return stage(size, setup, hardware, settings, strategy.offloads)


def zero_weight_bytes(size: ModelSize, setup: Setup) -> float:
    """Return the bytes of the whole model once DeepSpeed has cast it to the precision of the forward pass."""
    return size.trainable * setup.compute_bytes + _frozen_bytes(size, setup.compute_bytes)


def checkpoint_size(size: ModelSize, setup: Setup, *, adapters_only: bool = False) -> int:
    """Return the bytes of one checkpoint: the trainable weights, AdamW's moments, and the frozen weights.

    With `adapters_only`, the frozen weights are left out, as they are for a model with PEFT adapters.
    """
    trained = size.trainable * (setup.master_bytes + _adam_bytes(setup, setup.master_bytes))
    return int(trained if adapters_only else trained + _frozen_bytes(size, size.frozen_value_bytes))


def _ddp(size: ModelSize, setup: Setup, hardware: Hardware) -> Estimate:
    gradients = size.trainable * setup.master_bytes
    resident = _own_state(size, setup) + size.quantized * _SCALE_BYTES
    if hardware.ranks > 1:
        resident += gradients  # DDP's buckets are a second copy of the gradients.
    # Autocast keeps its 16-bit copy of each weight for the backward pass.
    casts = size.trainable * setup.compute_bytes if setup.master_bytes > setup.compute_bytes else 0
    at_loss = resident + casts + (gradients if setup.accumulates else 0)
    return Estimate(max(resident + gradients, at_loss), at_loss)


def _fsdp(size: ModelSize, setup: Setup, hardware: Hardware) -> Estimate:
    shards = setup.fsdp_shards or hardware.ranks
    resident, gradients = _own_state(size, setup) / shards, size.trainable * setup.master_bytes / shards
    host = 0.0
    if setup.fsdp_offloads:
        resident, gradients, host = 0, 0, (resident + gradients) * hardware.ranks_per_node
    resident += size.quantized * _SCALE_BYTES  # The scales are no parameters, so nothing shards them.
    accumulated = gradients if setup.accumulates else 0
    if setup.accumulates and not setup.sync_each_batch:
        accumulated = size.trainable * setup.compute_bytes
    # One layer in use and one being fetched. In the backward pass, also one layer's gradients before they are reduced.
    two_layers = 2 * size.largest_layer * setup.compute_bytes
    in_backward = two_layers * (1 + size.trainable / size.total / 2)
    gathered = two_layers if setup.fsdp_reshards else max(two_layers, zero_weight_bytes(size, setup))
    at_loss = resident + accumulated + gathered
    return Estimate(max(resident + max(gradients, accumulated) + in_backward, at_loss), at_loss, host)


def _zero2(size: ModelSize, setup: Setup, hardware: Hardware, settings: Mapping[str, Any], offloads: bool) -> Estimate:
    share, width = size.trainable / hardware.ranks, setup.compute_bytes
    weights = zero_weight_bytes(size, setup) + size.quantized * _SCALE_BYTES
    buckets = settings["reduce_bucket_size"] * width * (2 if settings["overlap_comm"] else 1) if share else 0
    largest = min(size.largest_tensor, size.trainable) * width
    if offloads:
        # The master weights, their gradients, a 16-bit staging copy of the weights, and a buffer for one gradient.
        pinned = [share * FP32_BYTES, share * FP32_BYTES, share * width, largest]
        if setup.accumulates:
            pinned.append(share * width)
        host = sum(_pinned(one, hardware) for one in pinned) + share * 2 * FP32_BYTES
        at_loss = weights + largest  # The GPU has a buffer for one gradient too.
        in_fp32 = min(size.largest_tensor, share) * FP32_BYTES  # A gradient is converted before it leaves.
        return Estimate(at_loss + buckets + largest + in_fp32, at_loss, host * hardware.ranks_per_node)
    resident = weights + share * (FP32_BYTES + _adam_bytes(setup, FP32_BYTES))
    # The optimizer's step flattens a rank's gradients into a second copy, and converts that into a third.
    in_step = share * (2 * width + (FP32_BYTES if width < FP32_BYTES else 0))
    in_backward = share * width + buckets + largest
    return Estimate(resident + max(in_step, in_backward), resident + (share * width if setup.accumulates else 0))


def _zero3(size: ModelSize, setup: Setup, hardware: Hardware, settings: Mapping[str, Any], offloads: bool) -> Estimate:
    share, width = size.trainable / hardware.ranks, setup.compute_bytes
    weights = zero_weight_bytes(size, setup) / hardware.ranks
    gathered = min(size.total, max(settings["stage3_max_live_parameters"], size.largest_tensor)) * width
    bucket = settings["reduce_bucket_size"] * width if share else 0
    resident = bucket + size.quantized * _SCALE_BYTES
    in_backward = gathered + min(size.largest_tensor, size.trainable) * width
    group = min(settings["sub_group_size"], share)
    if offloads:
        # The 16-bit weights and gradients are one buffer each. The fp32 ones are one for each sub-group.
        in_fp32 = share / group * _pinned(group * FP32_BYTES, hardware) if share else 0
        host = _pinned(weights, hardware) + _pinned(share * width, hardware) + 2 * in_fp32 + share * 2 * FP32_BYTES
        return Estimate(resident + in_backward, resident + gathered, host * hardware.ranks_per_node)
    # Unlike FSDP, it keeps its share of the gradients through the forward pass.
    resident += weights + share * (width + FP32_BYTES + _adam_bytes(setup, FP32_BYTES))
    return Estimate(resident + max(in_backward, group * (width + FP32_BYTES)), resident + gathered)


def _own_state(size: ModelSize, setup: Setup) -> float:
    """Return the bytes of all weights and moments, as DDP and FSDP keep them."""
    trained = size.trainable * (setup.master_bytes + _adam_bytes(setup, setup.master_bytes))
    return trained + _frozen_bytes(size, size.frozen_value_bytes)


def _frozen_bytes(size: ModelSize, value_bytes: float) -> float:
    return (size.total - size.trainable - size.quantized) * value_bytes + size.quantized / 2


def _adam_bytes(setup: Setup, weight_bytes: int) -> float:
    return _LOW_BIT_ADAM_BYTES if setup.low_bit_optimizer else 2 * weight_bytes


def _pinned(size: float, hardware: Hardware) -> float:
    """Return what a buffer takes once it is pinned for a GPU: torch's allocator rounds it up to a power of two."""
    return 2 ** math.ceil(math.log2(size)) if size and hardware.gpu_names else size
