"""Adds or removes an index beside a single `model.safetensors`, for scripts that look for one to find a model."""

import contextlib
import json
from pathlib import Path

from trainer_fsdp_fix.formats import safetensors_file
from trainer_fsdp_fix.formats.filenames import MODEL_FILE, MODEL_INDEX
from trainer_fsdp_fix.storage import files


def add(folder: Path) -> None:
    """Write the index, if the folder holds such a model."""
    if (folder / MODEL_FILE).exists():
        stored = safetensors_file.read_header(folder / MODEL_FILE)
        size = sum(tensor.spec.nbytes for tensor in stored.values())
        index = {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(stored, MODEL_FILE)}
        files.write_file(folder / MODEL_INDEX, json.dumps(index, indent=2).encode())


def remove(folder: Path) -> None:
    """Delete such an index. Under ZeRO-3, a script may take a `model.safetensors` beside an index for a dummy."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
        if set(json.loads((folder / MODEL_INDEX).read_bytes())["weight_map"].values()) == {MODEL_FILE}:
            (folder / MODEL_INDEX).unlink()
