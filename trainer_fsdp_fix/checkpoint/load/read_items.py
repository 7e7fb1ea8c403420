"""Implements resharding: works out which stored elements a live shard needs, by intersecting their regions."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard
from trainer_fsdp_fix.sharding.tensors import as_bytes
from trainer_fsdp_fix.sharding.tile import WHOLE, Tile, end_to_end


class Entry(NamedTuple):
    """One tensor in one file. Without `place`, the file's header says where it is."""

    path: str
    name: str
    dtype: torch.dtype
    numel: int
    place: TensorInFile | None
    seen_through: Tile = WHOLE
    """If not `WHOLE`, only this tile's elements are read from the row-major entry, and regions count those elements."""
    first: int = 0
    """With `seen_through`, the position of the entry's first element in the whole tensor."""


class ReadItem(NamedTuple):
    """One read for a shard: the region `in_entry` of a file's entry, which holds the region `part` of `tile`.

    If `tile` is not the shard's own, only some of those elements belong in the shard.
    """

    shard: LocalShard
    part: Region
    entry: Entry
    in_entry: Region
    tile: Tile

    @property
    def nbytes(self) -> int:
        return self.part.numel * self.entry.dtype.itemsize

    @property
    def needs_no_buffer(self) -> bool:
        """Whether the file's bytes can be read straight into the shard."""
        data = self.shard.data
        is_one_range = self.tile == self.shard.tile and self.entry.seen_through == WHOLE
        return is_one_range and data.is_cpu and data.is_contiguous() and data.dtype == self.entry.dtype

    @property
    def memory(self) -> memoryview:
        """The bytes of the shard that it fills, if it `needs_no_buffer`."""
        return as_bytes(self.part.relative_to(self.shard.region).read(self.shard.data)).numpy().data

    def windows(self) -> Iterator["ReadItem"]:
        """Split it into parts of at most `WINDOW` bytes. For a shard of another tile, the limit is on their bands."""
        numel = WINDOW // self.entry.dtype.itemsize
        if self.tile != self.shard.tile:
            numel = max(1, numel * self.tile.width // self.tile.row_length)
        for part, in_entry in zip(self.part.chunks(numel), self.in_entry.chunks(numel), strict=True):
            yield self._replace(part=part, in_entry=in_entry)


def read_items(shard: LocalShard, tensor: StoredTensor) -> Iterator[ReadItem]:
    """Yield what must be read of a stored tensor to fill a shard."""
    for tile, place in end_to_end(tensor.tiles, tensor.spec.numel).items():
        if not tile.may_overlap(shard.tile):
            continue
        wanted = tile.part_in(shard.band).shift(place.start)
        for extent in tensor.extents:
            for rank, part in extent.series.split(wanted):
                stored = extent.series.region_of(rank)
                entry = Entry(extent.path(rank), extent.entry, tensor.spec.dtype, stored.numel, extent.place)
                if tile == shard.tile or tile != WHOLE:
                    yield ReadItem(
                        shard, part.relative_to(place), entry, part.relative_to(stored).shift(extent.skip), tile
                    )
                elif not (mine := shard.tile.part_in(part)).is_empty:  # Read only the shard's columns.
                    entry = entry._replace(seen_through=shard.tile, first=stored.start - extent.skip)
                    yield ReadItem(shard, mine, entry, mine, shard.tile)


def in_batches(items: list[ReadItem]) -> Iterator[list[ReadItem]]:
    """Batch items by file, about `WINDOW` bytes at a time, since opening a file costs more than a small read."""
    batch: list[ReadItem] = []
    size = 0
    for item in sorted(items, key=lambda item: item.entry.path):
        if batch and (size >= WINDOW or item.entry.path != batch[0].entry.path):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item.nbytes
    if batch:
        yield batch
