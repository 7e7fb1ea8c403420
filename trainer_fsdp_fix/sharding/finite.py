"""Finds the shards that hold a NaN or an infinity."""

from collections.abc import Collection, Iterable

import torch

from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey


def first_not_finite(shards: Iterable[LocalShard], may_be_infinite: Collection[str] = ()) -> TensorKey | None:
    """Return the first shard with a NaN in it, or with an infinity unless its name is in `may_be_infinite`."""
    # All are reduced before any result is looked at, so that a GPU is waited for only once.
    extremes = {shard.key: _extremes(shard.data) for shard in shards if _has_floats(shard.data)}
    for key, values in extremes.items():
        bad = values.isnan() if key.name in may_be_infinite else ~values.isfinite()
        if bad.any():
            return key
    return None


def _has_floats(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has values to check. 8-bit floats are skipped, since torch cannot reduce them."""
    return tensor.numel() > 0 and (tensor.is_complex() or (tensor.is_floating_point() and tensor.dtype.itemsize > 1))


def _extremes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the least and the greatest value, which are NaN if any is. It takes one pass and no temporary tensor."""
    tensor = tensor.detach()
    return torch.stack(torch.aminmax(torch.view_as_real(tensor) if tensor.is_complex() else tensor))
