"""Pieces: contiguous ranges of named, row-major tensors, and the arithmetic on those ranges.

Every backend leaves a rank with pieces, and every file holds pieces. Positions count elements, and stops are exclusive.
Files are always row-major. A live piece can count in another order, which its `dim_order` gives.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

DimOrder = tuple[int, ...]
"""A tensor's dimensions as they lie in memory, outermost first: `(0, 2, 3, 1)` is channels-last, `()` row-major."""


class Key(NamedTuple):
    """Names a tensor: a weight of a model, or one slot (`exp_avg`) of an optimizer's state for a weight."""

    owner: str
    name: str
    slot: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.owner} state {self.slot})" if self.slot else self.name


class Spec(NamedTuple):
    """The type and shape of a whole tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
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
class Piece:
    """A view of live memory that holds elements `start` onwards of a tensor. It may be empty, and on any device."""

    key: Key
    spec: Spec
    start: int
    data: torch.Tensor
    dim_order: DimOrder = field(default=(), kw_only=True)
    """The order in which `start` and `stop` count. FSDP1 cuts a channels-last tensor as it lies in memory."""

    @property
    def stop(self) -> int:
        return self.start + self.data.numel()

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        """The elements of a whole tensor that belong in this piece, flat."""
        ordered = whole.view(self.spec.shape).permute(self.dim_order) if self.dim_order else whole
        return ordered.reshape(-1)[self.start : self.stop]

    def read(self, start: int, stop: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The bytes of a range, in host memory. No copy is made if they lie there already."""
        parts = [view.reshape(-1) for view in _views(self.data, start - self.start, stop - self.start)]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        return as_bytes(values.to("cpu", dtype or self.spec.dtype))

    def write(self, start: int, values: torch.Tensor) -> None:
        """Overwrite the range that begins at `start` with a flat tensor, casting it if need be."""
        done = 0
        for view in _views(self.data, start - self.start, start - self.start + values.numel()):
            view.copy_(values[done : done + view.numel()].view(view.shape))
            done += view.numel()


class Run(NamedTuple):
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
    """The part `start:stop` of a wanted range that lies in `holder`'s piece, which itself begins at `base`."""

    holder: int
    base: int
    start: int
    stop: int


def overlaps(runs: Iterable[Run], start: int, stop: int) -> Iterator[Overlap]:
    """Cut `start:stop` at the borders of the pieces in `runs`."""
    for run in runs:
        low, high = max(start, run.start), min(stop, run.stop)
        while low < high:
            index = (low - run.start) // run.length
            base = run.start + index * run.length
            end = min(high, base + run.length)
            yield Overlap(run.first + index, base, low, end)
            low = end


def tiles(runs: Iterable[Run], numel: int) -> bool:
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


def dim_order_of(shape: Sequence[int], strides: Sequence[int]) -> DimOrder | None:
    """How a tensor with these strides lies in memory, or `None` if its elements overlap or have gaps between them."""
    tensor = torch.empty_strided(shape, strides, device="meta")
    if tensor.is_contiguous():
        return ()
    order = tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
    return order if tensor.permute(order).is_contiguous() else None


def unflatten(flat: torch.Tensor, shape: Sequence[int], dim_order: DimOrder) -> torch.Tensor:
    """View elements that are listed in `dim_order` as a tensor of this shape."""
    if not dim_order:
        return flat.view(tuple(shape))
    return flat.view([shape[dim] for dim in dim_order]).permute([dim_order.index(dim) for dim in range(len(shape))])


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors of one type are equal, with NaN equal to NaN."""
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def prefix_of(owner: str) -> str:
    """Tells one model's parameters from another's in an optimizer."""
    return "" if owner == "model" else f"{owner}:"


def within_rounding(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors of one type differ by rounding errors at most.

    A value near zero keeps the error that it had when it was larger, so the tensor's typical size counts too.
    """
    if not first.is_floating_point():
        return torch.equal(first, second)
    limits = torch.finfo(first.dtype)
    # Rounding errors add up over the steps. 16-bit floats have no precision to spare for that.
    tolerance = limits.eps * (128 if limits.bits >= 32 else 2)
    first, second = first.double(), second.double()
    typical = float(second.nan_to_num(0, 0, 0).abs().mean())
    return torch.allclose(first, second, rtol=tolerance, atol=tolerance * typical + limits.tiny, equal_nan=True)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's elements in row-major order, as flat `uint8`. A view, if the tensor is contiguous."""
    flat = tensor.contiguous().view(-1)
    # A tensor of one element or none counts as contiguous with any stride, but only stride 1 can be reinterpreted.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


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
