"""Works out where a rank's part of each parameter lies in ZeRO's flat buffers."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from trainer_fsdp_fix.backends.base import OptimizerParam, Segment
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.sharding.region import Region, covers_once
from trainer_fsdp_fix.sharding.tensors import same_values, shares_storage


class _Attributes(NamedTuple):
    """Where one class of DeepSpeed's optimizers keeps, for each group, what a checkpoint needs."""

    params: str
    masters: str
    partitions: str
    """The copy of the masters that the forward pass uses: this rank's at stage 3, otherwise a list of every rank's."""


OPTIMIZER_ATTRIBUTES = {
    "DeepSpeedZeroOptimizer": _Attributes(
        "bit16_groups", "single_partition_of_fp32_groups", "parallel_partitioned_bit16_groups"
    ),
    "BF16_Optimizer": _Attributes("bf16_groups", "fp32_groups_flat_partition", "bf16_partitioned_groups"),
    "DeepSpeedZeroOptimizer_Stage3": _Attributes(
        "fp16_groups", "fp32_partitioned_groups_flat", "fp16_partitioned_groups_flat"
    ),
}
# Elements that are compared at a time, which bounds the memory for casting them.
_CHUNK = 1 << 22


class Group(NamedTuple):
    """The parameters that lie in one flat buffer, and this rank's two copies of its partition of that buffer."""

    params: list[Any]
    master: torch.Tensor
    """The copy that the optimizer steps."""
    partition: torch.Tensor
    """The copy that the forward pass uses. Each step overwrites it with `master`, rounded."""


def groups_of(zero: Any, stage: int) -> list[Group]:
    """Return the flat buffers of `zero`, which must be one of the optimizers in `OPTIMIZER_ATTRIBUTES`."""
    params, masters, partitions = (getattr(zero, attribute) for attribute in OPTIMIZER_ATTRIBUTES[type(zero).__name__])
    if stage < 3:
        partitions = [
            by_rank[dist.get_rank(process_group)]
            for by_rank, process_group in zip(partitions, zero.real_dp_process_group, strict=True)
        ]
    return [Group(*parts) for parts in zip(params, masters, partitions, strict=True)]


def region_of(param: Any) -> Region:
    """Return a stage 3 parameter's elements on this rank, without the padding."""
    length = param.ds_tensor.ds_numel
    padded = Region.at(length * dist.get_rank(param.ds_process_group), length)
    return Region(min(padded.start, param.ds_numel), min(padded.stop, param.ds_numel))


def stage_3_segments(group: Group, names: Mapping[int, str]) -> Iterator[Segment]:
    """Yield the segments of a stage 3 partition, which has a padded shard of each parameter. `names` go by `id`."""
    offset = 0
    for param in group.params:
        yield Segment(names[id(param)], tuple(param.ds_shape), region_of(param), offset)
        offset += param.ds_tensor.ds_numel


def stage_1_segments(group: Group, names: Mapping[int, str]) -> Iterator[Segment]:
    """Yield the segments of a stage 1 or 2 partition. `names` go by `id`.

    The parameters and the partition are views of one buffer, so their storage offsets say where they overlap.
    DeepSpeed's own table, `_hp_mapping`, is wrong when `round_robin_gradients` reorders that buffer.
    """
    partition = group.partition
    for param in group.params:
        name, shape = names[id(param)], tuple(param.shape)
        if not lies_in(partition, param):
            raise UnsupportedSetupError(
                f"{name} no longer lies in ZeRO's flat buffer. Change a parameter in place, with copy_, instead of "
                "assigning to its .data, and call reload_states() after offload_states()."
            )
        in_buffer = Region.at(int(partition.storage_offset()), len(partition))
        yield Segment.in_partition(name, shape, param.storage_offset(), in_buffer)


def has_whole_tensors_only(param: OptimizerParam) -> bool:
    """Return whether a parameter's segments are whole tensors that follow each other without a gap."""
    segments = [segment for segment in param.segments if not segment.region.is_empty]
    is_whole = all(segment.region.numel == math.prod(segment.shape) for segment in segments)
    numel = sum(segment.region.numel for segment in segments)
    return is_whole and covers_once(sorted(segment.in_param for segment in segments), numel)


def lies_in(buffer: torch.Tensor, param: torch.Tensor) -> bool:
    """Return whether a parameter is still a view of the flat buffer that `buffer` is a part of."""
    return param.numel() == 0 or shares_storage(param, buffer)


def rounds_to(master: torch.Tensor, computed: torch.Tensor) -> bool:
    """Return whether `master`, cast to the type of `computed`, equals it. Both are flat, and on any device."""
    return all(
        same_values(master[chunk.slice].to(computed.dtype), computed[chunk.slice].to(master.device))
        for chunk in Region.whole(len(master)).chunks(_CHUNK)
    )
