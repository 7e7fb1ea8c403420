"""torch.distributed.checkpoint, which FSDP's sharded state dicts use: `.metadata`, and chunks in `.distcp` files."""

import math
from collections import defaultdict
from typing import Any

from trainer_fsdp_fix.errors import DamagedCheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.formats import torch_save
from trainer_fsdp_fix.formats.external.base import (
    EXTRA_STATE,
    FileSet,
    StoredOptimizer,
    StoredWeights,
    extra_state_in,
    joined,
    locate_tensors,
    optimizer_in,
    require,
)
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.names import plain_name


def read_weights(file_set: FileSet, folder: str) -> StoredWeights:
    tensors, nested = {}, dict[Any, Any]()
    for (_, name, *inside), value in _items(file_set, folder).items():
        if str(name).endswith(EXTRA_STATE):  # torch has flattened any dictionaries and lists in it.
            _insert(nested, (name, *inside), value)
        elif isinstance(value, StoredTensor):
            tensors[plain_name(".".join(map(str, (name, *inside))))] = value
    return StoredWeights(folder, tensors, live_names=True, extra_state=extra_state_in(folder, nested))


def read_optimizer(file_set: FileSet, folder: str) -> StoredOptimizer:
    tree: dict[Any, Any] = {}
    for path, value in _items(file_set, folder).items():
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        is_counter = isinstance(value, StoredTensor) and not value.spec.shape
        branch[path[-1]] = value.extents[0].place.value if is_counter else value
    state, groups = tree["optimizer"].get("state", {}), tree["optimizer"]["param_groups"]
    groups = [groups[index] for index in sorted(groups)] if isinstance(groups, dict) else groups
    state = {int(key) if str(key).isdigit() else key: slots for key, slots in state.items()}
    return optimizer_in(folder, {"state": state, "param_groups": groups})


def _insert(tree: Any, path: tuple[Any, ...], value: Any) -> None:
    """Put a value into nested containers, making them as needed. A number in the path is an index into a list."""
    for key, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(tree, list):
            tree.extend([None] * (key + 1 - len(tree)))
        if following is None:
            tree[key] = value
        elif (tree[key] if isinstance(tree, list) else tree.get(key)) is None:
            tree[key] = [] if isinstance(following, int) else {}
        tree = tree[key]


def _items(file_set: FileSet, folder: str) -> dict[tuple[Any, ...], Any]:
    """Each item by its path in the state dict that was saved."""
    if not file_set.sizes.get(f"{folder}/.metadata"):
        empty = sum(path.startswith(f"{folder}/") and not size for path, size in file_set.sizes.items())
        also = f", and {empty} of its files are empty, as those of replicas are" if empty else ""
        raise DamagedCheckpointError(
            f"{folder}/.metadata is missing{also}. Only the main node writes it: that node's folder is needed too."
        )
    metadata = file_set.read(torch_save.read_pickle, [(f"{folder}/.metadata",)])[0].state
    chunks = [(index.state, place.state) for index, place in metadata["storage_data"].items()]
    if any(place.get("transform_descriptors") for _, place in chunks):
        raise UnsupportedSetupError(f"{folder} is compressed. Save it again without stream extensions.")
    requests = [(f"{folder}/{place['relative_path']}", place["offset"], place["length"]) for _, place in chunks]
    require(file_set, sorted({request[0] for request in requests}))
    parts = defaultdict(list)
    for (index, _), request, value in zip(chunks, requests, file_set.read(torch_save.read, requests), strict=True):
        parts[index["fqn"]].append((index.get("offset"), request[0], value))
    items = {}
    for name, description in metadata["state_dict_metadata"].items():
        is_tensor = description.name.endswith("TensorStorageMetadata")
        path = (metadata.get("planner_data") or {}).get(name) or name.split(".", 1)
        items[tuple(path)] = _tensor(name, description.state["size"], parts[name]) if is_tensor else parts[name][0][2]
        if not is_tensor and EXTRA_STATE in name:
            items[tuple(path)] = locate_tensors(parts[name][0][1], parts[name][0][2])
    return items


def _tensor(name: str, shape: tuple[int, ...], chunks: list[Any]) -> StoredTensor:
    if any(any(corner[1:]) or (chunk.spec.numel and chunk.spec.shape[1:] != shape[1:]) for corner, _, chunk in chunks):
        raise UnsupportedSetupError(
            f"{name} is cut along another dimension than the first, as tensor parallelism does."
        )
    row = math.prod(shape[1:])
    parts = [(sum(corner[:1]) * row, chunk.spec.numel, path, chunk, 0) for corner, path, chunk in chunks]
    return joined(name, shape, parts, chunks[0][2].spec.dtype)
