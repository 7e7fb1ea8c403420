"""FSDP1: each wrapped module's parameters are laid end to end in a flat parameter, which is cut evenly."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FlatParameter, FullyShardedDataParallel
from typing_extensions import override

from trainer_fsdp_fix.backends.base import (
    Backend,
    BackendKind,
    GatheredUnit,
    OptimizerParam,
    Segment,
    Weight,
    optimizer_param_of,
    whole_weight,
)
from trainer_fsdp_fix.backends.modules import (
    TiedTensor,
    full_name,
    group_ties,
    module_prefixes,
    named_modules,
    named_tensors,
    parent_prefix,
)
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.sharding.region import EMPTY, Region
from trainer_fsdp_fix.sharding.shard import TensorSpec
from trainer_fsdp_fix.sharding.tensors import DimOrder, dim_order_of, shares_storage


class _Member(NamedTuple):
    """One of the original parameters in a flat parameter. `original` exists with `use_orig_params` only."""

    weight: Weight
    segment: Segment
    original: torch.Tensor | None


class FSDP1Backend(Backend):
    """A model in `FullyShardedDataParallel`, with any sharding strategy, with or without `use_orig_params`."""

    sharded = True

    @property
    @override
    def kind(self) -> BackendKind:
        return BackendKind.FSDP1

    @override
    def label(self) -> str:
        return f"FSDP1 {self.strategy}"

    @property
    def strategy(self) -> str:
        """The name of the live `ShardingStrategy`, such as `FULL_SHARD`."""
        return str(self._root.sharding_strategy.name)

    @override
    def compute_device(self) -> torch.device:
        return self._root.compute_device

    @override
    def unsynchronised(self) -> list[str]:
        return [names[0] for names, tensor in self._unmanaged() if tensor.requires_grad]

    @override
    def reshard(self) -> None:
        for handle in self._handles():
            flat = handle.flat_param
            is_initialised = hasattr(flat, "_local_shard")  # FSDP1 sets it at the first forward pass.
            if is_initialised and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(free_unsharded_flat_param=True)
                handle.post_reshard()
                handle._prefetched = False
            if is_initialised and (handle._offload_params or _is_copy(flat, flat._local_shard)):
                # Offloading and `model.to(device)` leave two copies of the shard. FSDP1 trains `_local_shard`, but a
                # unit's next forward pass would still gather the other one.
                handle.reshard(free_unsharded_flat_param=False)
            if flat._params is not None and not all(_is_view(param, flat) for param in flat._params):
                # accelerate upcasts the flat parameter and leaves the originals behind. The next forward pass would
                # copy them over whatever has been loaded meanwhile, so make them views again now.
                with torch.no_grad():
                    handle._writeback_orig_params()
                    handle._use_sharded_views()

    @override
    def weights(self) -> list[Weight]:
        flattened = [member.weight for _, members in self._members() for member in members]
        unmanaged = [whole_weight(names, tensor) for names, tensor in self._unmanaged()]
        order = self._module_order()
        return sorted(flattened + unmanaged, key=lambda weight: order[parent_prefix(weight.name)])

    @override
    def optimizer_params(self) -> list[OptimizerParam]:
        optimizer_params = [
            optimizer_param_of(tensor, whole_weight(names, tensor)) for names, tensor in self._unmanaged()
        ]
        for flat, members in self._members():
            optimizer_params.append(OptimizerParam(flat, tuple(member.segment for member in members)))
            optimizer_params += [
                optimizer_param_of(member.original, member.weight) for member in members if member.original is not None
            ]
        return optimizer_params

    @override
    def gathered_units(self) -> Iterator[GatheredUnit]:
        prefixes = module_prefixes(self.model)
        return (_gathered(handle, prefixes) for handle in self._handles())

    @property
    def uses_original_parameters(self) -> bool:
        """Whether the optimizer steps the model's own parameters (`use_orig_params`), and not the flat ones."""
        return bool(self._root._use_orig_params)

    @property
    def _root(self) -> Any:
        return FullyShardedDataParallel.fsdp_modules(self.model)[0]

    def _handles(self) -> list[Any]:
        """Return the `FlatParamHandle` of each unit that has parameters."""
        return [module._handle for module in FullyShardedDataParallel.fsdp_modules(self.model) if module._handle]

    def _module_order(self) -> dict[str, int]:
        """Return each module's position in the model, by its prefix."""
        return {prefix: index for index, (prefix, _) in enumerate(named_modules(self.model))}

    def _members(self) -> Iterator[tuple[torch.Tensor, list[_Member]]]:
        """Yield each flat parameter with the original parameters that lie in it."""
        prefixes, order = module_prefixes(self.model), self._module_order()
        for handle in self._handles():
            flat = handle.flat_param
            local_shard = getattr(flat, "_local_shard", flat).detach()  # Until the first forward pass, it has none.
            names = _member_names(flat, prefixes, order)
            yield flat, [_member(flat, local_shard, index, names[index]) for index in range(len(names))]

    def _unmanaged(self) -> list[TiedTensor]:
        """Return the buffers, and the parameters of modules that FSDP was told to ignore."""
        managed = {
            (id(info.module), info.param_name)
            for handle in self._handles()
            for info in (*handle.flat_param._param_infos, *handle.flat_param._shared_param_infos)
        }
        return group_ties(
            entry
            for entry in named_tensors(self.model)
            if (id(entry.module), entry.attribute) not in managed and not isinstance(entry.tensor, FlatParameter)
        )


def release_groups(model: torch.nn.Module) -> None:
    """Close the process groups that a hybrid strategy made for a model which is no longer needed."""
    if isinstance(model, FullyShardedDataParallel) and (across_nodes := getattr(model, "_inter_node_pg", None)):
        for group in (model.process_group, across_nodes):
            dist.destroy_process_group(group)


def _member_names(flat: Any, prefixes: dict[int, list[str]], order: dict[str, int]) -> list[tuple[str, ...]]:
    """Return all the names of each parameter in a flat parameter, in the order in which a state dict has them."""
    ties = defaultdict(list)
    for tie in flat._shared_param_infos:
        ties[id(tie.prim_module), tie.prim_param_name].append(tie)
    all_names = []
    for info in flat._param_infos:
        uses = (info, *ties[id(info.module), info.param_name])
        names = dict.fromkeys(prefix + use.param_name for use in uses for prefix in prefixes[id(use.module)])
        all_names.append(tuple(sorted(names, key=lambda name: order[parent_prefix(name)])))
    return all_names


def _member(flat: Any, local_shard: torch.Tensor, index: int, names: tuple[str, ...]) -> _Member:
    """Describe parameter number `index` of a flat parameter, of which this rank holds `local_shard`."""
    shard_info, shape = flat._shard_param_infos[index], tuple(flat._shapes[index])
    region, offset = EMPTY, 0
    if shard_info.in_shard:
        region = Region.at(shard_info.intra_param_start_idx, shard_info.numel_in_shard)
        offset = shard_info.offset_in_shard
    dim_order = () if flat._contiguities[index] else _dim_order(names[0], shape, flat._strides[index])
    segment = Segment(names[0], shape, region, offset, dim_order)
    original = None if flat._params is None else flat._params[index]
    trainable = flat.requires_grad if original is None else original.requires_grad
    data = local_shard[segment.in_param.slice]
    weight = Weight(names, TensorSpec(data.dtype, shape), region, data, trainable, dim_order=dim_order)
    return _Member(weight, segment, original)


@contextlib.contextmanager
def _gathered(handle: Any, prefixes: dict[int, list[str]]) -> Iterator[dict[str, torch.Tensor]]:
    """Gather a flat parameter, and cut it up with the method that FSDP1 uses for a forward pass.

    `summon_full_params` would do the same, but it initialises FSDP1 for good: it casts the buffers, and accelerate
    could no longer upcast the parameters.
    """
    flat = handle.flat_param
    whole = local_shard = flat.detach().to(handle.device)
    if handle.uses_sharded_strategy:
        whole = local_shard.new_empty(handle.world_size * len(local_shard))
        dist.all_gather_into_tensor(whole, local_shard, group=handle.process_group)
    views = handle._get_unflat_views(whole[: flat._unpadded_unsharded_size.numel()])
    yield {full_name(info, prefixes): view for info, view in zip(flat._param_infos, views, strict=True)}


def _dim_order(name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> DimOrder:
    dim_order = dim_order_of(shape, strides)
    if dim_order is None:
        raise UnsupportedSetupError(
            f"{name} has shape {list(shape)} and strides {list(strides)}, which FSDP1 does not flatten correctly. "
            "Call .contiguous() on it before the model is wrapped."
        )
    return dim_order


def _is_copy(flat: torch.Tensor, local_shard: torch.Tensor) -> bool:
    """Return whether the flat parameter is in its sharded state, but in other memory than `local_shard`."""
    return TensorSpec.of(flat) == TensorSpec.of(local_shard) and flat.data_ptr() != local_shard.data_ptr()


def _is_view(param: torch.Tensor, flat: torch.Tensor) -> bool:
    if param.numel() == 0:
        return param.dtype == flat.dtype
    return shares_storage(param, flat)
