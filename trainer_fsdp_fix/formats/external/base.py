"""What the readers of external checkpoints are given, what they return, and the helpers that they share."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.formats.stored_tensor import Extent, StoredTensor, extents_cover
from trainer_fsdp_fix.formats.torch_save import Placeholder
from trainer_fsdp_fix.sharding.names import plain_name
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import TensorSpec

EXTRA_STATE = "_extra_state"
"""The ending of the keys under which a state dict holds the results of `Module.get_extra_state`."""

_MOST_FILES_NAMED = 4


class FileSet(Protocol):
    """The files of one checkpoint, which may lie on several nodes or in several folders."""

    @property
    def sizes(self) -> Mapping[str, int]:
        """The size of each file, by its path relative to the checkpoint."""

    def read(self, reader: Callable[..., Any], requests: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Return `reader(path, *arguments)` for each request `(name, *arguments)`, run wherever that file is.

        If the files lie on the nodes of a job, every rank must call it. The same then goes for this package's readers.
        """


@dataclass
class StoredWeights:
    """A model's weights in an external checkpoint. `source` is the file or folder that they were found in."""

    source: str
    tensors: dict[str, StoredTensor]
    live_names: bool
    """Whether names and shapes are those of the model in memory, and not those that `save_pretrained` writes."""
    extra_state: dict[str, Any] = field(default_factory=dict)
    """What `get_extra_state` returned, by the module's prefix. The tensors in it are `StoredTensor`s."""


@dataclass
class StoredOptimizer:
    """An optimizer in an external checkpoint, laid out as torch's state dict: parameters go by name or by index."""

    state: dict[Any, dict[str, Any]]
    """By parameter and slot, a `StoredTensor`, or the value itself for a scalar such as `step`."""
    groups: list[dict[str, Any]]
    extra: dict[str, Any] = field(default_factory=dict)
    """DeepSpeed's counters and loss scale, in the form that `LiveOptimizer.load_extra_state` takes."""


class StoredPart(NamedTuple):
    """A region of a tensor. It is stored in the file `path`, in the tensor at `place`, from its element `skip` on."""

    region: Region
    path: str
    place: TensorInFile
    skip: int = 0


def read_each(file_set: FileSet, reader: Callable[..., Any], paths: Sequence[str]) -> list[Any]:
    """Return the result of `reader` for each of these files. Raises if one is missing or empty."""
    require_files(file_set, paths)
    return file_set.read(reader, [(path,) for path in paths])


def read_one(file_set: FileSet, reader: Callable[..., Any], path: str) -> Any:
    """Return the result of `reader` for one file. Raises if it is missing or empty."""
    return read_each(file_set, reader, [path])[0]


def require_files(file_set: FileSet, paths: Iterable[str]) -> None:
    """Raise `DamagedCheckpointError` if any of these files is missing or empty."""
    faults = [
        f"{path} is {'empty' if path in file_set.sizes else 'missing'}"
        for path in paths
        if not file_set.sizes.get(path)
    ]
    if not faults:
        return
    text = "; ".join(faults[:_MOST_FILES_NAMED])
    if len(faults) > _MOST_FILES_NAMED:
        text += f", and {len(faults) - _MOST_FILES_NAMED} more files are too"
    raise DamagedCheckpointError(f"{text}. If nodes wrote to their own disks, all are needed.")


def whole_tensor(path: str, name: str, value: Any) -> StoredTensor:
    """Describe a tensor that lies in one file. Raises if `value`, which was read from that file, is no plain tensor."""
    if not isinstance(value, TensorInFile):
        kind = value.name if isinstance(value, Placeholder) else type(value).__name__
        raise CheckpointError(f"{name} in {path} is not a plain tensor but {kind}, which is not on the allow-list.")
    return join_parts(name, value.spec, [StoredPart(Region.whole(value.spec.numel), path, value)])


def join_parts(name: str, spec: TensorSpec, parts: Iterable[StoredPart]) -> StoredTensor:
    """Describe a tensor that is stored in parts, given in any order. Raises if they do not cover it once.

    Of several parts that start at the same element, as replicas do, the last is used.
    """
    by_start = {part.region.start: part for part in parts if not part.region.is_empty}
    ordered = [by_start[start] for start in sorted(by_start)]
    extents = tuple(Extent(ShardSeries(part.region), part.path, name, part.place, part.skip) for part in ordered)
    all_fit = all(
        part.skip + part.region.numel <= part.place.spec.numel and part.place.spec.dtype == spec.dtype
        for part in ordered
    )
    if not (all_fit and extents_cover(extents, spec)):
        raise DamagedCheckpointError(f"the stored parts of {name} do not cover it once.")
    return StoredTensor(spec, extents)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each item of a plain dictionary, list or tuple. Anything else is returned as it is."""
    if type(value) in (dict, OrderedDict):
        return type(value)((key, function(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(map(function, value))
    return value


def locate_tensors(path: str, value: Any) -> Any:
    """Turn the tensors in an object that `torch_save.read` returned into `StoredTensor`s, at any depth."""
    if isinstance(value, TensorInFile):
        return whole_tensor(path, "a tensor", value)
    return map_nested(lambda item: locate_tensors(path, item), value)


def extra_state_in(path: str, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return the modules' extra state in a model's state dict, by the modules' prefixes."""
    return {
        plain_name(key).removesuffix(EXTRA_STATE): locate_tensors(path, value)
        for key, value in state_dict.items()
        if key.endswith(EXTRA_STATE)
    }


def optimizer_in(path: str, state_dict: Mapping[str, Any]) -> StoredOptimizer:
    """Convert an optimizer's state dict, in which each tensor is a `TensorInFile` or already a `StoredTensor`."""
    state = {
        plain_name(param): {slot: _slot_value(path, f"{param}.{slot}", value) for slot, value in slots.items()}
        for param, slots in state_dict.get("state", {}).items()
    }
    groups = [
        {**group, "params": [plain_name(param) for param in group["params"]]} for group in state_dict["param_groups"]
    ]
    return StoredOptimizer(state, groups)


def _slot_value(path: str, name: str, value: Any) -> Any:
    if not isinstance(value, TensorInFile):
        return value
    if not value.spec.shape:
        return value.value
    return whole_tensor(path, name, value)
