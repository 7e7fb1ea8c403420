"""`LocalShard`: the part of a named tensor that one rank holds. Every backend presents its state as such shards."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.tensors import DimOrder, as_bytes
from trainer_fsdp_fix.sharding.tile import WHOLE, Tile


class TensorKey(NamedTuple):
    """Names a tensor: a weight of a model, or one slot (`exp_avg`) of an optimizer's state for a weight.

    `item` is the model or optimizer, such as `model` or `optimizer_1`.
    """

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
        """Return the type and shape of `tensor`."""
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
    """A view of the live memory that holds one region of a tensor. It may be empty, and on any device."""

    key: TensorKey
    spec: TensorSpec
    region: Region
    data: torch.Tensor
    dim_order: DimOrder = field(default=(), kw_only=True)
    """The order in which `region` counts elements. FSDP1 cuts a channels-last tensor as it lies in memory."""
    tile: Tile = field(default=WHOLE, kw_only=True)
    """The part of the tensor whose elements `region` counts. Without tensor parallelism, it is the whole tensor."""

    @property
    def band(self) -> Region:
        """The region of the whole tensor that reaches from this shard's first element to its last."""
        return self.tile.band_of(self.region)

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        """Return the elements of a whole tensor that belong in this shard, flat."""
        if self.dim_order:
            whole = whole.view(self.spec.shape).permute(self.dim_order)
        return self.tile.gather(self.band, self.band.read(whole))

    def read(self, part: Region, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return the bytes of a part of `region` in host memory, cast to `dtype`. It copies only if it has to."""
        values = part.relative_to(self.region).read(self.data)
        return as_bytes(values.to("cpu", dtype or self.spec.dtype))

    def write(self, part: Region, values: torch.Tensor) -> None:
        """Overwrite a part of `region` with flat `values`, which may have another type and device."""
        part.relative_to(self.region).write(self.data, values)

    def write_from(self, tile: Tile, part: Region, values: torch.Tensor) -> None:
        """Overwrite the elements that this shard shares with the region `part` of `tile`, which holds `values`.

        `tile` may differ from the shard's own. `part` must lie within the shard's `band`.
        """
        if tile == self.tile:
            self.write(part, values)
            return
        # Lay the shard's present values out in row-major order, write the new ones over them, and read the shard back.
        band = tile.band_of(part)
        mine = self.tile.part_in(band)
        of_band = present = mine.relative_to(self.region).read(self.data)
        if self.tile != WHOLE:
            of_band = present.new_empty(band.numel)
            self.tile.scatter(band, of_band, present)
        tile.scatter(band, of_band, values)
        self.write(mine, self.tile.gather(band, of_band))
