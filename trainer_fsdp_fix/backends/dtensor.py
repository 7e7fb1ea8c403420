"""Works out which part of a DTensor this rank holds."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.tile import WHOLE, Tile


class _Cut(NamedTuple):
    """How one axis of the mesh shards a tensor: along `dim` into `parts` chunks, of which this rank has number `index`.

    A fused weight, such as `gate_up_proj`, is first divided into `groups` along `dim`, and each group is chunked.
    """

    dim: int
    groups: int
    index: int  # type: ignore[assignment]
    parts: int

    def of(self, length: int) -> list[Region]:
        """Return the ranges of indices that this rank holds along a dimension of this length."""
        groups = (Region.even_share(length, group, self.groups) for group in range(self.groups))
        return [Region.even_share(group.numel, self.index, self.parts).shift(group.start) for group in groups]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, or all of any other tensor, as a view that is detached from autograd."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def is_replicated_for(tensor: object, sharded: torch.Tensor) -> bool:
    """Return whether every rank of a sharded DTensor's mesh has all of `tensor`, which has the same shape."""
    if not (isinstance(tensor, DTensor) and isinstance(sharded, DTensor)) or tensor.placements == sharded.placements:
        return False
    is_alike = (tensor.shape, tensor.device_mesh) == (sharded.shape, sharded.device_mesh)
    return is_alike and all(placement.is_replicate() for placement in tensor.placements)


def local_place(name: str, shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]) -> tuple[Tile, Region]:
    """Return the elements that this rank holds of a DTensor with these placements: a tile, and a region of that."""
    if (place := _place_in(shape, mesh, placements)) is None:
        raise UnsupportedSetupError(
            f"{name} is placed as {placements}, which cannot be saved. A tensor may be cut along one dimension by "
            "tensor or expert parallelism, and then along its first by FSDP."
        )
    return place


def is_placed_as_torch_has_it(tensor: DTensor) -> bool:
    """Return whether `full_tensor` puts this rank's elements where `local_place` does. Every rank must call it.

    To save memory it gathers a tensor of indices with the same placements, whose unsharded dimensions have length 1.
    """
    mesh, placements = tensor.device_mesh, tensor.placements
    cut = {one.dim for one in _cuts_in(tensor.ndim, mesh, placements) or ()}
    if not cut:
        return True
    shape = tuple(length if dim in cut else 1 for dim, length in enumerate(tensor.shape))
    local_shape = [length if dim in cut else 1 for dim, length in enumerate(local(tensor).shape)]
    numbers = torch.arange(math.prod(shape), device=mesh.device_type).view(shape)
    tile, region = local_place("", shape, mesh, placements)
    mine = region.read(tile.gather(Region.whole(numbers.numel()), numbers.view(-1))).view(local_shape)
    stand_in = DTensor.from_local(mine, mesh, placements, run_check=False, shape=numbers.shape, stride=numbers.stride())
    return torch.equal(stand_in.full_tensor(), numbers)


@functools.lru_cache(256)
def _place_in(shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]) -> tuple[Tile, Region] | None:
    """Return this rank's tile and its region of that, or `None` if they cannot describe these placements.

    It is cached because asking the mesh for each tensor would be a tenth of a save's stall.
    """
    cuts = _cuts_in(len(shape), mesh, placements)
    strided = [cut for cut in cuts or () if cut.dim or cut.groups > 1]
    if cuts is None or len(strided) > 1:
        return None
    lengths, tile = list(shape or (1,)), WHOLE
    for cut in strided:
        kept, step = cut.of(shape[cut.dim]), math.prod(shape[cut.dim + 1 :])
        tile = Tile.of(shape[cut.dim] * step, (part.scale(step) for part in kept))
        lengths[cut.dim] = sum(part.numel for part in kept)
    rows = Region.whole(lengths[0])
    for cut in cuts:
        if cut not in strided:
            rows = cut.of(rows.numel)[0].shift(rows.start)
    return tile, rows.scale(math.prod(lengths[1:]))


def _cuts_in(ndim: int, mesh: Any, placements: tuple[Any, ...]) -> list[_Cut] | None:
    """Return the cuts in the order in which they were made, or `None` if the placements are not supported."""
    cuts = []
    for axis, placement in enumerate(placements):
        if mesh.size(axis) > 1 and not placement.is_replicate():
            if type(placement) not in (Shard, _StridedShard):
                return None
            groups = int(getattr(placement, "split_factor", 1))
            cuts.append(_Cut(placement.dim % max(ndim, 1), groups, mesh.get_local_rank(axis), mesh.size(axis)))
    if len({cut.dim for cut in cuts}) == len(cuts) or all(cut.groups == 1 for cut in cuts):
        return cuts
    # FSDP2 and tensor parallelism shard the same dimension. FSDP2's placement is listed first, but it is applied last,
    # as a plain chunk of the tensor-parallel shard. Applying them as listed would differ for uneven or fused weights.
    return [cuts[1], cuts[0]._replace(groups=1)] if len(cuts) == 2 else None
