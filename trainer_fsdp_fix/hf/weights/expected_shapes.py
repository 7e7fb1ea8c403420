"""Finds flat slices in stored weights, by comparing their shapes with the model's.

A flat slice is one rank's part of a matrix, which FSDP1 leaves in a file when the weights were not gathered first.
"""

import math
import posixpath
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.external.base import StoredWeights
from trainer_fsdp_fix.formats.external.flat_slices import SliceFinder, likely_slices
from trainer_fsdp_fix.hf.weights import conversion_rules
from trainer_fsdp_fix.hf.weights.from_config import meta_model_or_none
from trainer_fsdp_fix.hf.weights.hub_files import ModelFiles, ModelFilesCache
from trainer_fsdp_fix.hf.weights.live_model import LiveModel

_Shapes = dict[str, tuple[int, ...]]


def slices_for_model(saved: StoredWeights, model: LiveModel, model_files: ModelFiles) -> list[str]:
    """Return the names of the stored vectors that stand where `model`, exported as `model_files`, has a matrix."""
    return _flat_slices(saved, _expected_shapes(saved, model, model_files))


def finder_for_config(config: Path) -> SliceFinder:
    """Return a finder that asks the model described by a `config.json`, or guesses if that model is unknown."""
    meta_model = meta_model_or_none(config.parent)
    if meta_model is None:
        return likely_slices
    model = LiveModel(ReplicatedBackend(meta_model))
    model_files = ModelFilesCache().of(model, Ranks(), hub=True)

    def find(saved: StoredWeights) -> list[str]:
        expected = _expected_shapes(saved, model, model_files)
        return _flat_slices(saved, expected) if expected else likely_slices(saved)

    return find


def _expected_shapes(saved: StoredWeights, model: LiveModel, model_files: ModelFiles) -> _Shapes:
    """Return the model's shape for each stored name that is a live name, an exported one, or renamed on loading."""
    live = {name: weight.spec.shape for weight in model.weights for name in weight.names}
    exported = {
        posixpath.join(posixpath.dirname(file.path), name): spec.shape
        for file in model_files.files
        for name, spec in file.specs.items()
    }
    # A name that is both live and exported may have two shapes. The kind of file decides which one applies.
    known = exported | live if saved.live_names else live | exported
    unknown = [name for name in saved.tensors if name not in known]
    if unknown and isinstance(model.module, PreTrainedModel):
        unwrapped: Any = model.unwrapped().module
        for conversion in conversion_rules.conversions(unwrapped, unknown, live.keys()):
            if conversion.run is None:
                known[conversion.sources[0]] = live[conversion.target]
    return {name: known[name] for name in saved.tensors if name in known}


def _flat_slices(saved: StoredWeights, expected: _Shapes) -> list[str]:
    found = []
    for name, shape in expected.items():
        stored = saved.tensors[name].spec
        if len(stored.shape) == 1 and len(shape) > 1 and stored.numel <= math.prod(shape):
            found.append(name)
    return found
