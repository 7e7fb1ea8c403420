"""Keeps the present values of tensors without copying them, through torch's copy-on-write storage.

A lazy clone shares its memory with the live tensor. If anything writes to the live one, even through `.data` or in a
C++ kernel, torch first gives it a copy, and the clone keeps the old values.
"""

import functools
from collections.abc import Iterable, Sequence

import torch


def lazy_clones(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """Return a lazy clone of each tensor, or `None` if torch cannot make one of each. Call `unshare` afterwards."""
    if not all(map(_works_on, {tensor.device for tensor in tensors})):
        return None
    try:
        return [tensor._lazy_clone() for tensor in tensors]
    except RuntimeError:  # Its memory is not from torch's plain allocator: it is pinned or mapped, for example.
        return None


def unshare(tensors: Iterable[torch.Tensor]) -> None:
    """Make tensors ordinary ones again. Once their clones are gone, that copies nothing and moves nothing.

    Their next write would do the same, but torch forbids that inside a parallel loop of a kernel.
    """
    for tensor in tensors:
        tensor.untyped_storage().data_ptr()


@functools.cache
def _works_on(device: torch.device) -> bool:
    """Return whether lazy clones behave on this device as a snapshot needs. They are private API, so it tests them."""
    try:
        live = torch.zeros(2, device=device)
        address, clone = live.data_ptr(), live._lazy_clone()
        torch.empty(2, device="cpu").copy_(clone)
        is_read_in_place = torch._C._is_cow_tensor(clone)  # type: ignore[attr-defined]
        del clone
        unshare([live])
        is_restored = not torch._C._is_cow_tensor(live) and live.data_ptr() == address  # type: ignore[attr-defined]
        clone = live._lazy_clone()
        live.data.add_(1)
        return is_read_in_place and is_restored and not clone.any() and bool(live.all())
    except (AttributeError, RuntimeError):
        return False
