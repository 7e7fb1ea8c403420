"""Saves and loads an optimizer some of whose state cannot be cut by element. It loads only on the same layout.

Element-wise slots are stored as shards, like Adam's. The tensors of other slots, such as quantised moments and their
scales, go into a file of the rank's own. What remains is small, and is pickled.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.backends.optimizer_state_dict import add_sharded_slots, get_state, set_state
from trainer_fsdp_fix.checkpoint.load.reader import Load, Reader
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource, SavedOptimizer
from trainer_fsdp_fix.checkpoint.optimizer_metadata import PerRankFiles
from trainer_fsdp_fix.checkpoint.save.writes import OwnTensorWrite, PickleWrite, Write, whole_shard
from trainer_fsdp_fix.checkpoint.state.optimizer_elementwise import agree_on_slots
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, OptimizerMismatchError
from trainer_fsdp_fix.formats import filenames, placeholders, safe_pickle
from trainer_fsdp_fix.formats.stored_tensor import Extent, StoredTensor
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.sharding.tile import WHOLE

# Unpickling must not trust all classes of these large libraries just because the optimizer inherits from one of them.
_FRAMEWORKS = {"builtins", "abc", "typing", "torch", "transformers", "accelerate", "deepspeed"}


class PerRankState(NamedTuple):
    """The files of all ranks, this rank's shards of the element-wise slots, and its writes of the rest."""

    files: PerRankFiles
    shards: list[LocalShard]
    writes: list[Write]


def plan(item: str, live: LiveOptimizer, ranks: Ranks) -> PerRankState:
    """Decide where each slot is stored. Every rank must call it."""
    pattern = filenames.optimizer_per_rank(item)
    files, path = _assign_files(pattern, live, ranks), filenames.for_rank(pattern, ranks.rank)
    sharded = {} if files.by_rank else agree_on_slots(live, ranks)  # Shards hold one value for all replicas.
    shards = live.shards(item, lambda param: sharded.get(param, {}))
    if path not in (*files.by_layout.values(), *files.by_rank.values()):
        return PerRankState(files, shards, [])
    with safe_pickle.pickling(_what(live)):
        rest, tensors = placeholders.split(get_state(live, sharded))
    writes: list[Write] = [PickleWrite(path, rest, _what(live), _packages_of(live))]
    if tensors:
        writes.append(OwnTensorWrite.of(item, filenames.tensors_beside(path), tensors))
    return PerRankState(files, shards, writes)


def tensors_of(live: LiveOptimizer) -> list[torch.Tensor]:
    """Return the tensors that a snapshot of this rank's state would copy."""
    with safe_pickle.pickling(_what(live)):
        return list(placeholders.split(get_state(live))[1].values())


def _assign_files(pattern: str, live: LiveOptimizer, ranks: Ranks) -> PerRankFiles:
    """Give each rank a file. Ranks with the same state share that of the first. Every rank must call it."""
    layouts = ranks.gather("layouts", _layout_hash(live, ranks))
    has_replicas = layouts.count(layouts[ranks.rank]) > 1
    mine = safe_pickle.fingerprint(get_state(live), _what(live)) if has_replicas else None
    digests = ranks.gather("state digests", mine)
    writers: dict[tuple[str, str | None], int] = {}
    by_layout: dict[str, str] = {}
    by_rank = {}
    for rank, (layout, digest) in enumerate(zip(layouts, digests, strict=True)):
        path = filenames.for_rank(pattern, writers.setdefault((layout, digest), rank))
        if by_layout.setdefault(layout, path) != path:
            by_rank[rank] = path
    return PerRankFiles(by_layout, by_rank)


def check_picklable(live: LiveOptimizer) -> None:
    """Raise if this rank's state could not be saved. For speed, it tries one value for each slot and type."""
    state = get_state(live)
    samples = {}
    for entry in state["state_dict"].get("state", {}).values():
        for slot, value in entry.items() if isinstance(entry, dict) else [(None, entry)]:
            if type(value) is not torch.Tensor:
                samples[slot, type(value)] = value
    rest = {name: value for name, value in state["state_dict"].items() if name != "state"}
    safe_pickle.encode([rest, state["cuts"], *samples.values()], _what(live), _packages_of(live))


def file_for(source: CheckpointSource, files: PerRankFiles, live: LiveOptimizer) -> str:
    """Return the file with this rank's state. Raises if the checkpoint has none for this layout."""
    path = files.by_layout.get(_layout_hash(live, source.ranks, source))
    if path is None:
        raise mismatch(source, live, "is not element-wise")
    if files.by_rank and not source.has_same_ranks:
        raise mismatch(source, live, "differs by rank")
    return files.by_rank.get(source.ranks.rank, path)


def mismatch(source: CheckpointSource, live: LiveOptimizer, reason: str) -> OptimizerMismatchError:
    """Return the error for state that only another layout could load."""
    return OptimizerMismatchError(
        f"the state of {live.kind} {reason}, so it loads only on the layout that saved it: {source.info.backend} on "
        f"{source.info.ranks} ranks, with the same parameter groups. Resume on that, or set "
        "allow_fresh_optimizer=True to start a new optimizer from the saved weights."
    )


def load(item: str, source: CheckpointSource, path: str, saved: SavedOptimizer, live: LiveOptimizer) -> None:
    """Restore an optimizer, given the file that `file_for` chose. Every rank must call it."""
    live.load_extra_state(saved.metadata.extra)
    source.fetch([path])
    reader = Reader(source.files)

    def read_own(tensors: dict[str, torch.Tensor]) -> None:
        loads = []
        for name, tensor in tensors.items():
            shard = whole_shard(TensorKey(item, name), tensor)
            extent = Extent(ShardSeries(shard.region), filenames.tensors_beside(path), name)
            loads.append(Load(shard, StoredTensor(shard.spec, (extent,))))
        reader.load(loads)

    state = placeholders.join(_unpickle(source.files.path_of(path), live), _device_of(live), read_own)
    sharded = add_sharded_slots(live, state)
    shards = live.shards(item, lambda param: sharded.get(param, {}))
    reader.load(Load(shard, saved.slots[shard.key]) for shard in shards if not shard.region.is_empty)
    set_state(live, state)


def load_whole_file(source: CheckpointSource, live: LiveOptimizer) -> None:
    """Restore the optimizer of a model that is not sharded from stock Trainer's `optimizer.pt`, as Trainer would."""
    path = filenames.WHOLE_OPTIMIZER
    if not source.files.is_on_this_disk(path):
        raise CheckpointError(f"{path} is not element-wise, so every node needs it. Copy it to this one.")
    live.load_state_dict(_unpickle(source.files.path_of(path), live))


def _unpickle(path: Path, live: LiveOptimizer) -> Any:
    return safe_pickle.load(path, _packages_of(live), _device_of(live))


def _device_of(live: LiveOptimizer) -> torch.device:
    return next(live.optimizer_params).param.device


def _layout_hash(live: LiveOptimizer, ranks: Ranks, source: CheckpointSource | None = None) -> str:
    """Return a hash of this rank's layout. Ranks with equal hashes can load each other's state.

    With `source`, it is computed as the release that saved that checkpoint did. Checkpoints store these hashes, so the
    hash of a layout must never change.
    """
    groups = []
    for group in live.groups:
        params = []
        for one in group.optimizer_params:
            segments = source.segments_as_saved(one) if source else one.segments
            described = [[s.name, s.shape, *s.region, s.offset, *s.dim_order] for s in segments or ()]
            described += [[*s.tile] for s in segments or () if s.tile != WHOLE]
            params.append([list(one.at_rest.shape), described])
        groups.append(params)
    outside = None
    if live.params_outside_model:  # Nothing is known of how these are sharded, so only the same rank may load them.
        outside = (ranks.rank, ranks.size, [tuple(param.shape) for param in live.params_outside_model])
    return str(xxhash.xxh3_64_hexdigest(json.dumps([groups, outside]).encode()))


def _packages_of(live: LiveOptimizer) -> set[str]:
    """Return the packages of the optimizer's classes, whose objects its state may hold, such as GaLore's projectors."""
    return {kind.__module__.partition(".")[0] for kind in type(live.optimizer).__mro__} - _FRAMEWORKS


def _what(live: LiveOptimizer) -> str:
    return f"the state of {live.kind}"
