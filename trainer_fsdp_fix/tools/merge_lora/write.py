"""Writes the merged model: its config, tokenizer and weights."""

import copy
import dataclasses
import importlib.util
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats.filenames import ADAPTER_CONFIG, CONFIG
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.tools.export_model import ExportOptions, WrittenModel, copy_metadata, untie, write_weights
from trainer_fsdp_fix.tools.inspection import Found
from trainer_fsdp_fix.tools.merge_lora import layers
from trainer_fsdp_fix.tools.merge_lora.adapter import KEEP_THE_ADAPTER, read_adapter
from trainer_fsdp_fix.tools.merge_lora.base import Base, open_base, rebuilt, trained_model, weights_for
from trainer_fsdp_fix.tools.merge_lora.sources import find_values

_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
# A tokenizer need not save these. The base's copies would then override the tokenizer that the checkpoint has.
_TOKENIZER_OVERRIDES = (_TOKENIZER, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


def write_merged_model(found: Found, source: CheckpointSource, folder: Path, options: ExportOptions) -> WrittenModel:
    """Write the base model of a checkpoint's LoRA adapter into `folder`, with the adapter merged into it.

    Besides the checkpoint's tensors for it, memory holds one layer at a time.

    Raises:
        CheckpointError: If the result would not compute what the trained model did. `folder` is then incomplete.
    """
    if options.resumable:
        raise CheckpointError(
            "a merged model cannot be resumed, since the optimizer's state is the adapter's. "
            "Leave out --resumable or --merge-lora."
        )
    if importlib.util.find_spec("peft") is None:
        raise CheckpointError("--merge-lora needs peft, which is not installed. Run: pip install peft")
    adapter = read_adapter(found, source)
    base = open_base(options.base, adapter, source.files)
    _copy_all_but_the_adapter_config(found, base, folder)

    trained = trained_model(folder, adapter, base)
    _check_vocabulary(trained, base, folder)
    merged = rebuilt(trained)
    base_tensors = weights_for(trained, base)
    in_base = {t: base_tensors[name] for name, t in trained.state_dict(keep_vars=True).items() if name in base_tensors}
    recipes = layers.add_adapter(trained, adapter)
    needed = {name for recipe in recipes.values() for name in layers.inputs_of(trained, recipe)}
    values = find_values(trained, needed, adapter, base, in_base)

    model = LiveModel(ReplicatedBackend(_tied_like(recipes, merged, base_tensors)))
    tensors, main_dtype = {}, _main_dtype(base_tensors)
    for index, weight in enumerate(model.weights):
        if recipes[weight.name].start not in values:
            continue
        # What was trained in fp32 beside a 16-bit base gets the base's type.
        dtype = base_tensors[weight.name].spec.dtype if weight.name in base_tensors else main_dtype
        tensors[weight.name] = layers.computed(trained, recipes[weight.name], values, options.dtype or dtype)
        spec = tensors[weight.name].spec
        model.weights[index] = dataclasses.replace(
            weight, spec=spec if weight.is_buffer else spec._replace(dtype=dtype)
        )
    _write_config(model.module, folder)
    write_weights(tensors, model, source, folder, options, base.reader)
    return WrittenModel(adapter.origin, model)


def _copy_all_but_the_adapter_config(found: Found, base: Base, folder: Path) -> None:
    """Copy the config and tokenizer, but not the adapter's config: `from_pretrained` would then look for an adapter."""
    if bad := sorted(file for file in found.bad_files if "token" in file or file == CONFIG):
        raise DamagedCheckpointError(
            f"{listing(bad)} of {found.name} is missing or has changed, and the base's may not be the same. "
            "If that was meant, run trainer-fsdp-fix verify --accept-edits first."
        )
    copy_metadata(found, base.folder, folder)
    for path in list(folder.rglob(ADAPTER_CONFIG)):
        path.unlink()
        if path.parent != folder:
            path.parent.rmdir()
    if _TOKENIZER_CONFIG in found.file_set.paths:
        for file in _TOKENIZER_OVERRIDES:
            if file not in found.file_set.paths:
                (folder / file).unlink(missing_ok=True)


def _check_vocabulary(model: Any, base: Base, folder: Path) -> None:
    """Raise if the run added tokens, and the checkpoint lacks the embeddings that it must have added for them."""
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    if size is None or not (folder / _TOKENIZER).exists() or not (base.folder / _TOKENIZER).exists():
        return
    if max(_added_token_ids(folder) - _added_token_ids(base.folder), default=0) >= size:
        raise CheckpointError(
            f"the checkpoint's tokenizer has tokens beyond the {size} embeddings of {base.name}, and the checkpoint "
            "has no resized embeddings. Save the adapter with save_embedding_layers=True, or give --base the resized "
            "model."
        )


def _added_token_ids(folder: Path) -> set[int]:
    try:
        return {token["id"] for token in json.loads((folder / _TOKENIZER).read_bytes())["added_tokens"]}
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(f"{_TOKENIZER} cannot be read ({error!r}). Restore it, or remove it.") from error


def _tied_like(recipes: Mapping[str, layers.Recipe], model: Any, base_tensors: Mapping[str, StoredTensor]) -> Any:
    """Return the meta model `model`, or one with another config, in which only weights with one recipe are tied."""
    if _wrong_ties(model, recipes) and not model.config.is_encoder_decoder:
        # In T5 and its relatives, this setting also decides whether the decoder's output is scaled.
        config = copy.deepcopy(model.config)
        config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
        model = rebuilt(model, config)
    for first, *others in _wrong_ties(model, recipes):
        for name in others:
            if base_tensors.get(name) is not base_tensors.get(first):  # `weights_for` found them to differ.
                untie(model, name)
    if wrong := _wrong_ties(model, recipes):
        raise CheckpointError(
            f"the adapter makes {listing(wrong[0])} differ, and {type(model).__name__} cannot be told to untie them. "
            f"{KEEP_THE_ADAPTER}"
        )
    return model


def _wrong_ties(model: Any, recipes: Mapping[str, layers.Recipe]) -> list[tuple[str, ...]]:
    """Return the names of each weight that `model` ties although they are to get different values."""
    ties = [weight.names for weight in ReplicatedBackend(model).weights()]
    return [names for names in ties if len({recipes[name] for name in names}) > 1]


def _main_dtype(tensors: Mapping[str, StoredTensor]) -> torch.dtype:
    """Return the type that most elements of a model have."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        counts[tensor.spec.dtype] += tensor.spec.numel
    return max(counts, key=counts.__getitem__, default=torch.float32)


def _write_config(model: Any, folder: Path) -> None:
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if not model.can_generate():
        (folder / "generation_config.json").unlink(missing_ok=True)
