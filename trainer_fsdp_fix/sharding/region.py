"""`Region`: a range of a flattened tensor's elements, with intersection, slicing and other arithmetic."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch


class Region(NamedTuple):
    """The elements `start:stop` of a flattened tensor. A range of bytes is a region of a `uint8` tensor."""

    start: int
    stop: int

    @classmethod
    def whole(cls, numel: int) -> "Region":
        """Return all of a tensor with `numel` elements."""
        return cls(0, numel)

    @classmethod
    def at(cls, start: int, numel: int) -> "Region":
        """Return the `numel` elements from `start` on."""
        return cls(start, start + numel)

    @classmethod
    def even_share(cls, numel: int, index: int, count: int) -> "Region":
        """Return part `index` of `count`, cut as `torch.chunk` does: the last parts may be short or empty."""
        length = -(-numel // count)
        start = min(numel, length * index)
        return cls(start, min(numel, start + length))

    @property
    def numel(self) -> int:
        return self.stop - self.start

    @property
    def is_empty(self) -> bool:
        return self.stop == self.start

    @property
    def slice(self) -> slice:
        """The index that selects the region from a flat tensor."""
        return slice(self.start, self.stop)

    def contains(self, other: "Region") -> bool:
        """Return whether every element of `other` is in this region."""
        return other.is_empty or (self.start <= other.start and other.stop <= self.stop)

    def intersect(self, other: "Region") -> "Region":
        """Return the elements that are in both regions, or `EMPTY` if there are none."""
        start, stop = max(self.start, other.start), min(self.stop, other.stop)
        return Region(start, stop) if start < stop else EMPTY

    def shift(self, offset: int) -> "Region":
        """Return the region that lies `offset` elements further on."""
        return Region(self.start + offset, self.stop + offset)

    def relative_to(self, outer: "Region") -> "Region":
        """Return where these elements lie in a tensor that holds only `outer`, which must contain them."""
        return EMPTY if self.is_empty else self.shift(-outer.start)

    def scale(self, factor: int) -> "Region":
        """Return the same region in a unit that is `factor` times smaller: rows as elements, elements as bytes."""
        return Region(self.start * factor, self.stop * factor)

    def unscale(self, factor: int) -> "Region":
        """Undo `scale`, for example to turn bytes back into elements."""
        return Region(self.start // factor, self.stop // factor)

    def chunks(self, size: int) -> Iterator["Region"]:
        """Split the region, in order, into parts of at most `size` elements."""
        for start in range(self.start, self.stop, size):
            yield Region(start, min(start + size, self.stop))

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return these elements of `tensor` in row-major order, flat. It is a view if the tensor is contiguous."""
        parts = [view.reshape(-1) for view in self._views(tensor)]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts) if parts else tensor.new_empty(0)

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Overwrite these elements of `tensor` with the flat `values`, which may have another type and device."""
        done = 0
        for view in self._views(tensor):
            view.copy_(values[done : done + view.numel()].view(view.shape))
            done += view.numel()

    def _views(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield views that together hold the region, whatever the tensor's strides (channels-last, transposed)."""
        if tensor.is_contiguous():
            yield tensor.view(-1)[self.slice]
            return
        row_length, position = tensor[0].numel(), self.start
        while position < self.stop:
            row, column = divmod(position, row_length)
            whole_rows = (self.stop - position) // row_length
            if column == 0 and whole_rows:
                yield tensor[row : row + whole_rows]
                position += whole_rows * row_length
            else:
                in_row = Region.at(column, min(self.stop - position, row_length - column))
                yield from in_row._views(tensor[row])
                position += in_row.numel


EMPTY = Region(0, 0)


def covers_once(regions: Iterable[Region], numel: int) -> bool:
    """Return whether `regions`, in the order given, cover a tensor of `numel` elements without gap or overlap."""
    position = 0
    for region in regions:
        if region.start != position:
            return False
        position = region.stop
    return position == numel
