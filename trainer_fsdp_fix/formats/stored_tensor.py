"""Where the elements of a tensor lie in a checkpoint's files."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from trainer_fsdp_fix.formats.filenames import for_rank
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.sharding.region import ShardSeries
from trainer_fsdp_fix.sharding.shard import TensorSpec


class Extent(NamedTuple):
    """Stored pieces. Each is the tensor `entry` of a safetensors file; a `*` in `file` stands for the holder's rank.

    In a foreign checkpoint there is one piece, which is the tensor at `place` from its element `skip` on.
    """

    run: ShardSeries
    file: str
    entry: str
    place: TensorInFile | None = None
    skip: int = 0

    def path(self, rank: int) -> str:
        return self.file if self.place else for_rank(self.file, rank)

    def paths(self) -> list[str]:
        return [self.path(self.run.first + index) for index in range(self.run.repeat)]


class LoadTransform(NamedTuple):
    """How to compute a tensor from whole stored ones."""

    sources: Mapping[str, Any]
    make: Callable[[Mapping[str, torch.Tensor]], torch.Tensor]


class StoredTensor(NamedTuple):
    """A `transform` overrides the extents. It converts a foreign tensor or repairs an old one, and is never written."""

    spec: TensorSpec
    extents: tuple[Extent, ...]
    transform: LoadTransform | None = None
