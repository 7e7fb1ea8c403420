"""Estimates the memory that a model's training state takes under each strategy. Activations are not counted."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, assert_never

# The rest of a GPU is left to activations, communication buffers and fragmentation.
GPU_SHARE = 0.75
# The rest of a host is left to data loaders, the page cache and the system.
HOST_SHARE = 0.8

_FP32_BYTES = 4
_ADAM_BYTES = 2 * _FP32_BYTES  # The two moments of one parameter.


class Strategy(StrEnum):
    """How training state is spread over the GPUs, in order of preference. ZeRO's values name bundled configs."""

    DDP = "ddp"
    FSDP = "fsdp"
    ZERO2 = "zero2"
    ZERO3 = "zero3"
    ZERO2_OFFLOAD = "zero2_offload"
    ZERO3_OFFLOAD = "zero3_offload"


@dataclass(frozen=True)
class ModelSize:
    """A model's size, in numbers of parameters."""

    total: int
    trainable: int
    largest_layer: int
    """The most parameters that are gathered at once."""
    bytes_per_value: int = 2
    """The precision of the forward pass: 2 for bf16 and fp16, 4 for fp32."""

    @property
    def weight_bytes(self) -> int:
        return self.total * self.bytes_per_value

    @property
    def frozen_bytes(self) -> int:
        return (self.total - self.trainable) * self.bytes_per_value


@dataclass(frozen=True)
class Hardware:
    """The machines of a job. Memory is in bytes, on the smallest GPU and the smallest host."""

    gpu_names: tuple[str, ...]
    """The distinct GPU models. Empty for a job on CPUs."""
    gpu_memory: int
    host_memory: int
    ranks: int
    ranks_per_node: int
    has_deepspeed: bool = True
    """Whether DeepSpeed is installed on every node."""


class Estimate(NamedTuple):
    """The bytes needed on each GPU and on each host."""

    gpu: float
    host: float = 0

    def fits(self, hardware: Hardware) -> bool:
        """Return whether this much state leaves enough memory for everything else."""
        host_limit = HOST_SHARE * hardware.host_memory
        if not hardware.gpu_names:  # What each rank would keep on its GPU is in host memory too.
            return self.gpu * hardware.ranks_per_node + self.host <= host_limit
        return self.gpu <= GPU_SHARE * hardware.gpu_memory and self.host <= host_limit


def estimate(strategy: Strategy, size: ModelSize, hardware: Hardware) -> Estimate:
    """Return the memory for weights, gradients and AdamW's state, with fp32 copies of the trainable weights."""
    # The fp32 weight, its fp32 gradient and the moments.
    fp32_state = size.trainable * (_FP32_BYTES + _FP32_BYTES + _ADAM_BYTES)
    # What ZeRO keeps on the GPU beside the weights: a gradient of their precision, the fp32 master and the moments.
    zero_state = size.trainable * (size.bytes_per_value + _FP32_BYTES + _ADAM_BYTES)
    # One layer in use and one being fetched, and their gradients before they are reduced.
    gathered_layers = 2 * size.largest_layer * size.bytes_per_value * (1 + size.trainable / size.total)
    node_share = hardware.ranks_per_node / hardware.ranks
    match strategy:
        case Strategy.DDP:
            return Estimate(gpu=size.frozen_bytes + fp32_state)
        case Strategy.FSDP:
            return Estimate(gpu=(size.frozen_bytes + fp32_state) / hardware.ranks + gathered_layers)
        case Strategy.ZERO2:
            return Estimate(gpu=size.weight_bytes + zero_state / hardware.ranks)
        case Strategy.ZERO3:
            return Estimate(gpu=(size.weight_bytes + zero_state) / hardware.ranks + gathered_layers)
        case Strategy.ZERO2_OFFLOAD:
            return Estimate(gpu=size.weight_bytes, host=fp32_state * node_share)
        case Strategy.ZERO3_OFFLOAD:
            return Estimate(gpu=gathered_layers, host=(size.weight_bytes + fp32_state) * node_share)
    assert_never(strategy)


def checkpoint_size(size: ModelSize, *, adapters_only: bool = False) -> int:
    """Return the bytes of one checkpoint: trainable weights in fp32, AdamW's moments, and the frozen weights.

    With `adapters_only`, the frozen weights are left out, as they are for a model with PEFT adapters.
    """
    trained_bytes = size.trainable * (_FP32_BYTES + _ADAM_BYTES)
    return trained_bytes if adapters_only else trained_bytes + size.frozen_bytes
