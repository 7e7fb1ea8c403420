"""The interface of a backend: it tells which elements of a live model this rank holds, and where they lie in memory.

A backend reads and writes no files. A save copies bytes out of the views that it returns, and a load copies bytes into
them, so a checkpoint of one backend loads into any other, on any number of ranks.

"Adding a backend" in docs/architecture.md lists the steps. `replicated.py` is the smallest example.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import nn

from trainer_fsdp_fix.backends.modules import modules_with_extra_state
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec
from trainer_fsdp_fix.sharding.tensors import DimOrder
from trainer_fsdp_fix.sharding.tile import WHOLE, Tile

GatheredUnit = AbstractContextManager[Mapping[str, torch.Tensor | LocalShard]]
"""A context manager that gathers one unit's parameters and gives them by name. Every rank must enter it.

Each is whole, or is the shard that tensor or expert parallelism leaves to this rank's forward pass.
"""


@dataclass(frozen=True, eq=False)
class Weight:
    """This rank's part of a parameter or persistent buffer. Tied weights are one `Weight` with several names."""

    names: tuple[str, ...]
    """Its keys in the state dict of the model without any wrappers."""
    spec: TensorSpec
    """The type and shape of the whole tensor."""
    region: Region
    """The elements that this rank holds, without any padding. It may be empty."""
    data: torch.Tensor
    """Those elements, in any shape: a view of the live memory that is detached from autograd."""
    trainable: bool
    is_buffer: bool = False
    dim_order: DimOrder = ()
    """The order in which `region` counts elements, if that is not row-major."""
    is_packed: bool = False
    """Whether it holds a quantised layer's codes or scales. Backends leave that to `with_packed_marked`."""
    tile: Tile = WHOLE
    """The part of the tensor whose elements `region` counts. Only tensor parallelism makes that less than all."""

    @property
    def name(self) -> str:
        """The first of its names, under which it is stored."""
        return self.names[0]

    def shard(self, item: str) -> LocalShard:
        """Return it as a shard of the model that a checkpoint calls `item`."""
        return LocalShard(
            TensorKey(item, self.name), self.spec, self.region, self.data, dim_order=self.dim_order, tile=self.tile
        )


class Segment(NamedTuple):
    """The part of one weight that lies in this rank's part of an `OptimizerParam`.

    All fields but `offset` mean what they do in a `Weight`. The elements of `region` lie from `offset` on in the
    rank's flattened part of the parameter, and at the same place in each slot of the optimizer's state for it.
    """

    name: str
    shape: tuple[int, ...]
    region: Region
    offset: int = 0
    dim_order: DimOrder = ()
    tile: Tile = WHOLE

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
    held: torch.Tensor | None = None
    """A view of `param` from between two steps. During a step, FSDP1 gives `param` another shape and type."""

    @property
    def at_rest(self) -> torch.Tensor:
        """A tensor with the shape, type and sharding that `param` has when the optimizer steps it."""
        return self.param if self.held is None else self.held


class BackendKind(Enum):
    """How a model's state is spread over the ranks."""

    UNSHARDED = "unsharded"
    DDP = "DDP"
    FSDP1 = "FSDP1"
    FSDP2 = "FSDP2"  # Also any other model with DTensor parameters, such as one with tensor parallelism alone.
    ZERO = "ZeRO"

    @property
    def is_fsdp(self) -> bool:
        return self in (BackendKind.FSDP1, BackendKind.FSDP2)


class Backend(ABC):
    """Presents a live, wrapped model as this rank's shards.

    A backend is made anew whenever one is needed, so its constructor must be cheap and must not communicate. Methods
    may use collectives only if their docstring says that every rank must call them.
    """

    sharded: bool
    """Whether a rank may hold only a part of a weight, so that saving the model takes every rank."""
    has_masters = False
    """Whether `weights` are master weights: the optimizer steps them, while the forward pass uses a rounded copy."""
    masters: "Backend | None" = None
    """In the result of `as_computed`, the backend that has the master weights."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @property
    def splits_layers(self) -> bool:
        """Whether even a forward pass computes with parts of weights, as under tensor and expert parallelism."""
        return False

    def extra_states(self) -> dict[str, Any]:
        """Return what the model's modules give from `get_extra_state`, by their prefixes."""
        return {prefix: module.get_extra_state() for prefix, module in modules_with_extra_state(self.model).items()}

    # What every backend must implement.

    @property
    @abstractmethod
    def kind(self) -> BackendKind:
        """Which backend this is. Code that depends on the backend tests this, and never `label`."""

    @abstractmethod
    def weights(self) -> list[Weight]:
        """Return this rank's part of each parameter and persistent buffer. Callers call `reshard` first.

        Every rank must list the same weights in the same order, including those of which it holds nothing. Across the
        ranks, the shards of a weight must make one or more whole replicas of it. Only equal shards are compared with
        each other. Each `data` must be a view and never a copy, because a load writes into it.
        """

    @abstractmethod
    def optimizer_params(self) -> list[OptimizerParam]:
        """Return every tensor of this model that an optimizer might step, with the weights that lie in it.

        Each `param` must be the very object that an optimizer's groups would hold, since they are matched by identity.
        """

    # What a backend that shards must implement for the layout check, which trusts none of the offsets above.

    def gathered_units(self) -> Iterator[GatheredUnit]:
        """Yield the parameters as a forward pass sees them, one unit at a time so that the model need not fit a rank.

        Every rank must call it, inside `probing`, and enter each unit in turn. It must gather with the sharding
        library's own code: `weights` and `optimizer_params` are checked against the result.
        """
        return iter(())

    def probing(self) -> AbstractContextManager[None]:
        """Return a block in which `weights` are changed, gathered and changed back. Every rank must enter it.

        Override it to undo, at the end of the block, whatever `gathered_units` and `sync_compute_weights` leave behind.
        """
        return nullcontext()

    # What a backend must override if it keeps more than one copy of a weight.

    def reshard(self) -> None:  # noqa: B027
        """Free any gathered parameters, so that the next forward pass reads the memory that `weights` views.

        An evaluation can leave gathered copies behind, and the model would go on using those after a load.
        """

    def sync_compute_weights(self) -> None:  # noqa: B027
        """Copy `weights` to any copy of them that the forward pass uses, after a load. Every rank must call it."""

    def has_diverged(self) -> bool:
        """Return whether this rank's forward pass uses other values than the master weights, rounding apart."""
        return False

    def as_computed(self) -> "Backend":
        """Return a backend whose `weights` are the copy that the forward pass uses.

        If this one `has_masters`, the result must have it as its `masters`.
        """
        return self

    def for_export(self, dtype: torch.dtype | None = None) -> "Backend":
        """Return the backend to read the model from for `save_model` or inference, which need no master weights.

        Override it if another copy of the weights is smaller, or is whole on every rank. `dtype` is the type that the
        caller will cast to, if any.
        """
        return self

    # What a backend may override to describe itself.

    def label(self) -> str:
        """Return the backend and its strategy for messages and the manifest, such as `FSDP1 HYBRID_SHARD`."""
        return self.kind.value

    def compute_device(self) -> torch.device:
        """Return the device on which a forward pass runs. With offloading, the weights are on another."""
        return next(self.model.parameters()).device

    def unsynchronised(self) -> list[str]:
        """Return the names of the trainable parameters whose gradients are not averaged over the ranks.

        Their copies would drift apart, so the trainer refuses to start if there are any.
        """
        return []


def whole_weight(names: tuple[str, ...], tensor: torch.Tensor) -> Weight:
    """Return the `Weight` of a parameter or buffer that this rank holds all of."""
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
    """Return the `OptimizerParam` of a parameter that consists of one weight."""
    # Under FSDP1's NO_SHARD the parameter keeps its shape, and then so does its optimizer state.
    dim_order = weight.dim_order if param.ndim == 1 else ()
    return OptimizerParam(param, (Segment(weight.name, weight.spec.shape, weight.region, 0, dim_order, weight.tile),))
