"""Works out which stored tensor, or which regions of several, each weight of a live model is made of."""

import functools
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from trainer_fsdp_fix.checkpoint.save.writes import SliceEntry
from trainer_fsdp_fix.formats.external.base import StoredWeights
from trainer_fsdp_fix.formats.external.flat_slices import refuse_slices
from trainer_fsdp_fix.formats.stored_tensor import LoadTransform, StoredTensor, extents_cover
from trainer_fsdp_fix.hf.weights import conversion_rules
from trainer_fsdp_fix.hf.weights.expected_shapes import slices_for_model
from trainer_fsdp_fix.hf.weights.hub_files import ModelFiles
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.hf.weights.tracing import trace
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorSpec

_Stored = dict[str, StoredTensor]


class Match(NamedTuple):
    """The result of pairing stored tensors with a model's weights."""

    tensors: _Stored
    """The stored tensors, by the first name of their weight."""
    unexpected: list[str]
    """The stored names that belong to no weight."""
    optional: set[str]
    """The weights that are not stored, and need not be."""


def match(saved: StoredWeights, model: LiveModel, model_files: ModelFiles) -> Match:
    """Pair stored tensors with a model's weights. `model_files` are those that the model would be exported in."""
    refuse_slices(saved, slices_for_model(saved, model, model_files))
    first_name = {name: weight.name for weight in model.weights for name in weight.names}
    left, found = dict(saved.tensors), {}
    if saved.live_names:
        found = {name: left.pop(name) for name in list(left) if name in first_name}
    found |= _as_exported(left, model, model_files)
    unwrapped: Any = model.unwrapped().module if isinstance(model.module, PreTrainedModel) else None
    for conversion in conversion_rules.conversions(unwrapped, list(left), first_name.keys()):
        found |= _converted(conversion, {name: left.pop(name) for name in conversion.sources})
    tensors: _Stored = {}
    for name in sorted(found, key=lambda name: name != first_name.get(name)):
        tensors.setdefault(first_name.get(name, name), found[name])
    unexpected = [*left, *(name for name in tensors if name not in first_name)]
    missing = [weight.name for weight in model.weights if weight.name not in tensors]
    unexpected, optional = conversion_rules.without_ignored(unwrapped, unexpected, missing)
    return Match({name: tensor for name, tensor in tensors.items() if name in first_name}, unexpected, optional)


def _as_exported(left: _Stored, model: LiveModel, model_files: ModelFiles) -> _Stored:
    """Find the weights that are stored as this model's own export would store them, and remove those from `left`.

    That covers adapters, and a fused tensor of experts that is stored as one tensor for each expert.
    """
    entries = defaultdict(list)
    for file in model_files.files:
        for entry in file.entries:
            if isinstance(entry, SliceEntry):
                entries[entry.key.name].append((posixpath.join(posixpath.dirname(file.path), entry.name), entry))
    shapes, found = {weight.name: weight.spec.shape for weight in model.weights}, {}
    for name, candidates in entries.items():
        present = [(path, entry) for path, entry in candidates if path in left]
        parts = sorted({entry.region.start: (left[path], entry) for path, entry in present}.items())
        if not parts or any(tensor.spec.shape != entry.spec.shape for _, (tensor, entry) in parts):
            continue
        extents = tuple(extent.shift(start) for start, (tensor, _) in parts for extent in tensor.extents)
        dtypes = {tensor.spec.dtype for _, (tensor, _) in parts}
        spec = TensorSpec(dtypes.pop(), shapes[name])
        if not dtypes and extents_cover(extents, spec):
            sources = {str(start): tensor for start, (tensor, _) in parts}
            is_computed = not all(tensor.is_row_major for tensor in sources.values())
            transform = LoadTransform(sources, functools.partial(_join, spec.shape)) if is_computed else None
            found[name] = StoredTensor(spec, extents, transform)
            for path, _ in present:
                del left[path]
    return found


def _converted(conversion: conversion_rules.Conversion, sources: _Stored) -> _Stored:
    """Return what a conversion makes of its sources: extents if it only cuts or renames, otherwise transforms."""
    if conversion.run is None:
        return {conversion.target: next(iter(sources.values()))}
    on_meta = {name: torch.empty(s.spec.shape, dtype=s.spec.dtype, device="meta") for name, s in sources.items()}
    found = {}
    for name, (spec, used, region) in trace(functools.partial(conversion.run, on_meta), on_meta).items():
        whole: Sequence[Any] = sources[min(used)].extents if region is not None else ()
        is_one_piece = len(whole) == 1 and len(whole[0].series.ranks) == 1
        if region is not None and is_one_piece and sources[min(used)].is_row_major:
            series = whole[0].series._replace(first=Region.whole(spec.numel))
            found[name] = StoredTensor(spec, (whole[0]._replace(series=series, skip=whole[0].skip + region.start),))
        else:
            found[name] = StoredTensor(spec, (), LoadTransform(sources, functools.partial(_pick, conversion, name)))
    return found


def _join(shape: tuple[int, ...], sources: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.view(-1) for tensor in sources.values()]).view(shape)


def _pick(conversion: Any, name: str, sources: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return conversion.run(sources)[name]
