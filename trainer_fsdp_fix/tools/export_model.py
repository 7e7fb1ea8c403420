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

from trainer_fsdp_fix.backends.replicated import PlainBackend
from trainer_fsdp_fix.checkpoint.load import migration
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.load.reader import Reader
from trainer_fsdp_fix.checkpoint.save.planner import Planner
from trainer_fsdp_fix.checkpoint.save.writer import write_files
from trainer_fsdp_fix.checkpoint.save.writes import Contents, Entry, Item, TensorFile
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.formats.external import detect as foreign_folder
from trainer_fsdp_fix.formats.external.base import Weights
from trainer_fsdp_fix.formats.filenames import NON_ADAPTER_FILE
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.hf.weights.from_config import blank_model_or_none
from trainer_fsdp_fix.hf.weights.hub_files import Layouts, split_into_files
from trainer_fsdp_fix.hf.weights.key_mapping import match
from trainer_fsdp_fix.hf.weights.live_model import LiveModel, cast_spec
from trainer_fsdp_fix.hf.weights.load_pretrained import weights_in
from trainer_fsdp_fix.messages import listing, progress
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.sharding.shard import Key, Piece
from trainer_fsdp_fix.sharding.tensors import as_bytes
from trainer_fsdp_fix.tools.inspection import Found, all_tensors

# Config, tokenizer, processor and remote code.
_DESCRIBES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.codes", "*.spm")
_IS_STATE = re.compile(r".*\.index\.json|(fsdp_safe|trainer_state|.*_results)\.json|zero_to_fp32\.py")


@dataclass(frozen=True, eq=False)
class _PieceOnDisk(Piece):
    """A whole tensor that is read from its checkpoint as it is asked for."""

    fetch: Callable[[Piece], None]

    @override
    def read(self, start: int, stop: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = torch.empty(stop - start, dtype=dtype or self.spec.dtype, device="cpu")
        self.fetch(Piece(self.key, self.spec, start, values))
        return as_bytes(values)


def stream(checkpoint: Checkpoint, tensors: Mapping[Key, StoredTensor], files: list[TensorFile], folder: Path) -> None:
    reader = Reader(checkpoint, quiet=True)
    total = sum(spec.nbytes for file in files for spec in file.specs.values())
    with progress(f"Writing {files[0].path}", total) as advance:

        def fetch(piece: Piece) -> None:
            reader.fill([piece], tensors)
            advance(piece.data.nbytes)

        pieces = {
            key: _PieceOnDisk(key, tensor.spec, 0, torch.empty(tensor.spec.shape, device="meta"), fetch)
            for key, tensor in tensors.items()
        }
        write_files(
            Planner(checkpoint.ranks).plan(Contents("export", list(pieces.values()), files), [0]),
            pieces,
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
    is_adapter = ADAPTER_CONFIG_NAME in found.shelf.sizes or any("lora_" in name for name in saved.tensors)
    _copy_description(found, base, folder)
    model = None if is_adapter else _blank(folder)
    indexes: Mapping[str, bytes] = {}
    if is_adapter:
        beside = _trained_beside_adapter(found.checkpoint, saved, folder)
        saved = _adapter_weights(found, saved, folder)
        tensors, by_file = saved.tensors | beside, dict[str, list[Item]]()
        for name, tensor in tensors.items():
            entry = Entry(posixpath.basename(name), cast_spec(tensor.spec, dtype), Key(MODEL, name))
            is_beside = name in beside or any(extent.file == NON_ADAPTER_FILE for extent in tensor.extents)
            file = NON_ADAPTER_FILE if is_beside else ADAPTER_SAFE_WEIGHTS_NAME
            by_file.setdefault(posixpath.join(posixpath.dirname(name), file), []).append(entry)
        files = [TensorFile.of(path, items) for path, items in by_file.items()]
    else:
        if model is None and not found.checkpoint.foreign:  # The public file has each name of a tied weight.
            saved = _public_weights(found) or saved
        tensors = _by_live_name(saved, model, found.checkpoint) if model else saved.tensors
        layout = None
        if model and not live_names:  # There are no weights in memory to call a class's own `save_pretrained` on.
            layout = Layouts().of(model, found.checkpoint.ranks, dtype=dtype, hub=True, ignore_own_saver=True)
        items: list[Item] = [Entry(name, cast_spec(t.spec, dtype), Key(MODEL, name)) for name, t in tensors.items()]
        if layout and layout.streamable:
            items = [
                item
                for file in layout.files
                for item in file.items
                if not isinstance(item, Entry) or item.key.name in tensors
            ]
        files, indexes = split_into_files(items, limit)
        _state_dtype(folder, items)
    stream(found.checkpoint, {Key(MODEL, name): tensor for name, tensor in tensors.items()}, files, folder)
    for name, text in indexes.items():
        (folder / name).write_bytes(text)
    return saved.source, model


def _copy_description(found: Found, base: str | None, folder: Path) -> None:
    sources = dict(found.shelf.locations)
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
    model = blank_model_or_none(folder)
    return None if model is None else LiveModel(PlainBackend(model))


def _by_live_name(saved: Weights, model: LiveModel, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Also gives the model's weights the stored types."""
    tensors, unexpected, optional = match(saved, model, Layouts().of(model, checkpoint.ranks, hub=True))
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


def _public_weights(found: Found) -> Weights | None:
    if found.is_scrambled:
        return None
    for name in foreign_folder.public_files(found.shelf)[:1]:
        shelf = found.shelf
        assert found.checkpoint
        shelf.locations |= found.checkpoint.locations  # The copies that have passed their checksums.
        with foreign_folder.reading(name, []):
            return None if name in found.bad_files else foreign_folder.read_public(shelf, name)
    return None


def _trained_beside_adapter(checkpoint: Checkpoint, saved: Weights, folder: Path) -> dict[str, StoredTensor]:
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


def _adapter_weights(found: Found, saved: Weights, folder: Path) -> Weights:
    if not (folder / ADAPTER_CONFIG_NAME).exists():
        raise CheckpointError(
            f"{found.name} holds a PEFT adapter and no {ADAPTER_CONFIG_NAME}. Give --base a folder with it."
        )
    (folder / CONFIG_NAME).unlink(missing_ok=True)  # With it, the folder would pass for a whole model.
    tensors = {re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", name): t for name, t in saved.tensors.items()}
    return _public_weights(found) or dataclasses.replace(saved, tensors=tensors)


def _state_dtype(folder: Path, items: list[Item]) -> None:
    """Make the config agree with the widest weights, and drop the prefix that FSDP2 puts on the class."""
    specs = [
        spec for item in items for spec in item.outputs.values() if spec.dtype.is_floating_point and len(spec.shape) > 1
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
