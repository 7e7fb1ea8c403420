"""Copies the weights that `from_pretrained` or PEFT would read from a checkpoint into another folder."""

import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from trainer_fsdp_fix.checkpoint.save.model_only import saving_model
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.storage.faults import find_fault

_WEIGHT_FILE = re.compile(
    r"((adapter_|pytorch_)?model(-\d+-of-\d+)?|non_adapter_weights)\.(safetensors|bin)(\.index\.json)?"
)


def copy_weights(checkpoint: Path, output: Path, safe_serialization: bool) -> None:
    """Check the files of the weights, and copy them. Without `safe_serialization`, write one `pytorch_model.bin`."""
    record = manifest.read_summary(checkpoint)
    files = {name: file for name, file in (record.files if record else {}).items() if _WEIGHT_FILE.fullmatch(name)}
    if not files:
        raise CheckpointError(f"{checkpoint} has no model files to copy. Call trainer.save_model(folder) instead.")
    for name, file in files.items():
        if fault := find_fault(checkpoint / name, file.digest):
            raise DamagedCheckpointError(f"{checkpoint / name} {fault.text}. Call trainer.save_model(folder) instead.")
    safetensors = [name for name in files if name.endswith(".safetensors")]
    converts = safetensors and not safe_serialization
    if not converts and output.resolve() == checkpoint.resolve():
        return
    with saving_model(output, Ranks()) as pending:
        if converts:
            weights = {key: tensor for name in safetensors for key, tensor in load_file(checkpoint / name).items()}
            torch.save(weights, pending.folder / "pytorch_model.bin")
        else:
            for name in files:
                shutil.copyfile(checkpoint / name, pending.folder / name)
