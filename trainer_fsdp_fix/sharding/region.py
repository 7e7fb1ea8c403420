"""Regions of a tensor, and the arithmetic on them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch


class ShardSeries(NamedTuple):
    """`repeat` adjacent pieces of `length` elements each, held by consecutive holders from `first` on.

    Even sharding is one run however many ranks there are, which keeps plans and manifests small.
    """

    start: int
    length: int
    repeat: int
    first: int

    @property
    def stop(self) -> int:
        return self.start + self.length * self.repeat


class Overlap(NamedTuple):
    """The part `start:stop` of a wanted range that lies in `rank`'s piece, which itself begins at `base`."""

    rank: int
    base: int
    start: int
    stop: int


def overlaps(runs: Iterable[ShardSeries], start: int, stop: int) -> Iterator[Overlap]:
    """Cut `start:stop` at the borders of the pieces in `runs`."""
    for run in runs:
        low, high = max(start, run.start), min(stop, run.stop)
        while low < high:
            index = (low - run.start) // run.length
            base = run.start + index * run.length
            end = min(high, base + run.length)
            yield Overlap(run.first + index, base, low, end)
            low = end


def tiles(runs: Iterable[ShardSeries], numel: int) -> bool:
    """Whether `runs`, in their order, cover `numel` elements exactly once."""
    position = 0
    for run in runs:
        if run.start != position:
            return False
        position = run.stop
    return position == numel


def chunks(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    """`start:stop` in steps of at most `size`."""
    for low in range(start, stop, size):
        yield low, min(low + size, stop)


def _views(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Views that together hold a row-major range of `tensor`, whatever its strides (channels-last, transposed)."""
    if tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    row = tensor[0].numel()
    while start < stop:
        index, inside = divmod(start, row)
        whole_rows = 0 if inside else (stop - start) // row
        taken = whole_rows * row or min(stop - start, row - inside)
        if whole_rows:
            yield tensor[index : index + whole_rows]
        else:
            yield from _views(tensor[index], inside, inside + taken)
        start += taken
