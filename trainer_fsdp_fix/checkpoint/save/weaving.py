"""Interleaves ("weaves") a tensor's tiles into row-major order for a file, one band of bounded size at a time."""

from collections.abc import Callable, Iterator

import torch

from trainer_fsdp_fix.checkpoint.save.coverage import Coverage
from trainer_fsdp_fix.checkpoint.save.writes import SliceEntry
from trainer_fsdp_fix.distributed.file_sink import Consumer, pass_on
from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.tile import WHOLE, Tile


def parts_in_order(entry: SliceEntry, coverage: Coverage) -> Iterator[tuple[Tile, Region]]:
    """Yield the regions of tiles that an entry is made of, in the order in which `receive` expects their bytes."""
    if not _needs_weaving(entry, coverage):
        yield entry.tile, entry.region
        return
    for band in _bands_of(entry):
        yield from ((tile, tile.part_in(band)) for tile in coverage.tiles[entry.key])


def receive(entry: SliceEntry, coverage: Coverage, take: Callable[[torch.Tensor], object]) -> Consumer:
    """Receive an entry's bytes and pass them to `take` in file order. Each chunk is valid only during that call."""
    if not _needs_weaving(entry, coverage):
        yield from pass_on(entry.spec.nbytes, take)
        return
    itemsize = entry.spec.dtype.itemsize
    tiles = [tile.scale(itemsize) for tile in coverage.tiles[entry.key]]
    for band in (one.scale(itemsize) for one in _bands_of(entry)):
        woven = torch.empty(band.numel, dtype=torch.uint8, device="cpu")
        for tile in tiles:
            left_in_tile = tile.part_in(band)
            while not left_in_tile.is_empty:
                data = yield
                arrived = tile.band_of(Region.at(left_in_tile.start, len(data)))
                tile.scatter(arrived, arrived.relative_to(band).read(woven), data)
                left_in_tile = Region(left_in_tile.start + len(data), left_in_tile.stop)
        take(woven)


def _needs_weaving(entry: SliceEntry, coverage: Coverage) -> bool:
    return entry.key in coverage.tiles and entry.tile == WHOLE


def _bands_of(entry: SliceEntry) -> Iterator[Region]:
    return entry.region.chunks(WINDOW // entry.spec.dtype.itemsize)
