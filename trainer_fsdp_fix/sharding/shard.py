"""Pieces: contiguous ranges of named, row-major tensors, and the arithmetic on those ranges.

Every backend leaves a rank with pieces, and every file holds pieces. Positions count elements, and stops are exclusive.
Files are always row-major. A live piece can count in another order, which its `dim_order` gives.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from trainer_fsdp_fix.sharding.region import _views
from trainer_fsdp_fix.sharding.tensors import DimOrder, as_bytes


class TensorKey(NamedTuple):
    """Names a tensor: a weight of a model, or one slot (`exp_avg`) of an optimizer's state for a weight."""

    item: str
    name: str
    slot: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.item} state {self.slot})" if self.slot else self.name


class TensorSpec(NamedTuple):
    """The type and shape of a whole tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(tensor.dtype, tuple(tensor.shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class LocalShard:
    """A view of live memory that holds elements `start` onwards of a tensor. It may be empty, and on any device."""

    key: TensorKey
    spec: TensorSpec
    start: int
    data: torch.Tensor
    dim_order: DimOrder = field(default=(), kw_only=True)
    """The order in which `start` and `stop` count. FSDP1 cuts a channels-last tensor as it lies in memory."""

    @property
    def stop(self) -> int:
        return self.start + self.data.numel()

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        """The elements of a whole tensor that belong in this piece, flat."""
        ordered = whole.view(self.spec.shape).permute(self.dim_order) if self.dim_order else whole
        return ordered.reshape(-1)[self.start : self.stop]

    def read(self, start: int, stop: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The bytes of a range, in host memory. No copy is made if they lie there already."""
        parts = [view.reshape(-1) for view in _views(self.data, start - self.start, stop - self.start)]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        return as_bytes(values.to("cpu", dtype or self.spec.dtype))

    def write(self, start: int, values: torch.Tensor) -> None:
        """Overwrite the range that begins at `start` with a flat tensor, casting it if need be."""
        done = 0
        for view in _views(self.data, start - self.start, start - self.start + values.numel()):
            view.copy_(values[done : done + view.numel()].view(view.shape))
            done += view.numel()
