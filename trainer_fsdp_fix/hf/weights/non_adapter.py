"""Gives a file of their own to weights that are trained beside a PEFT adapter, such as a projector's."""

from dataclasses import replace

import torch

from trainer_fsdp_fix.backends.base import Weight
from trainer_fsdp_fix.checkpoint.save.writes import SliceEntry, TensorFile
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.filenames import NON_ADAPTER_FILE
from trainer_fsdp_fix.hf.weights.hub_files import ModelFiles
from trainer_fsdp_fix.hf.weights.live_model import LiveModel, exported_spec
from trainer_fsdp_fix.messages import listing, warn_once
from trainer_fsdp_fix.sharding.shard import TensorKey


def with_non_adapter_file(
    model_files: ModelFiles, model: LiveModel, item: str, ranks: Ranks, dtype: torch.dtype | None = None
) -> ModelFiles:
    """Add a file for the trained weights that the adapter's files lack, if there are any, and say how to load it."""
    weights = _trained_beside(model, model_files) if model.has_adapters else []
    if not weights:
        return model_files
    if ranks.is_main:
        warn_once(
            NON_ADAPTER_FILE,
            f"These weights are trained beside the adapter, and PEFT will not load them: "
            f"{listing((weight.name for weight in weights), 4)}. They are saved in {NON_ADAPTER_FILE}, and a resume "
            "restores them. After loading the adapter yourself, call "
            f'model.load_state_dict(safetensors.torch.load_file(f"{{folder}}/{NON_ADAPTER_FILE}"), strict=False). '
            "Or list their modules in modules_to_save.",
        )
    entries = [
        SliceEntry.whole(weight.name, exported_spec(weight, dtype), TensorKey(item, weight.name)) for weight in weights
    ]
    return replace(
        model_files,
        files=[*model_files.files, TensorFile.of(NON_ADAPTER_FILE, entries)],
        sources=model_files.sources | {weight.name for weight in weights},
    )


def _trained_beside(model: LiveModel, model_files: ModelFiles) -> list[Weight]:
    """Return the trained parameters outside the adapter, and their modules' buffers, such as batch-norm statistics."""
    others = [
        weight for weight in model.weights if not (weight.name in model_files.sources or model.is_in_adapter(weight))
    ]
    modules = {weight.name.rpartition(".")[0] for weight in others if model.was_trained(weight)}
    return [w for w in others if model.was_trained(w) or (w.is_buffer and w.name.rpartition(".")[0] in modules)]
