"""Lays a live model out as the files that `from_pretrained` expects, without gathering any of its tensors.

Each stored tensor is described as a region of a live one, or as a computation on several. `adapter_files` has the
part that concerns PEFT.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite, ComputedEntry, FileEntry, SliceEntry, TensorFile
from trainer_fsdp_fix.checkpoint.state.model_weights import frozen_names
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.filenames import MODEL_FILE, MODEL_INDEX
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.transformers_model import without_progress_bars
from trainer_fsdp_fix.hf.weights import adapter_files, conversion_rules
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.hf.weights.tracing import Provenance, group_by_shared_sources, trace
from trainer_fsdp_fix.messages import without_info_logs
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.activity import working_on

# Small enough that the ranks of a node share the writing of a 7B model, large enough to keep the files few.
MAX_FILE_SIZE = 4_000_000_000

_Save = Callable[[Any, Path, dict[str, Any]], None]
"""Saves a model to a folder, given the state dict to write."""
_TracedFiles = dict[str, dict[str, Provenance]]
"""The provenance of each stored tensor, by file and by name, before a large file is split."""


@dataclass(frozen=True)
class ModelFiles:
    """The weight files of one model, as `from_pretrained` or PEFT reads them."""

    files: Sequence[TensorFile] = ()
    indexes: Mapping[str, bytes] = field(default_factory=dict)
    """The contents of the index, by its path, if the weights are split into several files."""
    sources: frozenset[str] = frozenset()
    """The names of the live weights that the stored tensors are made of."""
    streamable: bool = True
    """Whether the files can be written from shards. If not, there are none here: the model has to save itself."""
    folder: str = ""
    """The subfolder that the files are in."""

    def by_other_means(self) -> "ModelFiles":
        """Return the layout for a model whose files other code writes. Only `sources` and `folder` are kept."""
        return replace(self, files=(), indexes={}, streamable=False)

    def under(self, folder: str) -> "ModelFiles":
        """Return the same files in a subfolder."""
        files = [replace(file, path=f"{folder}/{file.path}") for file in self.files]
        indexes = {f"{folder}/{path}": text for path, text in self.indexes.items()}
        return replace(self, files=files, indexes=indexes, folder=folder)

    def write_metadata(self, pending: PendingSave, model: LiveModel, dtype: torch.dtype | None, save: _Save) -> None:
        """Write what goes beside the weights, on the main rank: the index, and the config and all else from `save`."""
        if not pending.ranks.is_main:
            return
        with rendered_metadata(model, dtype, save, pending.folder) as scratch:
            folders.merge(scratch, pending.folder / self.folder)
        self.write_indexes(pending)

    def write_indexes(self, pending: PendingSave) -> None:
        """Add the index of the weight files, if they have one. Only the main rank calls it."""
        for name, text in self.indexes.items():
            pending.add_write(BytesWrite(name, text))


@contextlib.contextmanager
def rendered_metadata(model: LiveModel, dtype: torch.dtype | None, save: _Save, home: Path) -> Iterator[Path]:
    """Yield a temporary folder in `home` with all that `save` writes beside the weights.

    `save` is given an unwrapped copy of the model without data. The empty weight files that it writes are dropped.
    """
    unwrapped, tensors = model.unwrapped(dtype)
    scratch = folders.hidden(home, folders.Purpose.SCRATCH, folders.new_id())
    # PEFT looks an adapter's tensors up by name, so it needs a placeholder for each.
    state_dict = {name: torch.empty(0) for name in tensors} if model.has_adapters else {}
    try:
        with working_on("writing the config and tokenizer into", scratch), without_progress_bars(), without_info_logs():
            save(unwrapped, scratch, state_dict)
        for path in (*scratch.rglob(MODEL_FILE), *scratch.rglob(ADAPTER_SAFE_WEIGHTS_NAME)):
            path.unlink()
        yield scratch
    finally:
        folders.remove(scratch)


class SplitFiles(NamedTuple):
    """A model's weight files, and the contents of their index by its name. A single file has no index."""

    files: list[TensorFile]
    indexes: dict[str, bytes]


class _CachedTrace(NamedTuple):
    signature: object
    """All that the trace depends on. It is valid while this stays equal."""
    traced: _TracedFiles | None


class ModelFilesCache:
    """Works out the files of models, and traces a model again only when its tensors' names, types or shapes change."""

    def __init__(self) -> None:
        self._traces: dict[tuple[str, torch.dtype | None], _CachedTrace] = {}

    def of(
        self,
        model: LiveModel,
        ranks: Ranks,
        *,
        item: str = MODEL,
        dtype: torch.dtype | None = None,
        hub: bool = False,
        ignore_own_saver: bool = False,
    ) -> ModelFiles:
        """Return the files that a model is saved in. Every rank must call it.

        Args:
            model: The model, which may be sharded.
            ranks: The ranks that save it.
            item: The model's name in the checkpoint.
            dtype: The precision of the stored parameters. By default, that of the live ones.
            hub: Lay the files out exactly as `save_pretrained` does. Otherwise they suit a checkpoint: frozen weights
                get files of their own, and a tensor that one rank would have to compute keeps its live form.
            ignore_own_saver: Even if only the model's own code can save it, return what its base class would write.
        """
        traced = self._trace(model, ranks, item, dtype, ignore_own_saver)
        if traced is None:
            return ModelFiles(streamable=False)
        provenances = [provenance for in_file in traced.values() for provenance in in_file.values()]
        sources = frozenset(source for provenance in provenances for source in provenance.sources)
        if model.has_adapters and any(provenance.region is None for provenance in provenances):
            return ModelFiles(sources=sources, streamable=False)  # Only PEFT can compute an adapter's tensors.
        if model.has_adapters and any(weight.is_packed and weight.name in sources for weight in model.weights):
            return ModelFiles(sources=sources, streamable=False)  # PEFT saves a quantised layer with its scales.
        if model.has_adapters or not isinstance(model.module, PreTrainedModel):
            # The code that loads an adapter or a plain module reads no index, so these files are never split.
            files = [
                TensorFile.of(path, list(_file_entries(in_file, model, item, hub=hub)))
                for path, in_file in traced.items()
            ]
            return ModelFiles(files, sources=sources)
        entries = list(_file_entries(traced[MODEL_FILE], model, item, hub=hub))
        files, indexes = split_into_files(entries, MAX_FILE_SIZE, () if hub else frozen_names(model.weights))
        return ModelFiles(files, indexes, sources)

    def _trace(
        self, model: LiveModel, ranks: Ranks, item: str, dtype: torch.dtype | None, ignore_own_saver: bool
    ) -> _TracedFiles | None:
        """Return the cached trace if every rank's is still valid, or else a new one. Every rank must call it."""
        signature = (
            type(model.module),
            adapter_files.active_native_adapters(model.module),
            ignore_own_saver,
            [(weight.names, weight.spec) for weight in model.weights],
        )
        cached = self._traces.get((item, dtype))
        if not all(ranks.gather_counts("layout known", cached is not None and cached.signature == signature)):
            # One rank traces for all: PEFT asks the Hub whether the embeddings were resized, and answers could differ.
            traced = _trace_files(model, dtype, ignore_own_saver) if ranks.is_main else None
            self._traces[item, dtype] = _CachedTrace(signature, ranks.broadcast("origins", traced))
        return self._traces[item, dtype].traced


def split_into_files(entries: Sequence[FileEntry], limit: int, apart: Collection[str] = ()) -> SplitFiles:
    """Pack entries, in order, into one `model.safetensors` or into numbered files with an index.

    Args:
        entries: The tensors to store. An entry is never split.
        limit: The most bytes in a file, unless a single entry is larger.
        apart: Names of live weights. Entries that are made only of those share no file with the others.
    """
    kept_apart = [entry for entry in entries if _is_made_of(entry, apart)]
    others = [entry for entry in entries if not _is_made_of(entry, apart)]
    parts = _pack(others, limit) + _pack(kept_apart, limit)
    if len(parts) <= 1:
        return SplitFiles([TensorFile.of(MODEL_FILE, entries)], {})
    files = [
        TensorFile.of(f"model-{number:05d}-of-{len(parts):05d}.safetensors", part)
        for number, part in enumerate(parts, start=1)
    ]
    return SplitFiles(files, {MODEL_INDEX: _index_of(files)})


def _is_made_of(entry: FileEntry, names: Collection[str]) -> bool:
    return all(key.name in names for key in entry.sources)


def _pack(entries: Sequence[FileEntry], limit: int) -> list[list[FileEntry]]:
    """Split entries into consecutive parts, starting a new one wherever the next entry would exceed `limit` bytes."""
    parts: list[list[FileEntry]] = []
    part_size = 0
    for entry in entries:
        size = sum(spec.nbytes for spec in entry.outputs.values())
        if not parts or part_size + size > limit:
            parts.append([])
            part_size = 0
        parts[-1].append(entry)
        part_size += size
    return parts


def _index_of(files: Sequence[TensorFile]) -> bytes:
    """Return the contents of `model.safetensors.index.json`."""
    specs = [spec for file in files for spec in file.specs.values()]
    index = {
        "metadata": {
            "total_parameters": sum(spec.numel for spec in specs),
            "total_size": sum(spec.nbytes for spec in specs),
        },
        "weight_map": {name: file.path for file in files for name in file.specs},
    }
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"


def _trace_files(model: LiveModel, dtype: torch.dtype | None, ignore_own_saver: bool) -> _TracedFiles | None:
    """Trace what saving the model would write. Return `None` if that cannot be told without running its own code."""
    unwrapped, tensors = model.unwrapped(dtype)
    if not ignore_own_saver and _has_to_save_itself(unwrapped, has_adapters=model.has_adapters):
        return None
    inputs = {weight.name: tensors[weight.name] for weight in model.weights}
    if model.has_adapters:
        return adapter_files.trace_adapter_files(unwrapped, tensors, inputs)
    state = {
        name: value for name, value in unwrapped.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)
    }
    if any(tensor is not tensors.get(name) for name, tensor in state.items()):  # The model edits its state dict.
        return None
    if not isinstance(unwrapped, PreTrainedModel):
        return {MODEL_FILE: trace(lambda: state, inputs)}
    ties = [weight.names for weight in model.weights if len(weight.names) > 1]
    left_out = conversion_rules.names_left_out(unwrapped, ties)
    saved = {name: tensor for name, tensor in state.items() if name not in left_out}
    return {MODEL_FILE: trace(lambda: conversion_rules.to_hub_layout(unwrapped, dict(saved)), inputs)}


def _has_to_save_itself(model: Any, *, has_adapters: bool) -> bool:
    """Return whether a model's `save_pretrained` may write something other than what a trace finds."""
    if has_adapters:
        if adapter_files.saves_computed_values(model):
            return True
    elif getattr(model, "hf_quantizer", None) or _is_offloaded(model):
        return True
    if compat.is_peft_wrapper(model):
        return adapter_files.wrapper_overrides_save_pretrained(model)
    return isinstance(model, PreTrainedModel) and type(model).save_pretrained is not PreTrainedModel.save_pretrained


def _is_offloaded(model: Any) -> bool:
    """Return whether a `device_map` has put some of a model on the CPU or on disk."""
    return any(device in ("cpu", "disk") for device in getattr(model, "hf_device_map", {}).values())


def _file_entries(
    provenances: Mapping[str, Provenance], model: LiveModel, item: str, *, hub: bool
) -> Iterator[FileEntry]:
    """Yield the entries of one traced file: regions of live tensors where that is possible, and computations if not."""
    specs = {weight.name: weight.spec for weight in model.weights}
    for group in group_by_shared_sources(provenances):
        sources = sorted({source for provenance in group.values() for source in provenance.sources})
        if all(provenance.region is not None for provenance in group.values()):
            for name, (spec, (source,), region) in group.items():
                assert region is not None
                yield SliceEntry(name, spec, TensorKey(item, source), region)
        elif not hub and group.keys().isdisjoint(sources):
            # `from_pretrained` also accepts the live form, unless its name is one that it would convert.
            yield from (SliceEntry.whole(source, specs[source], TensorKey(item, source)) for source in sources)
        else:
            outputs: dict[str, TensorSpec] = {name: provenance.spec for name, provenance in group.items()}
            yield ComputedEntry(
                outputs, tuple(TensorKey(item, source) for source in sources), functools.partial(_convert, model)
            )


def _convert(model: LiveModel, sources: dict[TensorKey, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Compute stored tensors from whole live ones."""
    tensors = {key.name: tensor for key, tensor in sources.items()}
    return conversion_rules.to_hub_layout(model.unwrapped().module, tensors)
