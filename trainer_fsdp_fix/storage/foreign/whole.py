"""Files of whole tensors: a pretrained model, a PEFT adapter, FSDP's full state dict, and one process's optimizer."""

import json
from pathlib import Path

from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.storage import tensor_files, torch_files
from trainer_fsdp_fix.storage.foreign.base import (
    Optimizer,
    Shelf,
    Weights,
    optimizer_in,
    plain_name,
    read_one,
    require,
    stored,
)

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def read_weights(shelf: Shelf, name: str) -> Weights:
    """`name` is a file of weights, or an index of several."""
    paths = [name]
    if name.endswith(".index.json"):
        paths = read_one(shelf, files_in_index, name)
    elif name in ADAPTER_FILES:  # Each further adapter has a folder.
        paths += [path for path in shelf.sizes if path.partition("/")[2] == name]
    require(shelf, paths)
    reader = tensor_files.read_header if paths[0].endswith(".safetensors") else torch_files.read
    tensors = {}
    for path, content in zip(paths, shelf.read(reader, [(path,) for path in paths]), strict=True):
        folder = path.removesuffix(name) if name in ADAPTER_FILES else ""
        for key, value in content.items():
            if not key.endswith("_extra_state"):
                tensors[folder + plain_name(key)] = stored(path, key, value)
    if not tensors:
        raise DamagedCheckpointError(f"{name} holds no tensor.")
    return Weights(name, tensors, live_names="_fsdp" in name)


def read_optimizer(shelf: Shelf, name: str) -> Optimizer:
    return optimizer_in(name, read_one(shelf, torch_files.read, name))


def files_in_index(path: Path) -> list[str]:
    try:
        return sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedCheckpointError(f"{path} is not an index of weights ({error!r})") from error
