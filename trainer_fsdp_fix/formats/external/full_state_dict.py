"""Reads files of whole tensors: a pretrained model, a PEFT adapter, FSDP's full state dict, or an optimizer's."""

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
    read_each,
    read_one,
    whole_tensor,
)
from trainer_fsdp_fix.formats.filenames import ADAPTER_FILES, NON_ADAPTER_FILE
from trainer_fsdp_fix.sharding.names import plain_name


def read_weights(file_set: FileSet, name: str) -> StoredWeights:
    """Locate the weights in the file `name`, or in the files that it lists if it is an index.

    The tensors of a further PEFT adapter get its folder before their names, as in `second/<name>`.
    """
    paths = _weight_files(file_set, name)
    reader = safetensors_file.read_header if paths[0].endswith(".safetensors") else torch_save.read
    tensors, extra_state = {}, dict[str, Any]()
    for path, content in zip(paths, read_each(file_set, reader, paths), strict=True):
        folder = path.removesuffix(name) if name in ADAPTER_FILES and path.endswith(name) else ""
        for key, value in content.items():
            if not key.endswith(EXTRA_STATE):
                tensors[folder + plain_name(key)] = whole_tensor(path, key, value)
        extra_state |= extra_state_in(path, content)
    if not tensors:
        raise DamagedCheckpointError(f"{name} holds no tensor.")
    return StoredWeights(name, tensors, live_names="_fsdp" in name, extra_state=extra_state)


def read_optimizer(file_set: FileSet, name: str) -> StoredOptimizer:
    """Locate the state in a file that holds an optimizer's whole state dict."""
    return optimizer_in(name, read_one(file_set, torch_save.read, name))


def files_in_index(path: Path) -> list[str]:
    """Return the files that an index of weights, such as `model.safetensors.index.json`, lists."""
    try:
        return sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedCheckpointError(f"{path} is not an index of weights ({error!r})") from error


def _weight_files(file_set: FileSet, name: str) -> list[str]:
    if name.endswith(".index.json"):
        return read_one(file_set, files_in_index, name)
    paths = [name]
    if name in ADAPTER_FILES:
        # PEFT saves each further adapter under the same name, in a folder of its own.
        paths += [path for path in file_set.sizes if path.partition("/")[2] == name]
        if name.endswith(".safetensors") and NON_ADAPTER_FILE in file_set.sizes:
            paths.append(NON_ADAPTER_FILE)
    return paths
