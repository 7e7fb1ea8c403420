"""DeepSpeed's tensor parallelism, AutoTP: each rank's plain parameter is one part of a weight, which ZeRO then shards.

AutoTP records which part that is in an attribute of the parameter, as an "affine map" of strided blocks.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from trainer_fsdp_fix.backends.base import Segment, Weight
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.tile import WHOLE, Tile

_DESCRIPTION = "ds_autotp_universal_checkpoint_meta"


class Place(NamedTuple):
    """Where a parameter lies in a whole weight of this `shape`: in `tile`, from that tile's element `start` on."""

    shape: tuple[int, ...]
    tile: Tile
    start: int

    def of_weight(self, weight: Weight) -> Weight:
        """Turn a shard of the parameter into one of the whole weight."""
        spec = weight.spec._replace(shape=self.shape)
        return dataclasses.replace(weight, spec=spec, tile=self.tile, region=weight.region.shift(self.start))

    def of_segment(self, segment: Segment) -> Segment:
        """Turn a segment of the parameter into one of the whole weight."""
        return segment._replace(shape=self.shape, tile=self.tile, region=segment.region.shift(self.start))


def is_cut(param: Any) -> bool:
    """Return whether a parameter belongs to a layer that AutoTP has cut. It stays so without the engine."""
    return hasattr(param, "gather_params")


def place_of(name: str, param: Any) -> Place | None:
    """Return where a parameter lies in the whole weight, or `None` if AutoTP has not split that weight."""
    if not (hasattr(param, _DESCRIPTION) or is_cut(param)):
        return None
    description = getattr(param, _DESCRIPTION, {})
    if description.get("replicated"):
        return None
    if not (entry := description.get("conversion", {}).get("affine_map")):
        raise UnsupportedSetupError(
            f"DeepSpeed does not say how AutoTP has cut {name}, so it cannot be saved. It says so for linear layers, "
            "from version 0.20 on. Upgrade, leave this layer out of AutoTP, or use transformers' DistributedConfig."
        )
    from deepspeed.checkpoint.affine import ParamAffineMap
    from deepspeed.utils.groups import get_tensor_model_parallel_rank

    layout, rank = ParamAffineMap.from_dict(entry), get_tensor_model_parallel_rank()
    shape, pieces = tuple(layout.logical_shape), sorted(layout.pieces_by_rank[rank], key=lambda one: one.dest_offset)
    dim = next((dim for dim, length in enumerate(layout.shard_shapes[rank]) if length != shape[dim]), 0)
    rows, row_length = math.prod(shape[:dim]), math.prod(shape[dim:])
    columns = [Region.at(piece.source_offset, piece.numel // rows) for piece in pieces]
    if columns != sorted(columns) or any(piece.scale != 1 for piece in pieces):
        raise UnsupportedSetupError(
            f"AutoTP has reordered or scaled {name}, so it cannot be saved. Use transformers' DistributedConfig."
        )
    shape = tuple(description.get("original_shape") or shape)  # The layout may see a packed weight as a stack.
    if rows == 1 and all(len(its) == 1 for its in layout.pieces_by_rank.values()):  # Plain ranges need no tiles.
        return Place(shape, WHOLE, columns[0].start)
    return Place(shape, Tile.of(row_length, columns), 0)


@contextlib.contextmanager
def gathered(params: Mapping[str, Any]) -> Iterator[Mapping[str, torch.Tensor]]:
    """For a block, replace one layer's parameters by whole weights, with AutoTP's gather. Every rank must enter it."""
    before = [(param, param.data) for param in params.values()]
    try:
        if gather := getattr(before[0][0], "gather_params", None):
            gather(list(params.values()))
        yield params
    finally:
        for param, data in before:
            param.data = data
