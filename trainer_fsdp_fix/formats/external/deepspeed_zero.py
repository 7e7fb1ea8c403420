"""Reads DeepSpeed's `global_step` folders.

ZeRO lays the trainable parameters end to end in flat buffers, and each rank saves its partition of every buffer: the
master weights, and each slot of the optimizer. Stages 1 and 2 cut a buffer as a whole, so a parameter lies on one rank
or a few. Stage 3 cuts every parameter evenly, and pads the last ranks' shards.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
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
    read_each,
    read_one,
    whole_tensor,
)
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.names import LOSS_SCALER_FIELDS, plain_name
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorSpec

_ENGINE_COUNTERS = ("global_steps", "global_samples", "skipped_steps")

_Buffers = list[dict[str, tuple[int, ...]]]
"""For each flat buffer, the names and shapes of its parameters, in the order in which they lie there."""


class ZeROCheckpoint(NamedTuple):
    """What a `global_step` folder holds. The trainable weights are the master weights."""

    stage: int
    ranks: int
    weights: StoredWeights
    optimizer: StoredOptimizer
    scheduler: dict[str, Any] | None


class _OptimizerFile(NamedTuple):
    """One rank's `*_optim_states.pt`. `state` is the state dict of DeepSpeed's wrapper around the optimizer."""

    path: str
    state: dict[str, Any]

    @property
    def stage(self) -> int:
        if "fp32_flat_groups" in self.state:
            return 3
        stage = self.state.get("zero_stage", 1)
        return int(stage.args[0] if isinstance(stage, torch_save.Placeholder) else stage)  # It may be an enum.

    @property
    def masters(self) -> list[TensorInFile]:
        """The rank's partition of the master weights of each buffer."""
        return self.state["fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"]

    @property
    def inner(self) -> dict[str, Any]:
        """The state dict of the wrapped optimizer, which has one parameter for each buffer."""
        return self.state["optimizer_state_dict" if self.stage == 3 else "base_optimizer_state"]

    def is_elementwise(self, buffer: int, slot: TensorInFile) -> bool:
        """Return whether a slot is as long as the master weights, which stages 1 and 2 save without their padding."""
        padding = 0 if self.stage == 3 else self.state["group_paddings"][buffer]
        return slot.spec.numel - self.masters[buffer].spec.numel in (0, padding)


class _ModelFile(NamedTuple):
    """A `*_model_states.pt`. At stage 3 each rank writes one, and at the other stages only rank 0 does."""

    path: str
    state: dict[str, Any]

    @property
    def module(self) -> dict[str, Any]:
        """The model's state dict."""
        return self.state["module"] or {}


class _Shard(NamedTuple):
    """A region of a parameter, which lies from `offset` on in the partition of `rank`."""

    rank: int
    region: Region
    offset: int


class _Param(NamedTuple):
    """A parameter, and where its shards lie in the ranks' partitions."""

    name: str
    shape: tuple[int, ...]
    shards: list[_Shard]

    def locate(self, paths: list[str], partitions: list[TensorInFile]) -> StoredTensor:
        """Describe the parameter's elements in one buffer, given each rank's file and its partition there."""
        parts = [StoredPart(region, paths[rank], partitions[rank], offset) for rank, region, offset in self.shards]
        return join_parts(self.name, TensorSpec(partitions[0].spec.dtype, tuple(self.shape)), parts)


def read(file_set: FileSet, folder: str) -> ZeROCheckpoint:
    """Locate the weights and the optimizer's state in one `global_step` folder."""
    files = _read_optimizer_files(file_set, folder)
    paths, stage = [file.path for file in files], files[0].stage
    models = _read_model_files(file_set, folder, stage, len(files))
    _refuse_model_parallelism(folder, models[0])
    buffers: _Buffers = models[0].state["param_shapes"]
    shards = _stage_3_shards(buffers, len(files)) if stage == 3 else _stage_1_shards(buffers, files)

    tensors = dict(_tensors_without_masters(models, stage))
    state: dict[Any, dict[str, Any]] = {}
    for buffer, shapes in enumerate(buffers):
        masters, slots = [file.masters[buffer] for file in files], files[0].inner["state"].get(buffer, ())
        for name, shape in shapes.items():
            param = _Param(name, shape, shards[name])
            tensors[plain_name(name)] = param.locate(paths, masters)
            state[plain_name(name)] = {slot: _read_slot(files, buffer, param, slot) for slot in slots}
    # The model's state dict has a tied weight under its other names too, but rounded to 16 bits.
    for alias, name in (models[0].state.get("shared_params") or {}).items():
        if any(name in shapes for shapes in buffers):
            tensors.pop(alias, None)

    groups = [
        {**group, "params": [plain_name(name) for buffer in group["params"] for name in buffers[buffer]]}
        for group in files[0].inner["param_groups"]
    ]
    weights = StoredWeights(
        folder, tensors, live_names=True, extra_state=extra_state_in(models[0].path, models[0].module)
    )
    optimizer = StoredOptimizer(state, groups, _counters_and_loss_scale(files[0], models[0]))
    return ZeROCheckpoint(stage, len(files), weights, optimizer, models[0].state.get("lr_scheduler"))


def _read_optimizer_files(file_set: FileSet, folder: str) -> list[_OptimizerFile]:
    """Read every rank's file. Any one of them says how many there must be."""
    pattern = re.compile(
        rf"{re.escape(folder)}/(?P<prefix>(bf16_)?)zero_pp_rank_\d+_mp_rank_(?P<model_rank>\d+)_optim_states\.pt"
    )
    found = [match for path in file_set.sizes if (match := pattern.fullmatch(path))]
    if not found:
        raise DamagedCheckpointError(f"{folder} has no *_optim_states.pt file, which is where ZeRO keeps the weights.")
    if any(int(match["model_rank"]) for match in found):
        raise _unsupported(folder, "model")
    counts = read_one(file_set, torch_save.read, found[0].string)["optimizer_state_dict"]["partition_count"]
    ranks = max(counts) if isinstance(counts, list) else counts
    paths = [f"{folder}/{found[0]['prefix']}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(ranks)]
    contents = read_each(file_set, torch_save.read, paths)
    return [_OptimizerFile(path, saved["optimizer_state_dict"]) for path, saved in zip(paths, contents, strict=True)]


def _read_model_files(file_set: FileSet, folder: str, stage: int, ranks: int) -> list[_ModelFile]:
    if stage == 3:
        paths = [f"{folder}/zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(ranks)]
    else:
        paths = [f"{folder}/mp_rank_00_model_states.pt"]
    contents = read_each(file_set, torch_save.read, paths)
    return [_ModelFile(path, saved) for path, saved in zip(paths, contents, strict=True)]


def _refuse_model_parallelism(folder: str, model: _ModelFile) -> None:
    """Raise if the ranks had different parameters under the same names, whose partitions must not be joined."""
    if model.state.get("mp_world_size", 1) > 1:
        raise _unsupported(folder, "model")
    if model.state.get("num_experts") or model.state.get("ds_autoep_layers"):
        raise _unsupported(folder, "expert")


def _unsupported(folder: str, kind: str) -> UnsupportedSetupError:
    return UnsupportedSetupError(
        f"{folder} was written with {kind} parallelism. Convert it with DeepSpeed's own tools."
    )


def _stage_1_shards(buffers: _Buffers, files: list[_OptimizerFile]) -> dict[str, list[_Shard]]:
    """Return each parameter's shards at stages 1 and 2: its overlaps with the ranks' consecutive partitions.

    The files also have a table of these, `param_slice_mappings`, but it is wrong under `round_robin_gradients`.
    """
    paddings = files[0].state.get("param_alignment_paddings")
    shards = defaultdict(list)
    for buffer, shapes in enumerate(buffers):
        partitions, start = [], 0
        for file in files:
            partitions.append(Region.at(start, file.masters[buffer].spec.numel))
            start = partitions[-1].stop
        start = 0
        for index, (name, shape) in enumerate(shapes.items()):
            param = Region.at(start, math.prod(shape))
            for rank, partition in enumerate(partitions):
                overlap = param.intersect(partition)
                if not overlap.is_empty:
                    shards[name].append(_Shard(rank, overlap.relative_to(param), overlap.relative_to(partition).start))
            start = param.stop + (paddings[buffer][index] if paddings else 0)
    return shards


def _stage_3_shards(buffers: _Buffers, ranks: int) -> dict[str, list[_Shard]]:
    """Return each parameter's shards at stage 3, where it takes the same room in every rank's partition."""
    shards = {}
    for shapes in buffers:
        offset = 0
        for name, shape in shapes.items():
            shards[name] = _even_shards(shape, ranks, offset)
            offset += shards[name][0].region.numel
    return shards


def _even_shards(shape: tuple[int, ...], ranks: int, offset: int = 0) -> list[_Shard]:
    return [_Shard(rank, Region.even_share(math.prod(shape), rank, ranks), offset) for rank in range(ranks)]


def _read_slot(files: list[_OptimizerFile], buffer: int, param: _Param, slot: str) -> Any:
    """Return one slot of a parameter's optimizer state: a `StoredTensor`, or the value of a scalar such as `step`."""
    values = [file.inner["state"][buffer][slot] for file in files]
    if not isinstance(values[0], TensorInFile):
        return values[0]
    if not values[0].spec.shape:
        return values[0].value
    for file, value in zip(files, values, strict=True):
        if not file.is_elementwise(buffer, value):
            # Muon's momentum at stages 1 and 2 is such a slot. It stays a `TensorInFile`, which a resume refuses.
            return value
    return param.locate([file.path for file in files], values)


def _tensors_without_masters(models: list[_ModelFile], stage: int) -> Iterator[tuple[str, StoredTensor]]:
    """Yield the buffers and frozen weights. Below stage 3, 16-bit copies of the trainable weights come with them."""
    first = models[0]
    for name, value in first.module.items():
        if not isinstance(value, TensorInFile) or name.endswith(EXTRA_STATE):
            continue
        # At stage 3, the state dict has an empty tensor for each parameter.
        if stage < 3 or name in first.state["buffer_names"]:
            yield plain_name(name), whole_tensor(first.path, name, value)
    if stage == 3:
        for name, shape in (first.state.get("frozen_param_shapes") or {}).items():
            param = _Param(name, shape, _even_shards(shape, len(models)))
            fragments = [model.state["frozen_param_fragments"][name] for model in models]
            yield plain_name(name), param.locate([model.path for model in models], fragments)


def _counters_and_loss_scale(optimizer: _OptimizerFile, model: _ModelFile) -> dict[str, Any]:
    scaler = getattr(optimizer.state.get("loss_scaler"), "state", None) or {}
    return {
        "engine": {name: model.state[name] for name in _ENGINE_COUNTERS if name in model.state},
        "loss_scaler": {name: scaler[name] for name in LOSS_SCALER_FIELDS} if scaler.get("dynamic") else {},
    }
