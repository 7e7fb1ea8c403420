"""`export`: a model in the Hub's layout from any checkpoint, streamed from file to file."""

import dataclasses
import json
import posixpath
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import torch
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME
from typing_extensions import override

from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.checkpoint.load import migration
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.load.reader import Reader
from trainer_fsdp_fix.checkpoint.save.planner import Planner
from trainer_fsdp_fix.checkpoint.save.writer import write_files
from trainer_fsdp_fix.checkpoint.save.writes import FileEntry, SliceEntry, TensorFile, TensorWrite
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.formats.external import detect as detect
from trainer_fsdp_fix.formats.external.base import StoredWeights
from trainer_fsdp_fix.formats.filenames import NON_ADAPTER_FILE
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.hf.weights.from_config import meta_model_or_none
from trainer_fsdp_fix.hf.weights.hub_files import ModelFilesCache, split_into_files
from trainer_fsdp_fix.hf.weights.key_mapping import match
from trainer_fsdp_fix.hf.weights.live_model import LiveModel, cast_spec
from trainer_fsdp_fix.hf.weights.load_pretrained import weights_in
from trainer_fsdp_fix.messages import listing, progress
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.sharding.tensors import as_bytes
from trainer_fsdp_fix.tools.inspection import Found, all_tensors

# Config, tokenizer, processor and remote code.
_DESCRIBES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.codes", "*.spm")
_IS_STATE = re.compile(r".*\.index\.json|(fsdp_safe|trainer_state|.*_results)\.json|zero_to_fp32\.py")


@dataclass(frozen=True, eq=False)
class _ShardOnDisk(LocalShard):
    """A whole tensor that is read from its checkpoint as it is asked for."""

    fetch: Callable[[LocalShard], None]

    @override
    def read(self, part: Region, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = torch.empty(part.numel, dtype=dtype or self.spec.dtype, device="cpu")
        self.fetch(LocalShard(self.key, self.spec, part, values))
        return as_bytes(values)


def stream(
    checkpoint: Checkpoint, tensors: Mapping[TensorKey, StoredTensor], files: list[TensorFile], folder: Path
) -> None:
    reader = Reader(checkpoint, quiet=True)
    total = sum(spec.nbytes for file in files for spec in file.specs.values())
    with progress(f"Writing {files[0].path}", total) as advance:

        def fetch(shard: LocalShard) -> None:
            reader.fill([shard], tensors)
            advance(shard.data.nbytes)

        shards = {
            key: _ShardOnDisk(
                key, tensor.spec, Region.whole(tensor.spec.numel), torch.empty(tensor.spec.shape, device="meta"), fetch
            )
            for key, tensor in tensors.items()
        }
        write_files(
            Planner(checkpoint.ranks).plan(TensorWrite("export", list(shards.values()), files), [0]),
            shards,
            folder,
            checkpoint.ranks,
        )


def write_model(
    found: Found, folder: Path, *, base: str | None, dtype: torch.dtype | None, limit: int, live_names: bool
) -> tuple[str, LiveModel | None]:
    """Returns where the weights came from, and the model without data if its config is one that transformers knows."""
    if not found.can_read(MODEL):
        raise DamagedCheckpointError(
            f"{found.name} has no whole weights, so nothing can be rescued from it: {listing(found.problems, 4, ' ')} "
            "Use an earlier checkpoint."
        )
    assert found.checkpoint
    migration.migrate(found.checkpoint)
    saved = weights_in(found.checkpoint)
    is_adapter = ADAPTER_CONFIG_NAME in found.file_set.sizes or any("lora_" in name for name in saved.tensors)
    _copy_description(found, base, folder)
    model = None if is_adapter else _blank(folder)
    indexes: Mapping[str, bytes] = {}
    if is_adapter:
        beside = _trained_beside_adapter(found.checkpoint, saved, folder)
        saved = _adapter_weights(found, saved, folder)
        tensors, by_file = saved.tensors | beside, dict[str, list[FileEntry]]()
        for name, tensor in tensors.items():
            entry = SliceEntry.whole(posixpath.basename(name), cast_spec(tensor.spec, dtype), TensorKey(MODEL, name))
            is_beside = name in beside or any(extent.file == NON_ADAPTER_FILE for extent in tensor.extents)
            file = NON_ADAPTER_FILE if is_beside else ADAPTER_SAFE_WEIGHTS_NAME
            by_file.setdefault(posixpath.join(posixpath.dirname(name), file), []).append(entry)
        files = [TensorFile.of(path, entries) for path, entries in by_file.items()]
    else:
        if model is None and not found.checkpoint.external:  # The public file has each name of a tied weight.
            saved = _public_weights(found) or saved
        tensors = _by_live_name(saved, model, found.checkpoint) if model else saved.tensors
        model_files = None
        if model and not live_names:  # There are no weights in memory to call a class's own `save_pretrained` on.
            model_files = ModelFilesCache().of(
                model, found.checkpoint.ranks, dtype=dtype, hub=True, ignore_own_saver=True
            )
        entries: list[FileEntry] = [
            SliceEntry.whole(name, cast_spec(t.spec, dtype), TensorKey(MODEL, name)) for name, t in tensors.items()
        ]
        if model_files and model_files.streamable:
            entries = [
                entry
                for file in model_files.files
                for entry in file.entries
                if not isinstance(entry, SliceEntry) or entry.key.name in tensors
            ]
        files, indexes = split_into_files(entries, limit)
        _state_dtype(folder, entries)
    stream(found.checkpoint, {TensorKey(MODEL, name): tensor for name, tensor in tensors.items()}, files, folder)
    for name, text in indexes.items():
        (folder / name).write_bytes(text)
    return saved.source, model


def _copy_description(found: Found, base: str | None, folder: Path) -> None:
    sources = dict(found.file_set.paths)
    if base is not None:
        root = Path(base).expanduser()
        try:
            root = (
                root
                if root.is_dir()
                else Path(huggingface_hub.snapshot_download(base, allow_patterns=list(_DESCRIBES)))
            )
        except (OSError, ValueError) as error:
            raise NoCheckpointError(f"--base {base} is no folder, and the Hub does not serve it.") from error
        sources = {path.name: path for path in root.iterdir() if path.is_file()} | sources
    for name, path in sources.items():
        is_wanted = ("/" not in name or path.name == ADAPTER_CONFIG_NAME) and any(map(path.match, _DESCRIBES))
        if is_wanted and not _IS_STATE.fullmatch(name) and name not in found.bad_files:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def _blank(folder: Path) -> LiveModel | None:
    """Without a model, the names stay as they are."""
    model = meta_model_or_none(folder)
    return None if model is None else LiveModel(ReplicatedBackend(model))


def _by_live_name(saved: StoredWeights, model: LiveModel, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Also gives the model's weights the stored types."""
    tensors, unexpected, optional = match(saved, model, ModelFilesCache().of(model, checkpoint.ranks, hub=True))
    problems = [f"{name} is not in the model" for name in unexpected]
    for weight in model.weights:
        if weight.name not in tensors:
            problems += [] if weight.name in optional else [f"{weight.name} is not in the checkpoint"]
        elif (shape := tensors[weight.name].spec.shape) != weight.spec.shape:
            problems.append(
                f"{weight.name} is {list(shape)} in the checkpoint and {list(weight.spec.shape)} in the model"
            )
    if problems:
        raise CheckpointError(
            f"{saved.source} does not match the model in {CONFIG_NAME}: {listing(problems, 4, '; ')}. "
            "Give --base a folder with the config of the model that was trained."
        )
    model.weights = [
        dataclasses.replace(w, spec=tensors[w.name].spec) if w.name in tensors else w for w in model.weights
    ]
    return tensors


def _public_weights(found: Found) -> StoredWeights | None:
    if found.is_scrambled:
        return None
    for name in detect.public_files(found.file_set)[:1]:
        file_set = found.file_set
        assert found.checkpoint
        file_set.paths |= found.checkpoint.paths  # The copies that have passed their checksums.
        with detect.reading(name, []):
            return None if name in found.bad_files else detect.read_public(file_set, name)
    return None


def _trained_beside_adapter(checkpoint: Checkpoint, saved: StoredWeights, folder: Path) -> dict[str, StoredTensor]:
    """For checkpoints that have no file of such weights, their optimizer state gives them away."""
    adapters = {"default", *(path.parent.name for path in folder.glob(f"*/{ADAPTER_CONFIG_NAME}"))}
    trained = {key.name for key in all_tensors(checkpoint) if key.slot}
    return {
        name: tensor
        for name, tensor in saved.tensors.items()
        if name in trained
        and adapters.isdisjoint(name.split("."))
        and not any(extent.file.endswith(ADAPTER_SAFE_WEIGHTS_NAME) for extent in tensor.extents)
    }


def _adapter_weights(found: Found, saved: StoredWeights, folder: Path) -> StoredWeights:
    if not (folder / ADAPTER_CONFIG_NAME).exists():
        raise CheckpointError(
            f"{found.name} holds a PEFT adapter and no {ADAPTER_CONFIG_NAME}. Give --base a folder with it."
        )
    (folder / CONFIG_NAME).unlink(missing_ok=True)  # With it, the folder would pass for a whole model.
    tensors = {re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", name): t for name, t in saved.tensors.items()}
    return _public_weights(found) or dataclasses.replace(saved, tensors=tensors)


def _state_dtype(folder: Path, entries: list[FileEntry]) -> None:
    """Make the config agree with the widest weights, and drop the prefix that FSDP2 puts on the class."""
    specs = [
        spec
        for entry in entries
        for spec in entry.outputs.values()
        if spec.dtype.is_floating_point and len(spec.shape) > 1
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
