"""The files in which `from_pretrained` expects a model, as ranges of its live tensors."""

import functools
import json
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.save.writes import ComputedEntry, FileEntry, SliceEntry, TensorFile
from trainer_fsdp_fix.checkpoint.state.model_weights import frozen_names
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.transformers_model import without_progress_bars
from trainer_fsdp_fix.hf.weights import conversion_rules
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.hf.weights.tracing import Provenance, connected, trace
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec
from trainer_fsdp_fix.storage import folders

# Small enough that the ranks of a node share the writing of a 7B model, large enough to keep the files few.
MAX_FILE_SIZE = 4_000_000_000

_Save = Callable[[Any, Path, dict[str, Any]], None]
_Provenances = dict[str, dict[str, Provenance]]
"""By file name, before any splitting, and by tensor name."""


@dataclass(frozen=True)
class ModelFiles:
    """`streamable` is false for a model that only its own `save_pretrained` can write. It then has no files."""

    files: Sequence[TensorFile] = ()
    indexes: Mapping[str, bytes] = field(default_factory=dict)
    sources: frozenset[str] = frozenset()
    streamable: bool = True
    folder: str = ""

    def by_other_means(self) -> "ModelFiles":
        return replace(self, files=(), indexes={}, streamable=False)

    def under(self, folder: str) -> "ModelFiles":
        files = [replace(file, path=f"{folder}/{file.path}") for file in self.files]
        return replace(
            self, files=files, indexes={f"{folder}/{p}": text for p, text in self.indexes.items()}, folder=folder
        )

    def write_metadata(self, draft: Draft, model: LiveModel, dtype: torch.dtype | None, save: _Save) -> None:
        """Add what goes with the weights. `save` writes a twin of the model that has none, as it would the real one."""
        if not draft.ranks.is_main:
            return
        unwrapped, tensors = model.unwrapped(dtype)
        scratch = folders.hidden(draft.folder, folders.Purpose.SCRATCH, folders.new_id())
        with without_progress_bars():
            save(unwrapped, scratch, {name: torch.empty(0) for name in tensors} if model.has_adapters else {})
        for path in (*scratch.rglob(SAFE_WEIGHTS_NAME), *scratch.rglob(ADAPTER_SAFE_WEIGHTS_NAME)):
            path.unlink()
        folders.merge(scratch, draft.folder / self.folder)
        folders.remove(scratch)
        for name, text in self.indexes.items():
            draft.write_bytes(name, text)


class ModelFilesCache:
    """Works out layouts, and keeps each while the model's tensors stay the same."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[object, _Provenances | None]] = {}

    def of(
        self,
        model: LiveModel,
        ranks: Ranks,
        *,
        item: str = "model",
        dtype: torch.dtype | None = None,
        hub: bool = False,
        ignore_own_saver: bool = False,
    ) -> ModelFiles:
        """Return the files that a model is saved in. Every rank must call it.

        Without `hub`, a tensor that would have to be put together on one rank keeps its live form. With
        `ignore_own_saver`, a class that overrides `save_pretrained` gets the files that its base class would write.
        """
        active = str(model.module.active_adapters()) if compat.has_native_adapter(model.module) else None  # type: ignore[operator]
        signature = (
            type(model.module),
            active,
            ignore_own_saver,
            [(weight.names, weight.spec) for weight in model.weights],
        )
        known, provenances = self._known.get((item, dtype), (None, None))
        if not all(ranks.gather("layout known", known == signature)):
            # PEFT asks the Hub whether the embeddings were resized, and the ranks must have one answer.
            provenances = ranks.broadcast(
                "origins", _trace_provenances(model, dtype, ignore_own_saver) if ranks.is_main else None
            )
            self._known[item, dtype] = (signature, provenances)
        if provenances is None:
            return ModelFiles(streamable=False)
        sources = frozenset(
            s for found in provenances.values() for provenance in found.values() for s in provenance.sources
        )
        if model.has_adapters and any(
            provenance.region is None for found in provenances.values() for provenance in found.values()
        ):
            return ModelFiles(sources=sources, streamable=False)
        files, indexes = list[TensorFile](), dict[str, bytes]()
        for path, found in provenances.items():
            entries = list(_items(found, model, item, hub=hub))
            if isinstance(model.module, PreTrainedModel) and not model.has_adapters:
                parts, indexes = split_into_files(entries, MAX_FILE_SIZE, () if hub else frozen_names(model.weights))
                files += parts
            else:  # Whoever loads these expects one file.
                files.append(TensorFile.of(path, entries))
        return ModelFiles(files, indexes, sources)


def split_into_files(
    entries: Sequence[FileEntry], limit: int, apart: Collection[str] = ()
) -> tuple[list[TensorFile], dict[str, bytes]]:
    """One `model.safetensors`, or numbered files and their index. The weights in `apart` get files of their own."""
    parts: list[list[FileEntry]] = [[]]
    used = 0

    def is_apart(entry: FileEntry) -> bool:
        return all(key.name in apart for key in entry.sources)

    for entry in sorted(entries, key=is_apart):
        size = sum(spec.nbytes for spec in entry.outputs.values())
        if parts[-1] and (used + size > limit or is_apart(entry) != is_apart(parts[-1][0])):
            parts.append([])
            used = 0
        parts[-1].append(entry)
        used += size
    if len(parts) == 1:
        return [TensorFile.of(SAFE_WEIGHTS_NAME, entries)], {}
    files = [TensorFile.of(f"model-{n:05d}-of-{len(parts):05d}.safetensors", part) for n, part in enumerate(parts, 1)]
    specs = [spec for file in files for spec in file.specs.values()]
    index = {
        "metadata": {"total_parameters": sum(s.numel for s in specs), "total_size": sum(s.nbytes for s in specs)},
        "weight_map": {name: file.path for file in files for name in file.specs},
    }
    return files, {SAFE_WEIGHTS_INDEX_NAME: json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"}


def _trace_provenances(model: LiveModel, dtype: torch.dtype | None, ignore_own_saver: bool) -> _Provenances | None:
    unwrapped: Any
    unwrapped, tensors = model.unwrapped(dtype)
    inputs = {weight.name: tensors[weight.name] for weight in model.weights}
    if not ignore_own_saver and _saves_in_its_own_way(unwrapped):
        return None
    if compat.is_peft_wrapper(unwrapped):
        adapter_tensors = functools.partial(sys.modules["peft"].get_peft_model_state_dict, unwrapped)
        return {
            ("" if name == "default" else f"{name}/") + ADAPTER_SAFE_WEIGHTS_NAME: trace(
                functools.partial(adapter_tensors, state_dict=dict(tensors), adapter_name=name), inputs
            )
            for name in unwrapped.peft_config
        }
    if compat.has_native_adapter(unwrapped):
        found = trace(lambda: unwrapped.get_adapter_state_dict(state_dict=dict(tensors)), inputs)
        return {
            ADAPTER_SAFE_WEIGHTS_NAME: {f"base_model.model.{name}": provenance for name, provenance in found.items()}
        }
    state = {
        name: value for name, value in unwrapped.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)
    }
    if any(tensor is not tensors.get(name) for name, tensor in state.items()):  # The model edits its state dict.
        return None
    if not isinstance(unwrapped, PreTrainedModel):
        return {SAFE_WEIGHTS_NAME: trace(lambda: state, inputs)}
    left_out = conversion_rules.names_left_out(
        unwrapped, [weight.names for weight in model.weights if len(weight.names) > 1]
    )
    state = {name: tensor for name, tensor in state.items() if name not in left_out}
    return {SAFE_WEIGHTS_NAME: trace(lambda: conversion_rules.to_hub_layout(unwrapped, dict(state)), inputs)}


def _saves_in_its_own_way(model: Any) -> bool:
    if compat.is_peft_wrapper(model) or compat.has_native_adapter(model):
        # What these save is computed from the weights' values.
        if any(config.is_prompt_learning or config.peft_type == "ADALORA" for config in model.peft_config.values()):
            return True
    elif getattr(model, "hf_quantizer", None) or {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        return True
    base = sys.modules["peft"].PeftModel if compat.is_peft_wrapper(model) else PreTrainedModel
    return isinstance(model, base) and type(model).save_pretrained is not base.save_pretrained


def _items(provenances: Mapping[str, Provenance], model: LiveModel, item: str, *, hub: bool) -> Iterator[FileEntry]:
    specs = {weight.name: weight.spec for weight in model.weights}
    for group in connected(provenances):
        sources = sorted({source for provenance in group.values() for source in provenance.sources})
        if all(provenance.region is not None for provenance in group.values()):
            for name, (spec, (source,), region) in group.items():
                assert region is not None
                yield SliceEntry(name, spec, TensorKey(item, source), region)
        elif not hub and not group.keys() & sources:  # from_pretrained takes a tensor under its live name as it is.
            yield from (SliceEntry.whole(source, specs[source], TensorKey(item, source)) for source in sources)
        else:
            outputs: dict[str, TensorSpec] = {name: provenance.spec for name, provenance in group.items()}
            yield ComputedEntry(
                outputs, tuple(TensorKey(item, source) for source in sources), functools.partial(_convert, model)
            )


def _convert(model: LiveModel, sources: dict[TensorKey, torch.Tensor]) -> dict[str, torch.Tensor]:
    unwrapped: Any = model.unwrapped()[0]
    return conversion_rules.to_hub_layout(unwrapped, {key.name: tensor for key, tensor in sources.items()})
