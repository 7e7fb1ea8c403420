"""Presents a transformers or PEFT model as the stateful items that the checkpoint manager saves and loads."""

import functools

from torch import nn

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.state.frozen_base import BaseFingerprints, FrozenBase
from trainer_fsdp_fix.checkpoint.state.item import StatefulItem
from trainer_fsdp_fix.checkpoint.state.master_weights import MasterWeights, view_to_publish
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights, WeightMapping
from trainer_fsdp_fix.checkpoint.state.module_state import ModuleState
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf.weights.hub_files import ModelFiles, ModelFilesCache
from trainer_fsdp_fix.hf.weights.key_mapping import match
from trainer_fsdp_fix.hf.weights.live_model import LiveModel


def model_to_save(module: nn.Module, ranks: Ranks) -> LiveModel:
    """Return the view of a model that `from_pretrained` should find in a checkpoint. Every rank must call it."""
    model = LiveModel(view_to_publish(backend_of(module), ranks))
    model.remember_trained()
    return model


def items_to_save(name: str, model: LiveModel, model_files: ModelFiles, base: BaseFingerprints) -> list[StatefulItem]:
    """Return all that a resume needs of a model, given what `model_to_save` returned and the files to write it in."""
    kept = model.to_keep(model_files.sources)
    return [
        ModelWeights(name, model.backend, kept, model_files.files),
        ModuleState(name, model.backend, kept),
        FrozenBase(name, model.left_out(model_files.sources), base),
        MasterWeights(name, model.backend),
    ]


def weights_to_load(name: str, model: LiveModel, files_cache: ModelFilesCache) -> ModelWeights:
    """Return the item that loads a model's weights from a checkpoint of ours or of another program."""
    return ModelWeights(name, model.backend, mapping=functools.partial(_map_weights, name, model, files_cache))


def _map_weights(name: str, model: LiveModel, files_cache: ModelFilesCache, source: CheckpointSource) -> WeightMapping:
    saved = source.weights(name)
    model_files = files_cache.of(model, source.ranks, item=name, hub=not source.has_manifest)
    if source.has_manifest:
        required = {weight.name for weight in model.to_keep(model_files.sources)}
        model.remember_trained(saved.tensors)
        return WeightMapping(saved.tensors, required)
    tensors, unexpected, optional = match(saved, model, model_files)
    # The unexpected ones are included so that the load refuses them by name.
    tensors |= {stored: saved.tensors[stored] for stored in unexpected if stored in saved.tensors}
    # Of a model with adapters, other programs save only what is trainable.
    required = {weight.name for weight in model.weights if weight.trainable or not model.has_adapters}
    return WeightMapping(tensors, required - optional)
