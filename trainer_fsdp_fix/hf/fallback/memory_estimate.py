"""How much memory a model's state takes under each way of training. Arithmetic only; activations are not counted."""

from dataclasses import dataclass
from typing import NamedTuple

from trainer_fsdp_fix.config import ZERO_CONFIGS

STRATEGIES = ("ddp", "fsdp", *ZERO_CONFIGS)
# The rest of a GPU is left to activations, communication buffers and fragmentation.
GPU_SHARE = 0.75
# The rest of a host is left to data loaders, the page cache and the system.
HOST_SHARE = 0.8
_FP32, _ADAM = 4, 8


@dataclass(frozen=True)
class ModelSize:
    """Counts of parameters. `largest_layer` is the most that is gathered as one. `width` is bytes per value."""

    total: int
    trainable: int
    largest_layer: int
    width: int = 2


@dataclass(frozen=True)
class Hardware:
    """Memory is in bytes, on the smallest GPU and the smallest host. Without GPUs, `gpu_names` is empty."""

    gpu_names: tuple[str, ...]
    gpu_memory: int
    host_memory: int
    ranks: int
    ranks_per_node: int
    has_deepspeed: bool = True


class Estimate(NamedTuple):
    """Bytes on each GPU and on each host."""

    gpu: float
    host: float

    def fits(self, hardware: Hardware) -> bool:
        if not hardware.gpu_names:
            return self.gpu * hardware.ranks_per_node + self.host <= HOST_SHARE * hardware.host_memory
        return self.gpu <= GPU_SHARE * hardware.gpu_memory and self.host <= HOST_SHARE * hardware.host_memory


def estimate(strategy: str, size: ModelSize, hardware: Hardware) -> Estimate:
    """Weights, gradients and AdamW state, with fp32 copies of what is trained."""
    weights, frozen = size.total * size.width, (size.total - size.trainable) * size.width
    in_fp32 = size.trainable * (_FP32 + _FP32 + _ADAM)  # Weight, gradient and moments.
    beside_weights = size.trainable * (size.width + _FP32 + _ADAM)  # ZeRO's gradient, master copy and moments.
    # One layer in use and one being fetched, and their gradients before they are reduced.
    gathered = 2 * size.largest_layer * size.width * (1 + size.trainable / size.total)
    ranks, node_share = hardware.ranks, hardware.ranks_per_node / hardware.ranks
    return {
        "ddp": Estimate(frozen + in_fp32, 0),
        "fsdp": Estimate((frozen + in_fp32) / ranks + gathered, 0),
        "zero2": Estimate(weights + beside_weights / ranks, 0),
        "zero3": Estimate((weights + beside_weights) / ranks + gathered, 0),
        "zero2_offload": Estimate(weights, in_fp32 * node_share),
        "zero3_offload": Estimate(gathered, (weights + in_fp32) * node_share),
    }[strategy]


def checkpoint_size(size: ModelSize, *, adapters_only: bool = False) -> int:
    frozen = 0 if adapters_only else (size.total - size.trainable) * size.width
    return frozen + size.trainable * (_FP32 + _ADAM)
