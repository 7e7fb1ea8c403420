"""Saves and loads what a script has registered by name: further models, objects with a state dict, and generators."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from typing_extensions import override

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.held import tensors_in
from trainer_fsdp_fix.backends.modules import unwrap
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.save.writes import PickleWrite
from trainer_fsdp_fix.checkpoint.state import per_rank, rng
from trainer_fsdp_fix.checkpoint.state.item import Restore, StatefulItem
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.checkpoint.state.module_state import ModuleState
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import filenames, safe_pickle
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.sharding.names import registered_item, registered_name

TO_START_ANEW = "To start it anew, register it under a new name, with optional=True."


@dataclass(frozen=True)
class SavedObject:
    """The writing half of a registered object or generator, given what `state_of` returned for it."""

    name: str
    state: Any

    def writes(self, ranks: Ranks) -> list[PickleWrite]:
        """Return this rank's write, if it has one. Every rank must call it."""
        if not per_rank.needs_file(self.state, self._what, ranks):
            return []
        return [PickleWrite(filenames.for_rank(_pattern(self.name), ranks.rank), self.state, self._what)]

    def check(self) -> None:
        """Raise if the state could not be written, or not be read back safely."""
        safe_pickle.check(self.state, self._what)

    @property
    def _what(self) -> str:
        return f"the state of {self.name!r}"


@dataclass(frozen=True)
class ObjectState(StatefulItem):
    """A registered object or generator."""

    name: str
    live: Any
    device: torch.device
    """Where a load puts the tensors that were on a GPU."""

    @override
    def writes(self, ranks: Ranks) -> list[PickleWrite]:
        return SavedObject(self.name, state_of(self.live)).writes(ranks)

    def is_exact_from(self, source: CheckpointSource) -> bool:
        """Return whether a load would keep what differed between the ranks."""
        return not per_rank.loses_differences(source, _pattern(self.name))

    @override
    def prepare_load(self, source: CheckpointSource) -> Restore:
        is_object = has_state_dict(self.live)
        if is_object:
            path = per_rank.file_to_load(source, _pattern(self.name))
        else:  # A generator. The new ranks take the old ranks' states round-robin.
            path = per_rank.file_of(source, _pattern(self.name), source.donor)
        source.fetch([path])
        state = safe_pickle.load(source.files.path_of(path), device=self.device)
        if (saved := _layouts_in(state)) and not (source.has_same_ranks and self._can_take(saved)):
            raise CheckpointError(
                f"the state of {self.name!r} has shards of tensors, so it loads only on {source.info.ranks} ranks, "
                f"under {source.info.backend}. Resume on that. {TO_START_ANEW}"
            )
        if is_object and not self.is_exact_from(source) and source.ranks.is_main:
            logger.warning("The state of %r differed by rank. %s", self.name, per_rank.describe_loss(source))

        def restore() -> None:
            try:
                if is_object:
                    self.live.load_state_dict(state)
                else:
                    rng.set_state(self.live, state)
            except Exception as error:
                raise CheckpointError(
                    f"the state that was saved as {self.name!r} does not fit this {type(self.live).__name__} "
                    f"({type(error).__name__}: {error}). {TO_START_ANEW}"
                ) from error

        return restore

    def _can_take(self, saved: set[str]) -> bool:
        """Return whether its DTensors are laid out like the saved ones. It may have none before the first step."""
        live = _layouts_in(state_of(self.live))
        return live <= saved or saved <= live


def has_state_dict(thing: object) -> bool:
    """Return whether an object has both `state_dict` and `load_state_dict`."""
    return all(callable(getattr(thing, method, None)) for method in ("state_dict", "load_state_dict"))


def is_sharded_model(thing: object) -> bool:
    """Return whether an object has to be saved as a model, because its `state_dict` holds only shards."""
    return isinstance(thing, nn.Module) and backend_of(thing).sharded


def is_model(thing: object) -> bool:
    """Return whether an object is saved as a model: any module, except an unsharded one that overrides `state_dict`."""
    if not isinstance(thing, nn.Module):
        return False
    return type(unwrap(thing)).state_dict is nn.Module.state_dict or is_sharded_model(thing)


def state_of(thing: Any) -> Any:
    """Return the state of an object or a generator. It may refer to live tensors."""
    return thing.state_dict() if has_state_dict(thing) else rng.get_state(thing)


def model_items(item: str, module: nn.Module) -> list[StatefulItem]:
    """Return what saves or loads all weights of a registered model, frozen ones too."""
    backend = backend_of(module)
    backend.reshard()
    return [ModelWeights(item, backend), ModuleState(item, backend, backend.weights())]


def names_in(source: CheckpointSource) -> set[str]:
    """Return the names of all registered state in a checkpoint."""
    suffix = filenames.for_rank(filenames.object_state(""), 0)
    objects = [path.removesuffix(suffix) for path in source.files.locations if path.endswith(suffix)]
    return {name for item in (*source.items, *objects) if (name := registered_name(item))}


def _layouts_in(state: object) -> set[str]:
    """Describe the meshes and placements of the DTensors in a state."""
    shards = (one for one in tensors_in(state) if isinstance(one, DTensor))
    return {f"{one.device_mesh.mesh.tolist()} {one.placements}" for one in shards}


def _pattern(name: str) -> str:
    return filenames.object_state(registered_item(name))
