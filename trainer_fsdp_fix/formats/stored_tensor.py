"""Where the elements of a tensor lie in a checkpoint's files."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from trainer_fsdp_fix.formats.filenames import for_rank
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.sharding.region import covers_once
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import TensorSpec
from trainer_fsdp_fix.sharding.tile import Tile


class Extent(NamedTuple):
    """A series of stored shards of a tensor, and the files that hold them.

    In our checkpoints, each rank's shard is the tensor named `entry` in a safetensors file. The file's path is `file`
    with the rank in place of any `*`.

    In an external checkpoint, the series has a single shard, and `file` is a plain path. `place` locates a tensor in
    that file, and the shard begins at that tensor's element `skip`.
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
        """Return an extent that places the same stored elements `offset` further on, as part of a larger tensor."""
        return self._replace(series=self.series._replace(first=self.series.first.shift(offset)))


def extents_cover(extents: Iterable[Extent], spec: TensorSpec) -> bool:
    """Return whether `extents`, in the order given, cover a tensor without gap or overlap."""
    return covers_once((extent.series.region for extent in extents), spec.numel)


class LoadTransform(NamedTuple):
    """Computes a tensor during a load: the stored tensors in `sources` are read whole, and passed to `make`."""

    sources: Mapping[str, Any]
    make: Callable[[Mapping[str, torch.Tensor]], torch.Tensor]


class StoredTensor(NamedTuple):
    """A tensor in a checkpoint: its type and shape, and the extents that cover it.

    If there is a `transform`, a load uses that instead of the extents, to convert an external tensor or to repair one
    of an old format. A transform exists only in memory, never in a manifest's file.
    """

    spec: TensorSpec
    extents: tuple[Extent, ...]
    transform: LoadTransform | None = None
    tiles: tuple[Tile, ...] = ()
    """If there are any, the extents index the elements tile by tile (see `end_to_end`), and not in row-major order."""

    @property
    def is_row_major(self) -> bool:
        """Whether its extents are plain ranges of the flattened tensor, and so can be joined with others or cut."""
        return not (self.transform or self.tiles)
