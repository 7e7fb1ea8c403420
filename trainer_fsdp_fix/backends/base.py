"""What every backend offers, and the walk through a wrapped model that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
from torch import nn

from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec
from trainer_fsdp_fix.sharding.tensors import DimOrder

GatheredUnit = AbstractContextManager[dict[str, torch.Tensor]]
"""While it is entered, which every rank must do, one unit's parameters are whole. It gives them by name."""


@dataclass(frozen=True, eq=False)
class Weight:
    """This rank's part of a parameter or persistent buffer. Tied weights are one `Weight` with several names."""

    names: tuple[str, ...]
    spec: TensorSpec
    region: Region
    data: torch.Tensor
    trainable: bool
    is_buffer: bool = False
    dim_order: DimOrder = ()

    @property
    def name(self) -> str:
        return self.names[0]

    def shard(self, item: str) -> LocalShard:
        return LocalShard(TensorKey(item, self.name), self.spec, self.region, self.data, dim_order=self.dim_order)


class Segment(NamedTuple):
    """A region of a weight, which lies from `offset` on in this rank's part of an optimizer's parameter."""

    name: str
    shape: tuple[int, ...]
    region: Region
    offset: int = 0
    dim_order: DimOrder = ()

    @classmethod
    def in_partition(cls, name: str, shape: tuple[int, ...], position: int, partition: Region) -> "Segment":
        """Return the part of a weight at `position` in a flat buffer that falls into one `partition` of that buffer."""
        weight = Region.at(position, math.prod(shape))
        shared = weight.intersect(partition)
        return cls(name, shape, shared.relative_to(weight), shared.relative_to(partition).start)

    @property
    def in_param(self) -> Region:
        """Where the segment lies in this rank's part of the optimizer's parameter."""
        return Region.at(self.offset, self.region.numel)


@dataclass(frozen=True, eq=False)
class OptimizerParam:
    """A tensor that an optimizer steps and keys its state by: a parameter, or a flat buffer of several."""

    param: torch.Tensor
    segments: tuple[Segment, ...]


class BackendKind(Enum):
    """How a model's state is spread over the ranks."""

    UNSHARDED = "unsharded"
    DDP = "DDP"
    FSDP1 = "FSDP1"
    FSDP2 = "FSDP2"
    ZERO = "ZeRO"

    @property
    def is_fsdp(self) -> bool:
        return self in (BackendKind.FSDP1, BackendKind.FSDP2)


class Backend(ABC):
    """A live model, seen as pieces. Only `sync_compute_weights` and the methods that say so may be collectives."""

    sharded: bool
    has_masters = False
    """Whether `weights` are the optimizer's copy, while the forward pass uses another."""
    masters: "Backend | None" = None
    """For the result of `as_computed`, the view that has the optimizer's copy."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @property
    @abstractmethod
    def kind(self) -> BackendKind:
        """Which backend this is. Code that depends on the backend tests this, and never `label`."""

    def label(self) -> str:
        """Return the backend and its strategy for messages and the manifest, such as `FSDP1 HYBRID_SHARD`."""
        return self.kind.value

    def for_export(self, dtype: torch.dtype | None = None) -> "Backend":
        """The view that `save_model` takes. ZeRO has one of its own, which needs fewer bytes or fewer ranks."""
        return self

    def compute_device(self) -> torch.device:
        """Where a forward pass runs, even if the weights are offloaded."""
        return next(self.model.parameters()).device

    def unsynchronised(self) -> list[str]:
        """The trainable parameters whose gradients nothing averages over the ranks."""
        return []

    def reshard(self) -> None:  # noqa: B027
        """Return to the sharded state. An evaluation leaves gathered copies behind, which would hide a fill."""

    @abstractmethod
    def weights(self) -> list[Weight]:
        """Views of live memory, in the same order on every rank. Call `reshard` first."""

    @abstractmethod
    def optimizer_params(self) -> list[OptimizerParam]:
        """Every tensor of this model that an optimizer might step."""

    def sync_compute_weights(self) -> None:  # noqa: B027
        """Pass filled weights on to any copy of them that the forward pass uses."""

    def has_diverged(self) -> bool:
        """Whether, on this rank, the forward pass uses other values than `weights` rounded to its precision."""
        return False

    def as_computed(self) -> "Backend":
        """The view whose `weights` are the copy that the forward pass uses."""
        return self

    def probing(self) -> AbstractContextManager[None]:
        """A block in which `weights` are changed, gathered and changed back. It leaves no other trace on the backend.

        Every rank must enter it.
        """
        return nullcontext()

    def gathered_units(self) -> Iterator[GatheredUnit]:
        """The parameters as a forward pass sees them, a unit at a time. Call it inside `probing`.

        `weights` and `optimizer_params` are checked against these, so it must use the backend's own offsets.
        """
        return iter(())


def whole_weight(names: tuple[str, ...], tensor: torch.Tensor) -> Weight:
    """A tensor that this rank holds all of."""
    is_buffer = not isinstance(tensor, nn.Parameter)
    return Weight(
        names,
        TensorSpec.of(tensor),
        Region.whole(tensor.numel()),
        tensor.detach(),
        tensor.requires_grad and not is_buffer,
        is_buffer,
    )


def optimizer_param_of(param: torch.Tensor, weight: Weight) -> OptimizerParam:
    """For a parameter that is one weight."""
    # Under FSDP1's NO_SHARD the parameter keeps its shape, and then so does its optimizer state.
    dim_order = weight.dim_order if param.ndim == 1 else ()
    return OptimizerParam(param, (Segment(weight.name, weight.spec.shape, weight.region, 0, dim_order),))
