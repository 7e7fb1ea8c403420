"""Where the elements of a tensor lie in a checkpoint's files."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from trainer_fsdp_fix.formats.filenames import for_rank
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.sharding.region import covers_once
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import TensorSpec


class Extent(NamedTuple):
    """Stored regions of a tensor. Each is the tensor `entry` of a safetensors file, and `*` in `file` is its rank.

    In an external checkpoint there is one region, which is the tensor at `place` from its element `skip` on.
    """

    series: ShardSeries
    file: str
    entry: str
    place: TensorInFile | None = None
    skip: int = 0

    def path(self, rank: int) -> str:
        """Return the file that holds the region of `rank`."""
        return self.file if self.place else for_rank(self.file, rank)

    def paths(self) -> list[str]:
        """Return all the files that hold a part of the extent."""
        return [self.path(rank) for rank in self.series.ranks]

    def shift(self, offset: int) -> "Extent":
        """Return the same stored elements as those that lie `offset` further on in a larger tensor."""
        return self._replace(series=self.series._replace(first=self.series.first.shift(offset)))


def extents_cover(extents: Iterable[Extent], spec: TensorSpec) -> bool:
    """Return whether `extents`, in the order given, cover a tensor without gap or overlap."""
    return covers_once((extent.series.region for extent in extents), spec.numel)


class LoadTransform(NamedTuple):
    """How to compute a tensor from whole stored ones."""

    sources: Mapping[str, Any]
    make: Callable[[Mapping[str, torch.Tensor]], torch.Tensor]


class StoredTensor(NamedTuple):
    """A `transform` overrides the extents. It converts a foreign tensor or repairs an old one, and is never written."""

    spec: TensorSpec
    extents: tuple[Extent, ...]
    transform: LoadTransform | None = None
