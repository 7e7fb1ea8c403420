"""`Tile`: the strided part of a tensor that tensor parallelism gives to a rank.

Tensor parallelism cuts first, and FSDP or ZeRO then cut the result as they would any tensor. So a shard is a `Region`
of a tile: its start and stop are indices among the tile's elements. A **band** is a region of the whole tensor: its
start and stop are row-major indices.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from trainer_fsdp_fix.sharding.region import EMPTY, Region, covers_once


class Run(NamedTuple):
    """A strided block of a flat tensor: `count` ranges of `length` elements, `stride` apart, from `start` on."""

    start: int
    length: int
    stride: int
    count: int  # type: ignore[assignment]

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        """Return these elements of a flat tensor, as a view with a row for each range."""
        step = flat.stride(0)  # A row of a transposed matrix is flat, and not contiguous.
        return flat[self.start :].as_strided((self.count, self.length), (self.stride * step, step))

    def stretches(self) -> Iterator[Region]:
        """Yield its ranges in order."""
        return (Region.at(self.start + index * self.stride, self.length) for index in range(self.count))


class Tile(NamedTuple):
    """The same `columns` of each row, where the flattened tensor is seen as rows of `row_length` elements.

    The right half of a 4 x 6 matrix is `Tile(6, (Region(3, 6),))`. A packed weight has several ranges of columns. They
    are in ascending order, so a tile lists its elements in the order in which the tensor does.
    """

    row_length: int
    columns: tuple[Region, ...]

    @classmethod
    def of(cls, row_length: int, columns: Iterable[Region]) -> "Tile":
        """Return a tile in canonical form, so that tiles can be compared: no empty ranges, and adjacent ones joined."""
        joined: list[Region] = []
        for part in columns:
            if joined and joined[-1].stop == part.start:
                joined[-1] = Region(joined[-1].start, part.stop)
            elif not part.is_empty:
                joined.append(part)
        if not row_length or joined == [Region.whole(row_length)]:
            return WHOLE
        return cls(row_length, tuple(joined))

    @property
    def width(self) -> int:
        """The number of its elements in each row."""
        return sum(part.numel for part in self.columns)

    def scale(self, factor: int) -> "Tile":
        """Return the same tile in a unit that is `factor` times smaller, such as bytes."""
        return Tile(self.row_length * factor, tuple(part.scale(factor) for part in self.columns))

    def may_overlap(self, other: "Tile") -> bool:
        """Return false if the two are sure to have no element in common."""
        pairs = itertools.product(self.columns, other.columns)
        return self.row_length != other.row_length or any(not ours.intersect(theirs).is_empty for ours, theirs in pairs)

    def part_in(self, band: Region) -> Region:
        """Return the region of this tile that lies in a band."""
        start, stop = self._count_before(band.start), self._count_before(band.stop)
        return Region(start, stop) if start < stop else EMPTY

    def band_of(self, part: Region) -> Region:
        """Return the shortest band that contains a region of this tile."""
        return EMPTY if part.is_empty else Region(self._position_of(part.start), self._position_of(part.stop - 1) + 1)

    def runs_in(self, band: Region) -> Iterator[tuple[Run, Run]]:
        """Yield pairs of runs that locate the same elements of this tile: in `band`, and in `part_in(band)`.

        There are at most three runs for each range of columns: in the band's first row, its full rows and its last.
        """
        position, width = band.start, self.width
        while position < band.stop:
            row, column = divmod(position, self.row_length)
            in_row = Region(column, min(self.row_length, band.stop - row * self.row_length))
            rows = (band.stop - position) // self.row_length if in_row.numel == self.row_length else 1
            done = self._count_before(position) - self._count_before(band.start)
            for part in (one.intersect(in_row) for one in self.columns):
                if not part.is_empty:
                    start = row * self.row_length + part.start - band.start
                    yield Run(start, part.numel, self.row_length, rows), Run(done, part.numel, width, rows)
                    done += part.numel
            position += in_row.numel * rows

    def gather(self, band: Region, of_band: torch.Tensor) -> torch.Tensor:
        """Pick this tile's elements out of the flat values of a band."""
        if self == WHOLE:
            return of_band
        values = of_band.new_empty(self.part_in(band).numel)
        for in_band, in_tile in self.runs_in(band):
            in_tile.view(values).copy_(in_band.view(of_band))
        return values

    def scatter(self, band: Region, of_band: torch.Tensor, values: torch.Tensor) -> None:
        """Overwrite this tile's elements among the flat values of a band. `values` may have another type and device."""
        for in_band, in_tile in self.runs_in(band):
            in_band.view(of_band).copy_(in_tile.view(values))

    def _count_before(self, position: int) -> int:
        """Return how many of the tile's elements come before a row-major index of the whole tensor."""
        row, column = divmod(position, self.row_length)
        return row * self.width + sum(part.intersect(Region.whole(column)).numel for part in self.columns)

    def _position_of(self, index: int) -> int:
        """Return the row-major index in the whole tensor of the tile's element number `index`."""
        row, left = divmod(index, self.width)
        for part in self.columns:
            if left < part.numel:
                break
            left -= part.numel
        return row * self.row_length + part.start + left


WHOLE = Tile(1, (Region(0, 1),))
"""The tile that is all of a tensor, whatever its shape. Its regions are row-major, so they are bands too."""


def is_tiling(tiles: Sequence[Tile], numel: int) -> bool:
    """Return whether each element of a tensor with `numel` elements lies in exactly one of `tiles`."""
    row_length = tiles[0].row_length
    if not row_length or numel % row_length or any(tile != Tile.of(row_length, sorted(tile.columns)) for tile in tiles):
        return False
    columns = sorted(part for tile in tiles for part in tile.columns)
    none_is_empty = all(tile.columns for tile in tiles) and all(part.numel > 0 for part in columns)
    return none_is_empty and covers_once(columns, row_length)


def end_to_end(tiles: Sequence[Tile], numel: int) -> dict[Tile, Region]:
    """Return where each tile lies if a tensor's elements are listed tile by tile. Empty `tiles` mean `WHOLE`.

    Plans and manifests index a tensor in this order, because every shard is then one contiguous range.
    """
    places, start = {}, 0
    for tile in tiles or (WHOLE,):
        places[tile] = Region.at(start, numel // tile.row_length * tile.width)
        start = places[tile].stop
    return places
