"""DeepSpeed's `global_step` folders: each rank's flat partitions of the master weights and of the optimizer's slots."""

import itertools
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
    StoredWeights,
    extra_state_in,
    joined,
    read_one,
    require,
    stored,
)
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.names import LOSS_SCALER_FIELDS, plain_name
from trainer_fsdp_fix.sharding.region import Region

_ENGINE_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


class ZeRO(NamedTuple):
    stage: int
    ranks: int
    weights: StoredWeights
    optimizer: StoredOptimizer
    scheduler: dict[str, Any] | None


class _Part(NamedTuple):
    """`length` elements of a parameter, which lie from `offset` on in a rank's partition number `flat`."""

    rank: int
    flat: int
    offset: int
    length: int


def read(file_set: FileSet, folder: str) -> ZeRO:
    paths = _rank_files(file_set, folder)
    ranks = [content["optimizer_state_dict"] for content in file_set.read(torch_save.read, [(path,) for path in paths])]
    is_stage_3 = "fp32_flat_groups" in ranks[0]
    model_paths = [f"{folder}/zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(len(paths))]
    model_paths = model_paths if is_stage_3 else [f"{folder}/mp_rank_00_model_states.pt"]
    require(file_set, model_paths)
    models = file_set.read(torch_save.read, [(path,) for path in model_paths])
    flats = models[0]["param_shapes"]
    shapes = {name: shape for flat in flats for name, shape in flat.items()}
    masters = [rank["fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"] for rank in ranks]
    if is_stage_3:
        parts = _stage_3_parts(flats, len(paths))
    else:
        parts = _stage_1_parts(flats, masters, ranks[0].get("param_alignment_paddings"))
    inner = [rank["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"] for rank in ranks]

    def gathered(name: str, partitions: list[TensorInFile]) -> StoredTensor:
        return _joined(
            name, shapes[name], [(paths[p.rank], partitions[p.rank], p.offset, p.length) for p in parts[name]]
        )

    def slot_of(name: str, number: int, slot: str) -> Any:
        values = [one["state"][number][slot] for one in inner]
        if not (isinstance(values[0], TensorInFile) and values[0].spec.shape):
            return getattr(values[0], "value", values[0])
        for rank, master, value in zip(ranks, masters, values, strict=True):
            padding = 0 if is_stage_3 else rank["group_paddings"][number]
            if value.spec.numel - master[number].spec.numel not in (0, padding):
                return value  # Not element-wise, like Muon's momentum at stages 1 and 2. A resume refuses it.
        return gathered(name, values)

    tensors = dict(_unoptimised(model_paths, models, is_stage_3=is_stage_3))
    state: dict[Any, dict[str, Any]] = {}
    for number, flat in enumerate(flats):
        for name in flat:
            tensors[plain_name(name)] = gathered(name, [master[number] for master in masters])
            state[plain_name(name)] = {slot: slot_of(name, number, slot) for slot in inner[0]["state"].get(number, ())}
    for alias, name in (models[0].get("shared_params") or {}).items():
        if name in shapes:
            tensors.pop(alias, None)
    groups = [
        {**g, "params": [plain_name(name) for n in g["params"] for name in flats[n]]} for g in inner[0]["param_groups"]
    ]
    scaler = getattr(ranks[0].get("loss_scaler"), "state", None) or {}
    extra = {
        "engine": {name: models[0][name] for name in _ENGINE_COUNTERS if name in models[0]},
        "loss_scaler": {n: scaler[n] for n in LOSS_SCALER_FIELDS if scaler.get("dynamic")},
    }
    stage = 3 if is_stage_3 else int(getattr(ranks[0].get("zero_stage"), "args", [ranks[0].get("zero_stage", 1)])[0])
    weights = StoredWeights(
        folder, tensors, live_names=True, extra_state=extra_state_in(model_paths[0], models[0]["module"] or {})
    )
    return ZeRO(stage, len(paths), weights, StoredOptimizer(state, groups, extra), models[0].get("lr_scheduler"))


def _rank_files(file_set: FileSet, folder: str) -> list[str]:
    pattern = re.compile(rf"{re.escape(folder)}/((?:bf16_)?)zero_pp_rank_\d+_mp_rank_(\d+)_optim_states\.pt")
    found = [match for path in file_set.sizes if (match := pattern.fullmatch(path))]
    if not found:
        raise DamagedCheckpointError(f"{folder} has no *_optim_states.pt file, which is where ZeRO keeps the weights.")
    if any(int(match[2]) for match in found):
        raise UnsupportedSetupError(
            f"{folder} was written with model parallelism. Convert it with DeepSpeed's own tools."
        )
    counts = read_one(file_set, torch_save.read, found[0][0])["optimizer_state_dict"]["partition_count"]
    count = max(counts) if isinstance(counts, list) else counts
    paths = [f"{folder}/{found[0][1]}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(count)]
    require(file_set, paths)
    return paths


def _stage_1_parts(flats: list[Any], masters: list[Any], paddings: list[list[int]] | None) -> dict[str, list[_Part]]:
    """`flats` lists the parameters in the order of the buffer, of which the ranks' `masters` are consecutive parts.

    The files also have a table of places, `param_slice_mappings`, but it is wrong under `round_robin_gradients`.
    """
    parts = defaultdict(list)
    for flat, shapes in enumerate(flats):
        borders = [0, *itertools.accumulate(master[flat].spec.numel for master in masters)]
        start = 0
        for index, (name, shape) in enumerate(shapes.items()):
            param = Region.at(start, math.prod(shape))
            for rank, partition in enumerate(itertools.starmap(Region, itertools.pairwise(borders))):
                if not (shared := param.intersect(partition)).is_empty:
                    parts[name].append(_Part(rank, flat, shared.relative_to(partition).start, shared.numel))
            start = param.stop + (paddings[flat][index] if paddings else 0)
    return parts


def _stage_3_parts(flats: list[Any], ranks: int) -> dict[str, list[_Part]]:
    parts = {}
    for flat, shapes in enumerate(flats):
        offset = 0
        for name, shape in shapes.items():
            lengths = _shares(math.prod(shape), ranks)
            parts[name] = [_Part(rank, flat, offset, length) for rank, length in enumerate(lengths)]
            offset += lengths[0]
    return parts


def _shares(numel: int, ranks: int) -> list[int]:
    return [Region.even_share(numel, rank, ranks).numel for rank in range(ranks)]


def _unoptimised(paths: list[str], models: list[Any], *, is_stage_3: bool) -> Iterator[tuple[str, StoredTensor]]:
    """Buffers and frozen weights. Stage 3 leaves empty stand-ins for all parameters in its module state."""
    for name, value in (models[0]["module"] or {}).items():
        if (
            isinstance(value, TensorInFile)
            and not name.endswith(EXTRA_STATE)
            and (not is_stage_3 or name in models[0]["buffer_names"])
        ):
            yield plain_name(name), stored(paths[0], name, value)
    for name, shape in ((is_stage_3 and models[0].get("frozen_param_shapes")) or {}).items():
        lengths = _shares(math.prod(shape), len(paths))
        fragments = [model["frozen_param_fragments"][name] for model in models]
        yield (
            plain_name(name),
            _joined(name, shape, list(zip(paths, fragments, [0] * len(paths), lengths, strict=True))),
        )


def _joined(name: str, shape: Any, parts: list[tuple[str, TensorInFile, int, int]]) -> StoredTensor:
    """Each part is (file, partition, offset in it, length), in the order of the ranks."""
    start, placed = 0, []
    for path, partition, offset, length in parts:
        placed.append((start, length, path, partition, offset))
        start += length
    return joined(name, shape, placed, parts[0][1].spec.dtype)
