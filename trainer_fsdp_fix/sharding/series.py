"""`ShardSeries`: the regions of many ranks in compressed form."""

from collections.abc import Iterator
from typing import NamedTuple

from trainer_fsdp_fix.sharding.region import EMPTY, Region


class ShardSeries(NamedTuple):
    """Adjacent regions of equal length, one for each of `ranks`, beginning with `first`.

    An evenly sharded tensor is one series however many ranks there are, which keeps plans and manifests small. With
    both FSDP and tensor parallelism, it is one series for each tile, and `ranks` steps over those of the other tiles.
    """

    first: Region
    ranks: range = range(1)

    @property
    def region(self) -> Region:
        """All the elements that the series covers."""
        return Region.at(self.first.start, self.first.numel * len(self.ranks))

    def region_of(self, rank: int) -> Region:
        """Return the elements that `rank` holds, which are none if it is not in the series."""
        if rank not in self.ranks:
            return EMPTY
        return self.first.shift(self.ranks.index(rank) * self.first.numel)

    def split(self, wanted: Region) -> Iterator[tuple[int, Region]]:
        """Yield, in order, each rank that holds some of `wanted`, and the part that it holds."""
        inside = wanted.intersect(self.region).relative_to(self.region)
        if inside.is_empty:
            return
        length = self.first.numel
        for rank in self.ranks[inside.start // length : (inside.stop - 1) // length + 1]:
            yield rank, wanted.intersect(self.region_of(rank))
