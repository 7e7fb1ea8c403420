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
from typing import Any

import torch

from trainer_fsdp_fix.backends.base import Backend, OptimizerParam, Segment
from trainer_fsdp_fix.backends.fsdp1 import FSDP1Backend
from trainer_fsdp_fix.backends.zero import ZeROBackend
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import safe_pickle, torch_save
from trainer_fsdp_fix.formats.stored_tensor import LoadTransform, StoredTensor
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.sharding.names import prefix_of
from trainer_fsdp_fix.sharding.region import EMPTY, Region
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.sharding.tensors import DimOrder, dim_order_of, unflatten
from trainer_fsdp_fix.storage import files

_SEE = 'See "Scrambled checkpoints" in docs/troubleshooting.md.'
SCRAMBLED = (
    "It was saved in format 1 with round_robin_gradients, so from_pretrained would read scrambled weights from it. "
    f"A resume and export repair them. {_SEE}"
)
_Config = Mapping[str, Any]


def migrate(checkpoint: Checkpoint, backends: Mapping[str, Backend] | None = None) -> None:
    """Make a checkpoint read as the right values, or raise if it cannot. Every rank must call it before any load.

    `backends` are the models that will be filled, by owner. They show what the checkpoint does not record.
    """
    if checkpoint.manifest.format > 1 or checkpoint.reordered is not None:
        return
    checkpoint.reordered = set()
    models: Mapping[str, Backend | None] = backends or {"model": None}
    for item, backend in models.items():
        if _was_saved_by(checkpoint, "ZeRO-1", "ZeRO-2"):
            _undo_round_robin(checkpoint, item, backend)
        elif isinstance(backend, FSDP1Backend) and _was_saved_by(checkpoint, "FSDP1"):
            _undo_memory_order(checkpoint, item, backend)
        elif backend:
            refuse_unknown_memory_format(checkpoint, item, backend)
    if backends and not checkpoint.reordered and (doubt := doubt_about(checkpoint)) and checkpoint.ranks.is_main:
        logger.warning("%s", doubt)


def is_scrambled(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint itself shows that its files hold weights in the wrong order. Every rank must call it."""
    config = _saved_zero_config(checkpoint) if _was_saved_by(checkpoint, "ZeRO-1", "ZeRO-2") else None
    if config is None or not _uses_round_robin(config, checkpoint):
        return False
    groups = _saved_groups(checkpoint)
    return groups is None or any(_was_reordered("model", group, config, checkpoint) for group in groups)


def doubt_about(checkpoint: Checkpoint) -> str | None:
    """A warning for a checkpoint that may be scrambled, where only the model that saved it could tell."""
    tensors = checkpoint.manifest.tensors.values()
    if _was_saved_by(checkpoint, "FSDP1") and any(len(tensor.spec.shape) > 3 for tensor in tensors):
        cause = "the model was in channels_last"
    elif _was_saved_by(checkpoint, "ZeRO-1", "ZeRO-2") and _saved_zero_config(checkpoint) is None:
        cause = "DeepSpeed's config had round_robin_gradients"
    else:
        return None
    return f"{checkpoint.folder.name} is in format 1. If {cause} when it was saved, its weights are scrambled. {_SEE}"


def refuse_unknown_memory_format(checkpoint: Checkpoint, item: str, backend: Backend) -> None:
    """Raise if FSDP1 saved format 1, and a model that it does not wrap has parameters that are not row-major."""
    if not _was_saved_by(checkpoint, "FSDP1"):
        return
    stored = {key.name for key in checkpoint.manifest.tensors if key.item == item}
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


def segments_as_saved(checkpoint: Checkpoint, optimized: OptimizerParam) -> Sequence[Segment] | None:
    """How the release that wrote a checkpoint described this tensor, or `None` if its state lay in another order."""
    if checkpoint.manifest.format > 1:
        return optimized.segments
    if not _was_saved_by(checkpoint, "ZeRO-1", "ZeRO-2") or not checkpoint.reordered:
        return [segment._replace(dim_order=()) for segment in optimized.segments]
    if not checkpoint.reordered.intersection(segment.name for segment in optimized.segments):
        return optimized.segments
    size = optimized.param.numel()
    cut = functools.partial(_cut, partition=Region.at(checkpoint.ranks.rank * size, size))
    if set(cut(_round_robin(optimized.segments, checkpoint))) != set(optimized.segments):
        return None
    return list(cut(optimized.segments))


def _was_saved_by(checkpoint: Checkpoint, *backends: str) -> bool:
    return checkpoint.manifest.format == 1 and str(checkpoint.manifest.info.get("backend")).startswith(backends)


def _undo_memory_order(checkpoint: Checkpoint, item: str, backend: FSDP1Backend) -> None:
    orders = {prefix_of(item) + name: weight.dim_order for weight in backend.weights() for name in weight.names}
    # Under NO_SHARD the original parameters keep their shapes, and their optimizer state was stored correctly.
    slots_are_right = _was_saved_by(checkpoint, "FSDP1 NO_SHARD") and backend.uses_original_parameters
    tensors, repaired = checkpoint.manifest.tensors, set()
    for key, tensor in tensors.items():
        name = key.name if key.slot else prefix_of(key.item) + key.name
        if len(orders.get(name, ())) == len(tensor.spec.shape) > 0 and not (key.slot and slots_are_right):
            transform = LoadTransform({"stored": tensor}, functools.partial(_reorder, orders[name]))
            tensors[key] = tensor._replace(transform=transform)
            repaired.add(name)
    _note_repair(checkpoint, repaired, "its memory format was then as it is now")


def _reorder(dim_order: DimOrder, sources: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return unflatten(sources["stored"].view(-1), sources["stored"].shape, dim_order).contiguous()


def _undo_round_robin(checkpoint: Checkpoint, item: str, backend: Backend | None) -> None:
    live = backend if isinstance(backend, ZeROBackend) and backend.has_masters and backend.stage < 3 else None
    saved_config = _saved_zero_config(checkpoint)
    config = saved_config or (live.engine.config if live else None)
    if config is None or not _uses_round_robin(config, checkpoint):
        return
    groups = _saved_groups(checkpoint) if item == "model" else None
    if groups is None and live:
        groups = [[segment.name for segment in optimized.segments] for optimized in live.optimizer_params()]
    tensors = checkpoint.manifest.tensors
    if groups is None or any(TensorKey(item, name) not in tensors for group in groups for name in group):
        raise CheckpointError(
            "it was saved in format 1 with round_robin_gradients, so its weights are scrambled, and it lacks the "
            "optimizer's parameter groups that would put them in order. Load it with the script and the DeepSpeed "
            f"config that saved it, and save again. {_SEE}"
        )
    slots = {(key.item, key.slot) for key in tensors if key.slot}
    prefix, repaired = prefix_of(item), set[str]()
    for group in groups:
        if _was_reordered(item, group, config, checkpoint):
            repaired.update(prefix + name for name in group)
            weights = [TensorKey(item, name) for name in group]
            states = [[TensorKey(optimizer, prefix + name, slot) for name in group] for optimizer, slot in slots]
            for keys in (weights, *states):
                if keys[0] in tensors:
                    tensors.update(_cut_anew({key: tensors[key] for key in keys}, _round_robin(keys, checkpoint)))
    _note_repair(checkpoint, repaired, "" if saved_config else "round_robin_gradients was set then as it is now")


def _cut_anew(
    stored: Mapping[TensorKey, StoredTensor], true_order: Sequence[TensorKey]
) -> dict[TensorKey, StoredTensor]:
    """Lay the stored tensors end to end, and take the same number of elements for each in its true place."""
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


def _round_robin(items: Sequence[Any], checkpoint: Checkpoint) -> list[Any]:
    """DeepSpeed deals a group's parameters out to the ranks like cards, and lays the hands end to end."""
    ranks = checkpoint.manifest.info.get("ranks", 1)
    return [item for hand in range(ranks) for item in items[hand::ranks]]


def _uses_round_robin(config: _Config, checkpoint: Checkpoint) -> bool:
    zero = config.get("zero_optimization") or {}
    offloads = (zero.get("offload_optimizer") or {}).get("device", "none") != "none" or _is_on(zero.get("cpu_offload"))
    fp32_gradients = (config.get("data_types") or {}).get("grad_accum_dtype") == "fp32"
    if zero.get("stage") == 1 and _is_enabled(config, "bf16") and fp32_gradients and not offloads:
        return False  # DeepSpeed then uses an optimizer class that ignores the option.
    return _is_on(zero.get("round_robin_gradients")) and checkpoint.manifest.info.get("ranks", 1) > 1


def _was_reordered(item: str, group: Sequence[str], config: _Config, checkpoint: Checkpoint) -> bool:
    """In a group that `parameter_alignment` had padded, DeepSpeed gave the true places."""
    order, tensors = _round_robin(group, checkpoint), checkpoint.manifest.tensors
    if _is_on(config["zero_optimization"].get("parameter_alignment")):
        multiple = 8 if _is_enabled(config, "bf16") or _is_enabled(config, "fp16") else 4  # 16 bytes.
        if any(tensors[key].spec.numel % multiple for name in order[:-1] if (key := TensorKey(item, name)) in tensors):
            return False
    return order != list(group)


def _is_enabled(config: _Config, section: str) -> bool:
    return _is_on((config.get(section) or {}).get("enabled"))


def _is_on(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


def _saved_zero_config(checkpoint: Checkpoint) -> _Config | None:
    """Trainer's pickled arguments hold it. A custom loop's checkpoint has none."""
    return _read_on_any_node(
        checkpoint,
        "training_args.bin",
        lambda path: dict(torch_save.read(path).state["deepspeed_plugin"].state["deepspeed_config"]),
    )


def _saved_groups(checkpoint: Checkpoint) -> list[list[str]] | None:
    return _read_on_any_node(
        checkpoint, "optimizer/state.pt", lambda path: [group["names"] for group in safe_pickle.load(path)["groups"]]
    )


def _read_on_any_node(checkpoint: Checkpoint, name: str, read: Callable[[Path], Any]) -> Any:
    """A load of the weights alone has not checked these files, and must work without them."""
    record, path, value = checkpoint.manifest.files.get(name), checkpoint.path_of(name), None
    if (
        record
        and checkpoint.topology.is_first_on_disk
        and path.is_file()
        and files.sync_and_checksum(path) == record.digest
    ):
        with contextlib.suppress(AttributeError, KeyError, TypeError):  # A subclass may have pickled something else.
            value = read(path)
    return next((one for one in checkpoint.ranks.gather_distinct(name, value).values() if one is not None), None)


def _note_repair(checkpoint: Checkpoint, names: set[str], assumption: str) -> None:
    checkpoint.reordered = names.union(checkpoint.reordered or ())
    if names and checkpoint.ranks.is_main:
        logger.warning(
            "Format 1 stored %s in the wrong order in %s. They are repaired as they are read%s. %s",
            listing(sorted(names), 3),
            checkpoint.folder,
            f", assuming that {assumption}" if assumption else "",
            _SEE,
        )
