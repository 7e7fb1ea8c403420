"""Writes the model of any checkpoint in the Hub's layout, streamed from file to file."""

import dataclasses
import json
import posixpath
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import torch
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME

from trainer_fsdp_fix.backends.quantization import packed_names
from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.checkpoint.load.comparison import have_same_values
from trainer_fsdp_fix.checkpoint.load.reader import Reader
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.save.writes import FileEntry, SliceEntry, TensorFile
from trainer_fsdp_fix.checkpoint.state.model_weights import WeightMapping, pair_weights
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.formats.external import detect
from trainer_fsdp_fix.formats.external.base import StoredWeights
from trainer_fsdp_fix.formats.filenames import NON_ADAPTER_FILE
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.weights.from_config import meta_model_or_none
from trainer_fsdp_fix.hf.weights.hub_files import ModelFilesCache, split_into_files
from trainer_fsdp_fix.hf.weights.key_mapping import match
from trainer_fsdp_fix.hf.weights.live_model import LiveModel, cast_spec
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec
from trainer_fsdp_fix.tools.inspection import Found
from trainer_fsdp_fix.tools.streaming import stream

# The files of a config, tokenizer, processor or remote code. `_NOT_METADATA` has the exceptions to these patterns.
_METADATA = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.codes", "*.spm")
_NOT_METADATA = re.compile(r".*\.index\.json|(fsdp_safe|trainer_state|.*_results)\.json|zero_to_fp32\.py")
# The part of a live name that PEFT leaves out when it stores a weight of the default adapter.
_DEFAULT_ADAPTER = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")

_Tensors = Mapping[str, StoredTensor]


class ExportOptions(NamedTuple):
    """The options of the `export` command."""

    base: str | None
    """A Hub name or a folder from which to take a config and tokenizer that the checkpoint lacks."""
    dtype: torch.dtype | None
    max_file_size: int
    resumable: bool
    """Whether stock Trainer is to resume the result. It then needs the tensors under their live names."""
    merge_lora: bool = False
    """Whether to write the base model with the checkpoint's LoRA adapter merged into it."""


class WrittenModel(NamedTuple):
    """What `write_model` has done."""

    origin: str
    """The file or folder that the weights were taken from."""
    model: LiveModel | None
    """The model without data, if it is no adapter and transformers knows its config."""


def write_model(found: Found, source: CheckpointSource, folder: Path, options: ExportOptions) -> WrittenModel:
    """Write the weights, config and tokenizer of a checkpoint into `folder`."""
    saved = source.weights(MODEL)
    copy_metadata(found, None if options.base is None else metadata_folder(options.base), folder)
    if ADAPTER_CONFIG_NAME in found.file_set.sizes or any("lora_" in name for name in saved.tensors):
        return _write_adapter(found, source, folder, options.dtype)
    # A config gives the model as it is before quantising, and only the public file has all of the scales.
    public = public_weights(found) if source.has_manifest else saved
    module = None if public and _packed(public.tensors) else meta_model_or_none(folder)
    if module is not None:
        untie_as_stored(module, saved, Reader(source.files, quiet=True))
    model = None if module is None else LiveModel(ReplicatedBackend(module))
    if model is None:  # The public file has each name of a tied weight.
        saved = public or saved
    tensors = _by_live_name(saved, model, source) if model else saved.tensors
    write_weights(tensors, model, source, folder, options)
    return WrittenModel(saved.source, model)


def write_weights(
    tensors: _Tensors,
    model: LiveModel | None,
    source: CheckpointSource,
    folder: Path,
    options: ExportOptions,
    reader: Reader | None = None,
) -> None:
    """Write a whole model's files of weights, and record their type in the config that is in `folder`.

    If there is a `model`, `tensors` go by the names of its weights and have their types. `reader` is as for `stream`.
    """
    entries = _entries(tensors, model, source, options)
    files, indexes = split_into_files(entries, options.max_file_size)
    _correct_config(folder, entries, _packed(tensors))
    stream(source, _keyed(tensors), files, folder, reader)
    for name, text in indexes.items():
        (folder / name).write_bytes(text)


def _entries(
    tensors: _Tensors, model: LiveModel | None, source: CheckpointSource, options: ExportOptions
) -> list[FileEntry]:
    """Return what to store: the tensors as `save_pretrained` would convert them, or else as they are."""
    if model and not options.resumable:
        # There are no weights in memory to call a class's own `save_pretrained` on.
        model_files = ModelFilesCache().of(model, source.ranks, dtype=options.dtype, hub=True, ignore_own_saver=True)
        if model_files.streamable:
            entries = [entry for file in model_files.files for entry in file.entries]
            return [entry for entry in entries if not isinstance(entry, SliceEntry) or entry.key.name in tensors]
    return [
        SliceEntry.whole(name, spec, TensorKey(MODEL, name)) for name, spec in _cast(tensors, options.dtype).items()
    ]


def _cast(tensors: _Tensors, dtype: torch.dtype | None) -> dict[str, TensorSpec]:
    """Return each tensor's type and shape in an export to `dtype`. Quantised layers stay as they are."""
    packed = _packed(tensors)
    return {name: one.spec if name in packed else cast_spec(one.spec, dtype) for name, one in tensors.items()}


def _packed(tensors: _Tensors) -> set[str]:
    return packed_names({name: tensor.spec for name, tensor in tensors.items()})


def _write_adapter(found: Found, source: CheckpointSource, folder: Path, dtype: torch.dtype | None) -> WrittenModel:
    """Write each adapter's file, and one for the weights that were trained beside them."""
    beside = _trained_beside_adapter(source, folder)
    saved = _adapter_weights(found, source.weights(MODEL), folder)
    tensors = {**saved.tensors, **beside}
    specs = _cast(tensors, dtype)
    by_file: dict[str, list[FileEntry]] = defaultdict(list)
    for name, tensor in tensors.items():
        subfolder, stored_name = posixpath.split(name)
        is_beside = name in beside or any(extent.file == NON_ADAPTER_FILE for extent in tensor.extents)
        path = posixpath.join(subfolder, NON_ADAPTER_FILE if is_beside else ADAPTER_SAFE_WEIGHTS_NAME)
        by_file[path].append(SliceEntry.whole(stored_name, specs[name], TensorKey(MODEL, name)))
    stream(source, _keyed(tensors), [TensorFile.of(path, entries) for path, entries in by_file.items()], folder)
    return WrittenModel(saved.source, None)


def _keyed(tensors: _Tensors) -> dict[TensorKey, StoredTensor]:
    return {TensorKey(MODEL, name): tensor for name, tensor in tensors.items()}


def copy_metadata(found: Found, base: Path | None, folder: Path) -> None:
    """Copy the checkpoint's config, tokenizer and remote code, and those of `base` that it lacks."""
    paths = dict(found.file_set.paths)
    if base is not None:
        paths = {path.name: path for path in base.iterdir() if path.is_file()} | paths
    for name, path in paths.items():
        if is_metadata(name) and name not in found.bad_files:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def is_metadata(name: str) -> bool:
    """Return whether a checkpoint's file is a part of its config, tokenizer or remote code."""
    path = Path(name)
    is_in_place = "/" not in name or path.name == ADAPTER_CONFIG_NAME
    return is_in_place and any(map(path.match, _METADATA)) and not _NOT_METADATA.fullmatch(name)


def metadata_folder(base: str, revision: str | None = None) -> Path:
    """Return the folder `base`, or download all but the weights of the model of that name."""
    try:
        if (folder := Path(base).expanduser()).is_dir():
            return folder
        return Path(huggingface_hub.snapshot_download(base, revision=revision, allow_patterns=list(_METADATA)))
    except (OSError, ValueError) as error:
        raise NoCheckpointError(f"--base {base} is no folder, and the Hub does not serve it.") from error


def untie_as_stored(module: torch.nn.Module, saved: StoredWeights, reader: Reader) -> None:
    """Untie those weights of a meta model for which different values are stored, as transformers 5 does on loading.

    Flan-T5 depends on that: it has an output layer of its own, and a config that says otherwise.
    """
    if not compat.IS_V5:
        return
    for weight in ReplicatedBackend(module).weights():
        names = [name for name in weight.names if name in saved.tensors]
        for name in names[1:]:
            if not have_same_values(reader, saved.tensors[names[0]], saved.tensors[name]):
                untie(module, name)


def untie(module: torch.nn.Module, name: str) -> None:
    """Give a meta model a parameter of its own under `name`."""
    path, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(path), attribute, torch.nn.Parameter(torch.empty_like(module.get_parameter(name))))


def _by_live_name(saved: StoredWeights, model: LiveModel, source: CheckpointSource) -> _Tensors:
    """Return the stored tensors under the names that `model` has for them, and give its weights their types."""
    tensors, unexpected, optional = match(saved, model, ModelFilesCache().of(model, source.ranks, hub=True))
    required = {weight.name for weight in model.weights} - optional
    _, mismatches = pair_weights(model.weights, WeightMapping(tensors, required))
    if problems := [f"{name} is not in the model" for name in unexpected] + mismatches:
        raise CheckpointError(
            f"{saved.source} does not match the model in {CONFIG_NAME}: {listing(problems, 4, '; ')}. "
            "Give --base a folder with the config of the model that was trained."
        )
    model.weights = [
        dataclasses.replace(weight, spec=tensors[weight.name].spec) if weight.name in tensors else weight
        for weight in model.weights
    ]
    return tensors


def public_weights(found: Found) -> StoredWeights | None:
    """Return the weights in the file that `from_pretrained` would read, if that is there and good."""
    names = detect.public_files(found.file_set)
    if names and names[0] not in found.bad_files and not found.is_scrambled:
        with detect.reading(names[0], []):
            return detect.read_public(found.file_set, names[0])
    return None


def _trained_beside_adapter(source: CheckpointSource, folder: Path) -> dict[str, StoredTensor]:
    """Return the weights that have optimizer state and belong to no adapter, in whichever file they are."""
    saved = source.weights(MODEL)
    adapters = {"default", *(path.parent.name for path in folder.glob(f"*/{ADAPTER_CONFIG_NAME}"))}
    trained = {key.name for key in source.tensors if key.slot}
    return {
        name: tensor
        for name, tensor in saved.tensors.items()
        if name in trained
        and adapters.isdisjoint(name.split("."))
        and not any(extent.file.endswith(ADAPTER_SAFE_WEIGHTS_NAME) for extent in tensor.extents)
    }


def _adapter_weights(found: Found, saved: StoredWeights, folder: Path) -> StoredWeights:
    """Return an adapter's weights under the names that PEFT stores them by."""
    if not (folder / ADAPTER_CONFIG_NAME).exists():
        raise CheckpointError(
            f"{found.name} holds a PEFT adapter and no {ADAPTER_CONFIG_NAME}. Give --base a folder with it."
        )
    (folder / CONFIG_NAME).unlink(missing_ok=True)  # With it, the folder would pass for a whole model.
    tensors = {_DEFAULT_ADAPTER.sub("", name): tensor for name, tensor in saved.tensors.items()}
    return public_weights(found) or dataclasses.replace(saved, tensors=tensors)


def _correct_config(folder: Path, entries: Sequence[FileEntry], packed: Collection[str]) -> None:
    """Set the config's dtype to the widest of the unquantised weights, and drop FSDP2's prefix from the class name."""
    specs = [
        spec
        for entry in entries
        for name, spec in entry.outputs.items()
        if spec.dtype.is_floating_point and len(spec.shape) > 1 and name not in packed
    ]
    if not (specs and (folder / CONFIG_NAME).exists()):
        return
    try:
        config = dict(json.loads((folder / CONFIG_NAME).read_bytes()))
    except (ValueError, TypeError) as error:
        raise DamagedCheckpointError(f"{CONFIG_NAME} is not a config ({error}). Remove it, and pass --base.") from error
    name = str(max((spec.dtype for spec in specs), key=lambda dtype: dtype.itemsize)).removeprefix("torch.")
    for part in (config, *(value for value in config.values() if isinstance(value, dict) and "model_type" in value)):
        part.pop("torch_dtype", None)
        part["dtype"] = name
    config["architectures"] = [kind.removeprefix("FSDP") for kind in config.get("architectures") or ()] or None
    (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
