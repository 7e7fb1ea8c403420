"""Reads a checkpoint's LoRA adapter, and refuses the adapters that no merge can reproduce."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.state.frozen_base import SavedFingerprints
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats.filenames import ADAPTER_CONFIG, NON_ADAPTER_FILE, base_fingerprints
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.hf.weights.adapter_files import HARMLESS_INITIALISATIONS
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.tools.export_model import public_weights
from trainer_fsdp_fix.tools.inspection import Found

KEEP_THE_ADAPTER = "Export without --merge-lora, and load the adapter with PEFT."

# The settings that a merge is known to honour, or that do not affect it. Any other must be off or at its default,
# because PEFT keeps gaining variants of LoRA, and some of them are not a change to the weights.
_KNOWN_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"),
    *("bias", "lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("inference_mode", "lora_dropout", "init_lora_weights", "eva_config"),
}
# Finds the adapter's name in a live name. PEFT's own files leave it out.
_ADAPTER_IN_NAME = re.compile(r"\.lora_(?:embedding_)?A\.(?!weight$)([^.]+)")
_WRAPPER_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter in a checkpoint."""

    name: str
    settings: dict[str, Any]
    """The content of `adapter_config.json`."""
    tensors: dict[str, StoredTensor]
    """All that the checkpoint has of the model, by `short_name`. That may include weights of the base model."""
    origin: str
    """The file or folder that the tensors are in."""
    fingerprints: SavedFingerprints | None


def read_adapter(found: Found, source: CheckpointSource) -> Adapter:
    """Return the only adapter of a checkpoint.

    Raises:
        CheckpointError: If there is no adapter, more than one, or one that cannot be merged.
    """
    saved = source.weights(MODEL)
    # DeepSpeed's and FSDP's own files are the more precise, but may lack frozen weights that PEFT's file has.
    public = None if source.has_manifest else public_weights(found)
    tensors = {**(public.tensors if public else {}), **saved.tensors}
    config_files = [path for path in {*found.file_set.paths, *found.bad_files} if Path(path).name == ADAPTER_CONFIG]
    if not config_files and not any(".lora_" in name for name in tensors):
        raise CheckpointError(f"{found.name} holds no PEFT adapter to merge. Leave out --merge-lora.")
    names = {match[1] for name in tensors if (match := _ADAPTER_IN_NAME.search(name))}
    if len(names) > 1 or len(config_files) > 1:
        all_names = names if len(names) > 1 else {Path(path).parent.name or "default" for path in config_files}
        raise CheckpointError(
            f"{found.name} holds several adapters ({listing(sorted(all_names))}), and does not say which to merge. "
            f"Copy the adapter_config.json and adapter_model.safetensors of one, and any {NON_ADAPTER_FILE}, "
            "into a new folder, and export that."
        )
    settings = _read_settings(found, config_files[0] if config_files else None)
    _check_settings(settings)
    adapter_name = names.pop() if names else "default"
    by_short_name = {short_name(name, adapter_name): tensor for name, tensor in tensors.items()}
    return Adapter(adapter_name, settings, by_short_name, saved.source, _read_fingerprints(found))


def short_name(name: str, adapter: str) -> str:
    """Return one spelling for a tensor's name in a `PeftModel`, after `add_adapter`, and in PEFT's files.

    `base_model.model.q_proj.lora_A.default.weight` becomes `q_proj.lora_A.weight`, and
    `lm_head.modules_to_save.default.weight` becomes `lm_head.weight`.
    """
    name = name.removeprefix(_WRAPPER_PREFIX)
    name = re.sub(rf"\.(lora_\w+|modules_to_save|trainable_tokens_delta)\.{re.escape(adapter)}(?=\.|$)", r".\1", name)
    return name.replace(".modules_to_save.", ".").replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def _read_settings(found: Found, file: str | None) -> dict[str, Any]:
    if file is None:
        raise CheckpointError(
            f"{found.name} holds a PEFT adapter and no {ADAPTER_CONFIG}. Call save_pretrained on the run's "
            "LoraConfig, with the checkpoint's folder."
        )
    path = _good_file(found, file)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DamagedCheckpointError(f"{path} is not a config ({error}). Take it from another checkpoint.") from error


def _read_fingerprints(found: Found) -> SavedFingerprints | None:
    file = base_fingerprints(MODEL)
    if file not in found.file_set.paths and file not in found.bad_files:
        return None
    try:
        return SavedFingerprints(_good_file(found, file).read_bytes())
    except (ValueError, TypeError, KeyError) as error:
        raise DamagedCheckpointError(f"{file} cannot be read ({error!r}). Take it from another checkpoint.") from error


def _good_file(found: Found, file: str) -> Path:
    if file in found.bad_files:
        raise DamagedCheckpointError(
            f"{file} of {found.name} is missing or has changed, and the merge depends on it. "
            "If that was meant, run trainer-fsdp-fix verify --accept-edits first."
        )
    return found.file_set.paths[file]


def _check_settings(settings: dict[str, Any]) -> None:
    import peft

    if (kind := settings.get("peft_type")) != "LORA":
        raise CheckpointError(f"the adapter is of the type {kind}, and only LORA can be merged. {KEEP_THE_ADAPTER}")
    if (initialisation := settings.get("init_lora_weights", True)) not in HARMLESS_INITIALISATIONS:
        raise CheckpointError(
            f"the adapter has init_lora_weights={initialisation!r}, which may have changed the base model's weights "
            "before training. Save it with PEFT's path_initial_model_for_weight_conversion, which makes it a plain "
            f"LoRA. Or give --base the changed model, and set init_lora_weights to true in {ADAPTER_CONFIG}."
        )
    defaults = peft.LoraConfig().to_dict()
    others = [key for key, value in settings.items() if key not in _KNOWN_SETTINGS and value]
    if unsupported := [key for key in others if settings[key] != defaults.get(key)]:
        raise CheckpointError(
            f"the adapter sets {listing(unsupported)}, which --merge-lora cannot reproduce. {KEEP_THE_ADAPTER}"
        )


def lora_config(adapter: Adapter) -> Any:
    """Return a `LoraConfig` that builds the adapter's layers, and needs no data to initialise them."""
    import peft

    known = peft.LoraConfig().to_dict().keys() & _KNOWN_SETTINGS
    settings = {key: value for key, value in adapter.settings.items() if key in known}
    settings.update(init_lora_weights=True, eva_config=None)
    return peft.LoraConfig(**settings)
