"""Presents another program's checkpoint as one of ours, so that loading stays one path."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer_fsdp_fix.checkpoint.state.param_groups import NOT_STATE
from trainer_fsdp_fix.errors import CheckpointError, OptimizerMismatchError
from trainer_fsdp_fix.formats import safe_pickle, torch_save
from trainer_fsdp_fix.formats.external.base import FileSet, StoredOptimizer
from trainer_fsdp_fix.formats.external.detect import ExternalContents
from trainer_fsdp_fix.formats.filenames import for_rank
from trainer_fsdp_fix.formats.manifest import FileRecord, Manifest, Placement
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.checksum import Digest

_SMALL_STATE = re.compile(r"(scheduler|dl_state_dict)(_\d+)?\.(pt|bin)|scaler\.pt|custom_checkpoint_\d+\.pkl")
_RANDOM_STATE = re.compile(r"(?:rng_state|random_states)(?:_(\d+))?\.(?:pth|pkl)")

Groups = Sequence[Sequence[str]]


def manifest_of(found: ExternalContents, file_set: FileSet) -> Manifest:
    """It lists no tensor yet: their names depend on the model that they are loaded into."""
    info = {"backend": found.backend, "ranks": found.ranks, "owners": [*found.weights, *found.optimizers]}
    with contextlib.suppress(CheckpointError, AttributeError, KeyError, TypeError):
        args = file_set.read(torch_save.read, [("training_args.bin",)])[0].state
        per_rank = args["per_device_train_batch_size"] * max(1, args["_n_gpu"]) * args["gradient_accumulation_steps"]
        info["global_batch"] = per_rank * found.ranks
    records = {path: FileRecord(Digest(size, ()), Placement.ANY) for path, size in file_set.sizes.items()}
    return Manifest("", 0, info, records, {})


def small_state(found: ExternalContents, file_set: FileSet) -> dict[str, Any]:
    """Schedulers, scaler and registered objects under their own names, and random states under ours."""
    paths = [path for path in file_set.sizes if _SMALL_STATE.fullmatch(path) or _RANDOM_STATE.fullmatch(path)]
    objects = {"scheduler.pt": found.scheduler} if found.scheduler else {}
    for path, value in zip(paths, file_set.read(safe_pickle.load, [(path,) for path in paths]), strict=True):
        if match := _RANDOM_STATE.fullmatch(path):
            objects[for_rank("rng/rank-*.pt", int(match[1] or 0))] = _random_state(value, int(match[1] or 0))
        else:
            objects[path] = value
    return objects


def named_optimizer(
    saved: StoredOptimizer, item: str, shapes: Mapping[str, tuple[int, ...]], orders: Iterable[Groups], prefix: str = ""
) -> tuple[dict[str, Any], dict[TensorKey, StoredTensor]]:
    """The summary and slots, as we store them. `orders` are the groups that indices may refer to, likeliest first."""
    params = [param for group in saved.groups for param in group["params"]]
    if all(isinstance(param, str) for param in params):
        namings = [{param: prefix + param for param in (*params, *saved.state)}]
    else:
        lengths = [len(group["params"]) for group in saved.groups if group["params"]]
        orders = [[group.get("param_names", ()) for group in saved.groups], *orders]
        fitting = (order for order in orders if [len(group) for group in order if group] == lengths)
        namings = [dict(zip(params, (name for group in order for name in group), strict=True)) for order in fitting]
    names = next((names for names in namings if _is_elementwise(saved, names, shapes)), None)
    if names is None:
        raise OptimizerMismatchError(
            "its optimizer state does not fit this run's parameters, or is not element-wise. Use the model and the "
            "parameter groups that saved it, or set allow_fresh_optimizer=True to start a new optimizer."
        )
    slots = {
        TensorKey(item, names[param], slot): value
        for param, state in saved.state.items()
        for slot, value in state.items()
    }
    tensors = {key: value for key, value in slots.items() if isinstance(value, StoredTensor)}
    counters: dict[str, dict[str, Any]] = {}
    for key, value in slots.items():
        if key not in tensors:
            counter = (value.item(), value.dtype, False) if isinstance(value, torch.Tensor) else (value, None, False)
            counters.setdefault(key.name, {})[key.slot] = counter
    groups = [
        {"names": [names[param] for param in group["params"]], "options": _options(group)} for group in saved.groups
    ]
    dtypes = {key.name: tensor.spec.dtype for key, tensor in tensors.items()}
    return {"class": None, "groups": groups, "extra": saved.extra, "dtypes": dtypes, "counters": counters}, tensors


def share_file(name: str, folder: Path, file_set: FileSet, *, is_first_on_disk: bool) -> None:
    """A collective: put a small file on the nodes that lack it, for code that reads it by path on every rank."""
    if name in file_set.sizes:
        (data,) = file_set.read(Path.read_bytes, [(name,)])
        if is_first_on_disk and not (folder / name).exists():
            files.write_file(folder / name, data)


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in group.items() if name not in NOT_STATE}
    return {name: getattr(value, "value", value) for name, value in options.items()}


def _is_elementwise(saved: StoredOptimizer, names: Mapping[Any, str], shapes: Mapping[str, tuple[int, ...]]) -> bool:
    def fits(value: Any, shape: tuple[int, ...] | None) -> bool:
        if isinstance(value, StoredTensor):
            return value.spec.shape == shape and value.spec.dtype.is_floating_point
        return value is None or isinstance(value, torch.Tensor | int | float)

    return all(
        fits(value, shapes.get(names.get(param, "")))
        for param, state in saved.state.items()
        for value in state.values()
    )


def _random_state(saved: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """Trainer and accelerate have different names for the same things."""
    kind, keys, *rest = saved.get("numpy") or saved["numpy_random_seed"]
    gpu = saved.get("cuda", saved.get("torch_cuda_manual_seed"))
    gpu = gpu[rank % len(gpu)] if isinstance(gpu, list) and gpu else gpu  # The states of all the node's GPUs.
    now = {
        "python": saved.get("python") or saved["random_state"],
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "cpu": saved.get("cpu", saved.get("torch_manual_seed")),
        "devices": [("cuda", gpu)] if isinstance(gpu, torch.Tensor) else [],
    }
    return {"now": now, "step": saved.get("step", 0)}
