"""Memory order, bytes and comparisons of plain tensors."""

from collections.abc import Sequence

import torch

DimOrder = tuple[int, ...]
"""A tensor's dimensions as they lie in memory, outermost first: `(0, 2, 3, 1)` is channels-last, `()` row-major."""


def dim_order_of(shape: Sequence[int], strides: Sequence[int]) -> DimOrder | None:
    """Return the memory order of a tensor with these strides, or `None` if its elements overlap or have gaps."""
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


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors are views of the same block of memory. They need not overlap in it."""
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors of one type are equal, with NaN equal to NaN."""
    if _has_words(first) and _has_words(second):  # torch compares one element at a time, so wider ones are faster.
        is_equal = torch.equal(first.view(torch.int64), second.view(torch.int64))
    else:
        is_equal = torch.equal(first, second)
    return is_equal or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _has_words(tensor: torch.Tensor) -> bool:
    """Return whether a tensor can be viewed as 64-bit integers."""
    is_aligned = tensor.nbytes % 8 == tensor.storage_offset() * tensor.element_size() % 8 == 0
    return tensor.stride() == (1,) and is_aligned


def within_rounding(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors of one type differ by rounding errors at most.

    The tolerance also has an absolute part, scaled by the mean magnitude of `second`: a weight that training has
    brought near zero still carries the rounding error from when it was larger.
    """
    if not first.is_floating_point():
        return torch.equal(first, second)
    limits = torch.finfo(first.dtype)
    # Allow for errors that add up over many steps, except in 16 bits, where 128 eps would hide real differences.
    tolerance = limits.eps * (128 if limits.bits >= 32 else 2)
    first, second = first.double(), second.double()
    typical = float(second.nan_to_num(0, 0, 0).abs().mean())
    return torch.allclose(first, second, rtol=tolerance, atol=tolerance * typical + limits.tiny, equal_nan=True)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's elements in row-major order as flat `uint8`. It is a view if the tensor is contiguous."""
    flat = tensor.contiguous().view(-1)
    # A tensor of one element or none counts as contiguous with any stride, but only stride 1 can be reinterpreted.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
