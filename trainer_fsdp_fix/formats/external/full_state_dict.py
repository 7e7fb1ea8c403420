"""Files of whole tensors: a pretrained model, a PEFT adapter, FSDP's full state dict, and one process's optimizer."""

import json
from pathlib import Path
from typing import Any

from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.formats import safetensors_file, torch_save
from trainer_fsdp_fix.formats.external.base import (
    EXTRA_STATE,
    FileSet,
    StoredOptimizer,
    StoredWeights,
    extra_state_in,
    optimizer_in,
    read_one,
    require,
    stored,
)
from trainer_fsdp_fix.formats.filenames import ADAPTER_FILES, NON_ADAPTER_FILE
from trainer_fsdp_fix.sharding.names import plain_name


def read_weights(file_set: FileSet, name: str) -> StoredWeights:
    """`name` is a file of weights, or an index of several."""
    paths = [name]
    if name.endswith(".index.json"):
        paths = read_one(file_set, files_in_index, name)
    elif name in ADAPTER_FILES:  # Each further adapter has a folder.
        paths += [path for path in file_set.sizes if path.partition("/")[2] == name]
        if name.endswith(".safetensors") and NON_ADAPTER_FILE in file_set.sizes:
            paths.append(NON_ADAPTER_FILE)
    require(file_set, paths)
    reader = safetensors_file.read_header if paths[0].endswith(".safetensors") else torch_save.read
    tensors, extra_state = {}, dict[str, Any]()
    for path, content in zip(paths, file_set.read(reader, [(path,) for path in paths]), strict=True):
        folder = path.removesuffix(name) if name in ADAPTER_FILES and path.endswith(name) else ""
        for key, value in content.items():
            if not key.endswith(EXTRA_STATE):
                tensors[folder + plain_name(key)] = stored(path, key, value)
        extra_state |= extra_state_in(path, content)
    if not tensors:
        raise DamagedCheckpointError(f"{name} holds no tensor.")
    return StoredWeights(name, tensors, live_names="_fsdp" in name, extra_state=extra_state)


def read_optimizer(file_set: FileSet, name: str) -> StoredOptimizer:
    return optimizer_in(name, read_one(file_set, torch_save.read, name))


def files_in_index(path: Path) -> list[str]:
    try:
        return sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedCheckpointError(f"{path} is not an index of weights ({error!r})") from error
