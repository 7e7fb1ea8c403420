"""FSDP2, HSDP, and tensor and expert parallelism with or without them: parameters are DTensors."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from typing_extensions import override

from trainer_fsdp_fix.backends.base import BackendKind, GatheredUnit, Weight, whole_weight
from trainer_fsdp_fix.backends.dtensor import is_placed_as_torch_has_it, local, local_place
from trainer_fsdp_fix.backends.modules import distinct_tensors, full_name, module_prefixes
from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorSpec

_Gathered = dict[str, torch.Tensor | LocalShard]


class FSDP2Backend(ReplicatedBackend):
    """A model after `fully_shard`, or any other whose parameters are DTensors."""

    sharded = True

    @property
    @override
    def kind(self) -> BackendKind:
        return BackendKind.FSDP2

    @override
    def label(self) -> str:
        meshes = {param.mesh_info.mesh for param in fsdp_params(self.model)}
        words = ["FSDP2"] if meshes else []
        if any(mesh.ndim == 2 and mesh.size(0) > 1 for mesh in meshes):
            words.append("HSDP")
        return " ".join(words + self._model_parallelism()) or "DTensor"

    @property
    @override
    def splits_layers(self) -> bool:
        return bool(self._model_parallelism())

    def _model_parallelism(self) -> list[str]:
        """Return `TP`, `EP`, both or neither, going by the names that transformers gives the axes of its meshes."""
        meshes = {param.device_mesh for param in self.model.parameters() if isinstance(param, DTensor)}
        axes = {axis for mesh in meshes for axis in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)}
        in_use = {name for name, size in axes if size > 1}
        return [name.upper() for name in ("tp", "ep") if name in in_use]

    @override
    def compute_device(self) -> torch.device:
        params = fsdp_params(self.model)
        return params[0].device if params else super().compute_device()

    @override
    def unsynchronised(self) -> list[str]:
        return [
            names[0]
            for names, tensor in distinct_tensors(self.model)
            if tensor.requires_grad and not isinstance(tensor, DTensor)
        ]

    @override
    def reshard(self) -> None:
        units = _units(self.model)
        for unit in units:
            unit.reshard()
        _share_tied_shards(_params_of(units))

    @override
    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """Undo the initialisation that FSDP2 does at a unit's first gather, if that happens inside the block.

        It fixes the parameters' memory and types, and until its first forward pass a script may still change both.
        """
        groups = _groups_in(_units(self.model))
        uninitialised = [group for group in groups if not any(param.all_gather_outputs for param in group.fsdp_params)]
        for group in uninitialised:
            group.lazy_init()  # It may move the shards, to pad or pin them.
        self.reshard()
        try:
            yield
        finally:
            for group in uninitialised:
                group._reset_sharded_params = False
                for param in group.fsdp_params:
                    param.all_gather_outputs = []
                    vars(param).pop("_unsharded_param", None)

    @override
    def gathered_units(self) -> Iterator[GatheredUnit]:
        prefixes = module_prefixes(self.model)
        units = {unit._get_fsdp_state(): unit for unit in _units(self.model)}  # Modules can share a state.
        yield from (self._gathered(unit, prefixes) for unit in units.values())
        managed = {full_name(info, prefixes) for info in _places_in_model(fsdp_params(self.model), prefixes)}
        for names, tensor in distinct_tensors(self.model):
            if isinstance(tensor, DTensor) and managed.isdisjoint(names):  # Tensor parallelism alone has sharded it.
                yield contextlib.nullcontext(self._with_local_shards({names[0]: tensor}))

    @contextlib.contextmanager
    def _gathered(self, unit: FSDPModule, prefixes: dict[int, list[str]]) -> Iterator[_Gathered]:
        infos = _places_in_model(_params_of([unit]), prefixes)
        unit.unshard()
        try:
            yield self._with_local_shards(
                {full_name(info, prefixes): getattr(info.module, info.param_name) for info in infos}
            )
        finally:
            unit.reshard()

    def _with_local_shards(self, tensors: dict[str, torch.Tensor]) -> _Gathered:
        """Replace each DTensor by this rank's shard of it. Every rank must call it.

        A DTensor for which torch disagrees with `local_place` is left out, so that the layout check reports it.
        """
        return {
            name: self._weight((name,), tensor).shard(MODEL) if isinstance(tensor, DTensor) else tensor
            for name, tensor in tensors.items()
            if not isinstance(tensor, DTensor) or is_placed_as_torch_has_it(tensor)
        }

    @override
    def _weight(self, names: tuple[str, ...], tensor: torch.Tensor) -> Weight:
        if not isinstance(tensor, DTensor):
            return whole_weight(names, tensor)
        spec, data = TensorSpec.of(tensor), local(tensor)
        tile, region = local_place(names[0], spec.shape, tensor.device_mesh, tensor.placements)
        if data.numel() != region.numel:
            raise UnsupportedSetupError(f"{names[0]} has {data.numel()} elements here, where {region.numel} belong.")
        return Weight(
            names, spec, region, data, tensor.requires_grad, is_buffer=not isinstance(tensor, nn.Parameter), tile=tile
        )


def original_class(module: nn.Module) -> type[nn.Module]:
    """Return the class that `module` had before `fully_shard` gave it one of its own."""
    return next(
        kind for kind in type(module).__mro__ if issubclass(kind, nn.Module) and not issubclass(kind, FSDPModule)
    )


def fsdp_params(model: nn.Module) -> list[Any]:
    """Return FSDP2's record, an `FSDPParam`, of each parameter that it manages."""
    return _params_of(_units(model))


def _places_in_model(params: list[Any], prefixes: dict[int, list[str]]) -> list[Any]:
    """Return FSDP2's records of where these parameters are, except for modules that the script has since replaced."""
    return [param._module_info for param in params if id(param._module_info.module) in prefixes]


def _units(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _params_of(units: list[FSDPModule]) -> list[Any]:
    return [param for group in _groups_in(units) for param in group.fsdp_params]


def _groups_in(units: list[FSDPModule]) -> list[Any]:
    states = dict.fromkeys(unit._get_fsdp_state() for unit in units)
    return [group for state in states for group in _groups_of(state) if group]


def _groups_of(state: Any) -> list[Any]:
    """Return the parameter groups of a unit's state. Older versions of torch have a single one, which may be `None`."""
    return state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]


def _share_tied_shards(params: list[Any]) -> None:
    """Make weights that were tied after sharding, as `from_pretrained` ties them, gather from the same memory.

    Otherwise each pads an uneven shard for itself, and one of the two goes on using a copy that is never trained.
    """
    first_uses: dict[int, Any] = {}
    for param in params:
        info = param._module_info
        first_use = first_uses.setdefault(id(getattr(info.module, info.param_name)), param)
        if first_use is not param:
            with torch.no_grad():
                first_use.reset_sharded_param()
            param._sharded_param_data = first_use._sharded_param_data
