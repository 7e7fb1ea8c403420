"""Repairs, as they are read, the tensors that format 1 stored in the wrong order. The files stay as they are.

Two set-ups were affected, and format 1 records neither of them in its manifest:

- ZeRO-1 and 2 with `round_robin_gradients`. A group's flat buffer was cut up as if its parameters lay there in their
  original order. Joining the stored tensors gives that buffer back.
- FSDP1 with parameters that are not row-major. Their elements were stored in the order of memory.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import torch
from typing_extensions import override

from trainer_fsdp_fix.backends.base import Backend, OptimizerParam, Segment
from trainer_fsdp_fix.backends.fsdp1 import FSDP1Backend
from trainer_fsdp_fix.backends.zero import ZeROBackend
from trainer_fsdp_fix.checkpoint.load.native import NativeSource
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import safe_pickle, torch_save
from trainer_fsdp_fix.formats.filenames import TRAINING_ARGS, optimizer_metadata
from trainer_fsdp_fix.formats.stored_tensor import LoadTransform, StoredTensor
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER, prefix_of
from trainer_fsdp_fix.sharding.region import EMPTY, Region
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.sharding.tensors import DimOrder, dim_order_of, unflatten
from trainer_fsdp_fix.storage import files

_SEE = 'See "Scrambled checkpoints" in docs/troubleshooting.md.'
SCRAMBLED = (
    "It was saved in format 1 with round_robin_gradients, so from_pretrained would read scrambled weights from it. "
    f"A resume and export repair them. {_SEE}"
)
_FLAT_ZERO = ("ZeRO-1", "ZeRO-2")
_Config = Mapping[str, Any]


class _Repair(NamedTuple):
    """Stored tensors with transforms that put them in order, and the names of their parameters."""

    tensors: dict[TensorKey, StoredTensor]
    names: set[str]
    assumption: str | None = None
    """What the repair takes from the live run, because the checkpoint does not record it."""


class _Format1Source(NativeSource):
    """A checkpoint in format 1, in which the parameters named in `repaired` are put in order as they are read."""

    def __init__(self, stored: NativeSource, tensors: Mapping[TensorKey, StoredTensor], repaired: set[str]) -> None:
        super().__init__(stored.files, stored.manifest, tensors)
        self.info, self.ranks_per_batch, self._repaired = stored.info, stored.ranks_per_batch, repaired

    @override
    def segments_as_saved(self, param: OptimizerParam) -> Sequence[Segment] | None:
        if not (_was_saved_by(self, *_FLAT_ZERO) and self._repaired):
            return [segment._replace(dim_order=()) for segment in param.segments]
        if self._repaired.isdisjoint(segment.name for segment in param.segments):
            return param.segments
        size = param.param.numel()
        cut = functools.partial(_cut, partition=Region.at(self.ranks.rank * size, size))
        if set(cut(_round_robin(param.segments, self))) != set(param.segments):
            return None
        return list(cut(param.segments))


def migrate(source: CheckpointSource, models: Mapping[str, Backend] | None = None) -> CheckpointSource:
    """Return a source that repairs format 1 as it reads, or raise if that is impossible. Every rank must call it.

    `models` are those that will be loaded, by item. They show what the checkpoint does not record.
    """
    if not _is_format_1(source) or isinstance(source, _Format1Source):
        return source
    tensors, repaired = dict(source.tensors), set[str]()
    backends: Mapping[str, Backend | None] = models or {MODEL: None}
    for item, backend in backends.items():
        if repair := _repair_for(source, item, backend):
            tensors.update(repair.tensors)
            repaired.update(repair.names)
            _warn_of(repair, source)
    if models and not repaired and (doubt := doubt_about(source)) and source.ranks.is_main:
        logger.warning("%s", doubt)
    return _Format1Source(source, tensors, repaired)


def is_scrambled(source: CheckpointSource) -> bool:
    """Return whether a checkpoint itself shows that its weights are in the wrong order. Every rank must call it."""
    if not _was_saved_by(source, *_FLAT_ZERO):
        return False
    config = _saved_zero_config(source)
    if config is None or not _uses_round_robin(config, source):
        return False
    groups = _saved_groups(source)
    return groups is None or any(_was_reordered(MODEL, group, config, source) for group in groups)


def doubt_about(source: CheckpointSource) -> str | None:
    """Return a warning for a checkpoint that may be scrambled, where only the model that saved it could tell."""
    if _was_saved_by(source, "FSDP1") and any(len(tensor.spec.shape) > 3 for tensor in source.tensors.values()):
        cause = "the model was in channels_last"
    elif _was_saved_by(source, *_FLAT_ZERO) and _saved_zero_config(source) is None:
        cause = "DeepSpeed's config had round_robin_gradients"
    else:
        return None
    return f"{source.folder.name} is in format 1. If {cause} when it was saved, its weights are scrambled. {_SEE}"


def refuse_unknown_memory_format(source: CheckpointSource, item: str, backend: Backend) -> None:
    """Refuse to load FSDP1's format 1 into another backend if any of the live parameters is not row-major."""
    if not _was_saved_by(source, "FSDP1"):
        return
    stored = {key.name for key in source.tensors_of(item)}
    names = [
        weight.name
        for weight in backend.weights()
        if weight.name in stored and not weight.is_buffer and dim_order_of(weight.data.shape, weight.data.stride())
    ]
    if names:
        raise CheckpointError(
            f"it was saved under FSDP1 in format 1, and this model's {listing(names, 3)} is not row-major. If it was "
            "so in the run that saved, the stored values are scrambled: load them under FSDP1, which repairs them, and "
            f"save again. If it was not, change the memory format after loading. {_SEE}"
        )


def _is_format_1(source: CheckpointSource) -> TypeGuard[NativeSource]:
    return isinstance(source, NativeSource) and source.manifest.format == 1


def _was_saved_by(source: CheckpointSource, *backends: str) -> TypeGuard[NativeSource]:
    """Return whether it is in format 1, and its manifest gives a backend whose label starts with one of these."""
    return _is_format_1(source) and str(source.info.backend).startswith(backends)


def _repair_for(source: NativeSource, item: str, backend: Backend | None) -> _Repair | None:
    if _was_saved_by(source, *_FLAT_ZERO):
        return _undo_round_robin(source, item, backend)
    if isinstance(backend, FSDP1Backend) and _was_saved_by(source, "FSDP1"):
        return _undo_memory_order(source, item, backend)
    if backend:
        refuse_unknown_memory_format(source, item, backend)
    return None


def _undo_memory_order(source: NativeSource, item: str, backend: FSDP1Backend) -> _Repair:
    orders = {prefix_of(item) + name: weight.dim_order for weight in backend.weights() for name in weight.names}
    # Under NO_SHARD the original parameters keep their shapes, and their optimizer state was stored correctly.
    slots_are_right = _was_saved_by(source, "FSDP1 NO_SHARD") and backend.uses_original_parameters
    repair = _Repair({}, set(), "its memory format was then as it is now")
    for key, tensor in source.tensors.items():
        name = key.name if key.slot else prefix_of(key.item) + key.name
        if len(orders.get(name, ())) == len(tensor.spec.shape) > 0 and not (key.slot and slots_are_right):
            transform = LoadTransform({"stored": tensor}, functools.partial(_reorder, orders[name]))
            repair.tensors[key] = tensor._replace(transform=transform)
            repair.names.add(name)
    return repair


def _reorder(dim_order: DimOrder, sources: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return unflatten(sources["stored"].view(-1), sources["stored"].shape, dim_order).contiguous()


def _undo_round_robin(source: NativeSource, item: str, backend: Backend | None) -> _Repair | None:
    live = backend if isinstance(backend, ZeROBackend) and backend.has_masters and backend.stage < 3 else None
    saved_config = _saved_zero_config(source)
    config = saved_config or (live.engine.config if live else None)
    if config is None or not _uses_round_robin(config, source):
        return None
    groups = _saved_groups(source) if item == MODEL else None
    if groups is None and live:
        groups = [[segment.name for segment in param.segments] for param in live.optimizer_params()]
    tensors = source.tensors
    if groups is None or any(TensorKey(item, name) not in tensors for group in groups for name in group):
        raise CheckpointError(
            "it was saved in format 1 with round_robin_gradients, so its weights are scrambled, and it lacks the "
            "optimizer's parameter groups that would put them in order. Load it with the script and the DeepSpeed "
            f"config that saved it, and save again. {_SEE}"
        )
    slots, prefix = {(key.item, key.slot) for key in tensors if key.slot}, prefix_of(item)
    repair = _Repair({}, set(), None if saved_config else "round_robin_gradients was set then as it is now")
    for group in groups:
        if _was_reordered(item, group, config, source):
            repair.names.update(prefix + name for name in group)
            weights = [TensorKey(item, name) for name in group]
            states = [[TensorKey(optimizer, prefix + name, slot) for name in group] for optimizer, slot in slots]
            for keys in (weights, *states):
                if keys[0] in tensors:
                    repair.tensors.update(_cut_anew({key: tensors[key] for key in keys}, _round_robin(keys, source)))
    return repair


def _cut_anew(
    stored: Mapping[TensorKey, StoredTensor], true_order: Sequence[TensorKey]
) -> dict[TensorKey, StoredTensor]:
    """Concatenate the stored tensors into the original flat buffer, and split that again in `true_order`."""
    segments = [Segment(key.name, tensor.spec.shape, EMPTY) for key, tensor in stored.items()]
    by_name = {key.name: tensor for key, tensor in stored.items()}
    repaired, first = {}, 0
    for key in true_order:
        spec = stored[key].spec
        parts = [part for part in _cut(segments, Region.at(first, spec.numel)) if not part.region.is_empty]
        if parts:
            sources = {part.name: by_name[part.name] for part in parts}
            repaired[key] = stored[key]._replace(
                transform=LoadTransform(sources, functools.partial(_join, parts, spec.shape))
            )
        first += spec.numel
    return repaired


def _join(parts: Sequence[Segment], shape: tuple[int, ...], sources: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([part.region.read(sources[part.name]) for part in parts]).view(shape)


def _cut(tensors: Sequence[Segment], partition: Region) -> Iterator[Segment]:
    """Lay the tensors end to end in a flat buffer, and yield the part of each that falls into `partition`."""
    position = 0
    for tensor in tensors:
        yield Segment.in_partition(tensor.name, tensor.shape, position, partition)
        position += math.prod(tensor.shape)


def _round_robin(items: Sequence[Any], source: NativeSource) -> list[Any]:
    """Reorder a group as DeepSpeed does: every n-th parameter for rank 0, then those for rank 1, and so on."""
    ranks = source.info.ranks
    return [item for hand in range(ranks) for item in items[hand::ranks]]


def _uses_round_robin(config: _Config, source: NativeSource) -> bool:
    zero = config.get("zero_optimization") or {}
    offloads = (zero.get("offload_optimizer") or {}).get("device", "none") != "none" or _is_on(zero.get("cpu_offload"))
    fp32_gradients = (config.get("data_types") or {}).get("grad_accum_dtype") == "fp32"
    if zero.get("stage") == 1 and _is_enabled(config, "bf16") and fp32_gradients and not offloads:
        return False  # DeepSpeed then uses an optimizer class that ignores the option.
    return _is_on(zero.get("round_robin_gradients")) and source.info.ranks > 1


def _was_reordered(item: str, group: Sequence[str], config: _Config, source: NativeSource) -> bool:
    """Return whether a group was stored wrongly. One that `parameter_alignment` had padded was not."""
    order, tensors = _round_robin(group, source), source.tensors
    if _is_on(config["zero_optimization"].get("parameter_alignment")):
        multiple = 8 if _is_enabled(config, "bf16") or _is_enabled(config, "fp16") else 4  # 16 bytes.
        if any(tensors[key].spec.numel % multiple for name in order[:-1] if (key := TensorKey(item, name)) in tensors):
            return False
    return order != list(group)


def _is_enabled(config: _Config, section: str) -> bool:
    return _is_on((config.get(section) or {}).get("enabled"))


def _is_on(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


def _saved_zero_config(source: NativeSource) -> _Config | None:
    """Return DeepSpeed's config from Trainer's pickled arguments. A custom loop's checkpoint has none."""
    return _read_on_any_disk(
        source,
        TRAINING_ARGS,
        lambda path: dict(torch_save.read(path).state["deepspeed_plugin"].state["deepspeed_config"]),
    )


def _saved_groups(source: NativeSource) -> list[list[str]] | None:
    return _read_on_any_disk(
        source,
        optimizer_metadata(OPTIMIZER),
        lambda path: [group["names"] for group in safe_pickle.load(path)["groups"]],
    )


def _read_on_any_disk(source: NativeSource, name: str, read: Callable[[Path], Any]) -> Any:
    """Read a file wherever it is intact, or return `None`. A load of the weights alone must work without it."""
    record, path, value = source.manifest.files.get(name), source.files.path_of(name), None
    is_here = source.files.topology.is_first_on_disk and path.is_file()
    if record and is_here and files.sync_and_checksum(path) == record.digest:
        with contextlib.suppress(AttributeError, KeyError, TypeError):  # A subclass may have pickled something else.
            value = read(path)
    return next((one for one in source.ranks.gather_distinct(name, value).values() if one is not None), None)


def _warn_of(repair: _Repair, source: NativeSource) -> None:
    if repair.names and source.ranks.is_main:
        logger.warning(
            "Format 1 stored %s in the wrong order in %s. They are repaired as they are read%s. %s",
            listing(sorted(repair.names), 3),
            source.folder,
            f", assuming that {repair.assumption}" if repair.assumption else "",
            _SEE,
        )
