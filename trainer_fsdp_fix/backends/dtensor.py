"""Works out which part of a DTensor this rank holds."""

import functools
import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.sharding.region import Region


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, or all of any other tensor, as a view that is detached from autograd."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def local_region(name: str, shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]) -> Region:
    """Return the elements that this rank holds of a DTensor with these placements."""
    if (place := _place_in(mesh, placements)) is None:
        raise UnsupportedSetupError(
            f"{name} is placed as {placements}. Only tensors that are cut once, along their first dimension, "
            "can be saved: train without tensor and expert parallelism."
        )
    index, count = place
    rows = shape[0] if shape else 1
    return Region.even_share(rows, index, count).scale(math.prod(shape[1:]))


@functools.lru_cache(16)
def _place_in(mesh: Any, placements: tuple[Any, ...]) -> tuple[int, int] | None:
    """Return this rank's index among the shards and their number, or `None` unless only the rows are sharded, once.

    It is cached because asking the mesh for each tensor would take a tenth of the time for which a save stops training.
    """
    axes = [axis for axis, placement in enumerate(placements) if mesh.size(axis) > 1 and not placement.is_replicate()]
    if not axes:
        return 0, 1
    if len(axes) > 1 or type(placements[axes[0]]) is not Shard or placements[axes[0]].dim != 0:
        return None
    return mesh.get_local_rank(axes[0]), mesh.size(axes[0])
