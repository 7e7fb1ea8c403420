"""Reads folders of torch.distributed.checkpoint, which FSDP's sharded state dicts use.

The `.distcp` files hold chunks, each written by `torch.save`. The pickle `.metadata` says where each chunk lies, and
which part of which entry of the state dict it is.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from trainer_fsdp_fix.errors import DamagedCheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.formats import torch_save
from trainer_fsdp_fix.formats.external.base import (
    EXTRA_STATE,
    FileSet,
    StoredOptimizer,
    StoredPart,
    StoredWeights,
    extra_state_in,
    join_parts,
    locate_tensors,
    optimizer_in,
    read_one,
    require_files,
)
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.names import plain_name
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorSpec

_Keys = tuple[Any, ...]
"""The keys that lead to a value in a nested state dict. An integer is an index into a list."""


class _Chunk(NamedTuple):
    """A box of a tensor, or a whole object of another type."""

    path: str
    value: Any
    """What `torch_save.read` returned for it."""
    corner: tuple[int, ...]
    """The index of the box's first element in the whole tensor."""


def read_weights(file_set: FileSet, folder: str) -> StoredWeights:
    """Locate the weights in a folder that holds `{"model": state_dict}`."""
    tensors = {}
    extra_state: dict[str, Any] = {}
    for (_, name, *inner_keys), value in _read_entries(file_set, folder).items():
        if str(name).endswith(EXTRA_STATE):  # torch has flattened any dictionaries and lists in it.
            _insert(extra_state, (name, *inner_keys), value)
        elif isinstance(value, StoredTensor):
            tensors[plain_name(".".join(map(str, (name, *inner_keys))))] = value
    return StoredWeights(folder, tensors, live_names=True, extra_state=extra_state_in(folder, extra_state))


def read_optimizer(file_set: FileSet, folder: str) -> StoredOptimizer:
    """Locate the state in a folder that holds `{"optimizer": state_dict}`."""
    tree: dict[str, Any] = {}
    for keys, value in _read_entries(file_set, folder).items():
        is_scalar = isinstance(value, StoredTensor) and not value.spec.shape
        _insert(tree, keys, value.extents[0].place.value if is_scalar else value)
    saved = tree["optimizer"]
    # torch has turned the indices of parameters into strings.
    state = {int(key) if str(key).isdigit() else key: slots for key, slots in saved.get("state", {}).items()}
    return optimizer_in(folder, {"state": state, "param_groups": saved["param_groups"]})


def _insert(tree: Any, keys: _Keys, value: Any) -> None:
    """Put a value into nested dictionaries and lists, making them as needed."""
    key, *inner_keys = keys
    if isinstance(tree, list):
        tree.extend([None] * (key + 1 - len(tree)))
    else:
        tree.setdefault(key, None)
    if not inner_keys:
        tree[key] = value
        return
    if tree[key] is None:
        tree[key] = [] if isinstance(inner_keys[0], int) else {}
    _insert(tree[key], tuple(inner_keys), value)


def _read_entries(file_set: FileSet, folder: str) -> dict[_Keys, Any]:
    """Return the entries of the state dict that was saved, with a `StoredTensor` for each tensor."""
    metadata = _read_metadata(file_set, folder)
    chunks = _read_chunks(file_set, folder, metadata)
    keys_by_name = metadata.get("planner_data") or {}
    entries = {}
    for name, description in metadata["state_dict_metadata"].items():
        keys = tuple(keys_by_name.get(name) or name.split(".", 1))
        if description.name.endswith("TensorStorageMetadata"):
            entries[keys] = _join_chunks(name, description.state["size"], chunks[name])
        else:
            chunk = chunks[name][0]
            entries[keys] = locate_tensors(chunk.path, chunk.value) if EXTRA_STATE in name else chunk.value
    return entries


def _read_metadata(file_set: FileSet, folder: str) -> dict[str, Any]:
    """Return the attributes of torch's `Metadata`. The objects among them are `Placeholder`s."""
    metadata_path = f"{folder}/.metadata"
    if not file_set.sizes.get(metadata_path):
        empty = [path for path, size in file_set.sizes.items() if path.startswith(f"{folder}/") and not size]
        also = f", and {len(empty)} of its files are empty, as those of replicas are" if empty else ""
        raise DamagedCheckpointError(
            f"{metadata_path} is missing{also}. Only the main node writes it: that node's folder is needed too."
        )
    return read_one(file_set, torch_save.read_pickle, metadata_path).state


def _read_chunks(file_set: FileSet, folder: str, metadata: dict[str, Any]) -> dict[str, list[_Chunk]]:
    """Return the chunks of each entry, by the entry's flattened name."""
    indices = [index.state for index in metadata["storage_data"]]
    places = [place.state for place in metadata["storage_data"].values()]
    if any(place.get("transform_descriptors") for place in places):
        raise UnsupportedSetupError(f"{folder} is compressed. Save it again without stream extensions.")
    paths = [f"{folder}/{place['relative_path']}" for place in places]
    require_files(file_set, sorted(set(paths)))
    requests = [(path, place["offset"], place["length"]) for path, place in zip(paths, places, strict=True)]
    chunks = defaultdict(list)
    for index, path, value in zip(indices, paths, file_set.read(torch_save.read, requests), strict=True):
        chunks[index["fqn"]].append(_Chunk(path, value, index.get("offset")))
    return chunks


def _join_chunks(name: str, shape: tuple[int, ...], chunks: list[_Chunk]) -> StoredTensor:
    """Describe a tensor whose chunks consist of whole rows, so that each is one region of it."""
    parts = []
    for chunk in chunks:
        spec = chunk.value.spec
        if any(chunk.corner[1:]) or (spec.numel and spec.shape[1:] != shape[1:]):
            raise UnsupportedSetupError(
                f"{name} is cut along another dimension than the first, as tensor parallelism does."
            )
        first_row = chunk.corner[0] if chunk.corner else 0
        parts.append(StoredPart(Region.at(first_row * math.prod(shape[1:]), spec.numel), chunk.path, chunk.value))
    return join_parts(name, TensorSpec(chunks[0].value.spec.dtype, tuple(shape)), parts)
