"""What the readers are given, and what they return."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.formats.stored_tensor import Extent, StoredTensor, extents_cover
from trainer_fsdp_fix.formats.torch_save import Placeholder
from trainer_fsdp_fix.sharding.names import plain_name
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import TensorSpec

EXTRA_STATE = "_extra_state"


class FileSet(Protocol):
    """The files of one checkpoint, which may lie on several nodes or in several folders."""

    @property
    def sizes(self) -> Mapping[str, int]: ...

    def read(self, reader: Callable[..., Any], requests: Sequence[tuple[Any, ...]]) -> list[Any]:
        """`reader(path, *rest)` for each request `(name, *rest)`, run wherever that file is."""


@dataclass
class StoredWeights:
    """With `live_names`, the names and shapes are those of the model in memory, not the Hub's."""

    source: str
    tensors: dict[str, StoredTensor]
    live_names: bool
    extra_state: dict[str, Any] = field(default_factory=dict)
    """What `get_extra_state` gave, by the module's prefix. The tensors in it are `StoredTensor`s."""


@dataclass
class StoredOptimizer:
    """As in torch's state dict: parameters go by name or by index. A slot is a `StoredTensor` or a counter."""

    state: dict[Any, dict[str, Any]]
    groups: list[dict[str, Any]]
    extra: dict[str, Any] = field(default_factory=dict)


def read_one(file_set: FileSet, reader: Callable[..., Any], name: str) -> Any:
    require(file_set, [name])
    return file_set.read(reader, [(name,)])[0]


def require(file_set: FileSet, names: Iterable[str]) -> None:
    faults = [
        f"{name} is {'empty' if name in file_set.sizes else 'missing'}"
        for name in names
        if not file_set.sizes.get(name)
    ]
    if faults:
        more = f", and {len(faults) - 4} more files are too" if len(faults) > 4 else ""
        raise DamagedCheckpointError(
            f"{'; '.join(faults[:4])}{more}. If nodes wrote to their own disks, all are needed."
        )


def stored(path: str, name: str, value: Any) -> StoredTensor:
    """A whole tensor in one file."""
    if not isinstance(value, TensorInFile):
        kind = value.name if isinstance(value, Placeholder) else type(value).__name__
        raise CheckpointError(f"{name} in {path} is not a plain tensor but {kind}, which is not on the allow-list.")
    return joined(name, value.spec.shape, [(0, value.spec.numel, path, value, 0)], value.spec.dtype)


def joined(
    name: str, shape: Sequence[int], parts: Iterable[tuple[int, int, str, TensorInFile, int]], dtype: torch.dtype
) -> StoredTensor:
    """Each part is (start, length, file, a tensor there, the element of that tensor at which the part begins)."""
    spec = TensorSpec(dtype, tuple(shape))
    extents = {
        start: Extent(ShardSeries(Region.at(start, length)), path, name, place, skip)
        for start, length, path, place, skip in parts
        if length
    }
    ordered = tuple(extents[start] for start in sorted(extents))
    inside = all(
        e.place and e.skip + e.series.region.numel <= e.place.spec.numel and e.place.spec.dtype == dtype
        for e in ordered
    )
    if not (inside and extents_cover(ordered, spec)):
        raise DamagedCheckpointError(f"the stored parts of {name} do not cover it once.")
    return StoredTensor(spec, ordered)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each item of a plain dictionary, list or tuple. Anything else is returned as it is."""
    if type(value) in (dict, OrderedDict):
        return type(value)((key, function(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(map(function, value))
    return value


def locate_tensors(path: str, value: Any) -> Any:
    """Turn the tensors in an object that `torch_files.read` gave into `StoredTensor`s."""
    if isinstance(value, TensorInFile):
        return stored(path, "a tensor", value)
    return map_nested(lambda item: locate_tensors(path, item), value)


def extra_state_in(path: str, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The modules' extra state in a state dict, by their prefixes."""
    return {
        plain_name(key).removesuffix(EXTRA_STATE): locate_tensors(path, value)
        for key, value in state_dict.items()
        if key.endswith(EXTRA_STATE)
    }


def optimizer_in(path: str, state_dict: Mapping[str, Any]) -> StoredOptimizer:
    """From torch's state dict, as `torch_files.read` gives it or with `StoredTensor`s in it already."""
    state = {
        plain_name(param): {slot: _slot(path, f"{param}.{slot}", value) for slot, value in slots.items()}
        for param, slots in state_dict.get("state", {}).items()
    }
    groups = [
        {**group, "params": [plain_name(param) for param in group["params"]]} for group in state_dict["param_groups"]
    ]
    return StoredOptimizer(state, groups)


def _slot(path: str, name: str, value: Any) -> Any:
    if isinstance(value, TensorInFile) and not value.spec.shape:
        return value.value
    return stored(path, name, value) if isinstance(value, TensorInFile) else value
