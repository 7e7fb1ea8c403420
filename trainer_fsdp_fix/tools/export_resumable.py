"""Implements `export --resumable`: writes the training state with which stock `Trainer` resumes in one process."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from trainer_fsdp_fix.backends.optimizer import BITSANDBYTES
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource, SavedOptimizer
from trainer_fsdp_fix.checkpoint.save.writes import SliceEntry, TensorFile
from trainer_fsdp_fix.checkpoint.state import param_groups, rng
from trainer_fsdp_fix.checkpoint.state.master_weights import has_masters
from trainer_fsdp_fix.errors import DamagedCheckpointError, OptimizerMismatchError
from trainer_fsdp_fix.formats.filenames import SCALER, SCHEDULER, TRAINER_STATE, WHOLE_OPTIMIZER
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER
from trainer_fsdp_fix.tools.inspection import Found
from trainer_fsdp_fix.tools.streaming import stream

# What torch's AdamW expects in a group, and DeepSpeed's does not record.
_ADAMW_OPTIONS = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}


def write_training_state(found: Found, source: CheckpointSource, model: LiveModel | None, folder: Path) -> None:
    """Write the optimizer, scheduler, scaler, random state and trainer state under stock's file names.

    The checkpoint must have passed `require_resumable`.

    Raises:
        OptimizerMismatchError: If it has no optimizer state that one process could load.
    """
    matches = None
    if not source.has_manifest and WHOLE_OPTIMIZER in source.files:
        shutil.copyfile(source.files.path_of(WHOLE_OPTIMIZER), folder / WHOLE_OPTIMIZER)
    else:
        matches = _write_optimizer(source, model, folder)
    if scheduler := source.read_state(SCHEDULER):
        torch.save(param_groups.regrouped(scheduler, matches) if matches else scheduler, folder / SCHEDULER)
    if scaler := source.read_state(SCALER):
        torch.save(scaler, folder / SCALER)
    if saved := rng.read_own(source):
        torch.save(_stock_random_state(saved["now"]), folder / "rng_state.pth")
    shutil.copyfile(source.files.path_of(TRAINER_STATE), folder / TRAINER_STATE)


def require_resumable(found: Found, source: CheckpointSource) -> None:
    """Raise if a file is bad, or the checkpoint lacks what stock Trainer needs. No file is read for it."""
    if found.bad_files or (found.problems and not found.can_read(OPTIMIZER)):
        raise DamagedCheckpointError(f"{found.name} cannot be resumed: {listing(found.problems, 4, ' ')}")
    if not (found.can_read(OPTIMIZER) and found.trainer_state):
        raise OptimizerMismatchError(
            f"{found.name} lacks the optimizer's state or {TRAINER_STATE}. Leave out --resumable."
        )
    if has_masters(source, MODEL):
        raise OptimizerMismatchError(
            f"the optimizer's state in {found.name} goes with master weights that differ from the model's, and stock "
            "Trainer cannot keep both in one process. Leave out --resumable, or resume with this package."
        )


def _stock_random_state(state: rng.RandomState) -> dict[str, Any]:
    """Convert a random state to stock's form, which has NumPy's keys as an array and a GPU's state under its type."""
    kind, keys, *rest = state["numpy"]
    return {**state, "numpy": (kind, np.array(keys, dtype=np.uint32), *rest), **dict(state["devices"][:1])}


def _write_optimizer(source: CheckpointSource, model: LiveModel | None, folder: Path) -> list[int]:
    """Write `optimizer.pt` with the groups that stock will make. Returns the saved group that each continues."""
    saved = source.optimizer(OPTIMIZER)
    if saved.metadata.per_rank:
        raise OptimizerMismatchError(f"the state of {saved.metadata.kind} is not element-wise. Leave out --resumable.")
    names = _stock_groups([group.names for group in saved.metadata.groups], model)
    matches = param_groups.match_groups(names, saved.metadata.groups)
    index = {name: number for number, name in enumerate(name for group in names for name in group)}
    groups = []
    for group, match in zip(names, matches, strict=True):
        options = saved.metadata.groups[match].options
        defaults = _ADAMW_OPTIONS if "betas" in options else {}
        groups.append({**defaults, **options, "params": [index[name] for name in group]})
    # `torch.save` wants all tensors at once, so they are mapped from a file.
    scratch = folder / "slots.safetensors"
    entries = [SliceEntry.whole(f"{key.name}/{key.slot}", tensor.spec, key) for key, tensor in saved.slots.items()]
    stream(source, saved.slots, [TensorFile.of(scratch.name, entries)], folder)
    state = _state_by_index(saved, safetensors.torch.load_file(scratch), index)
    torch.save({"state": state, "param_groups": groups}, folder / WHOLE_OPTIMIZER)
    scratch.unlink()
    return matches


def _state_by_index(
    saved: SavedOptimizer, tensors: Mapping[str, torch.Tensor], index: Mapping[str, int]
) -> dict[int, dict[str, Any]]:
    """Return the `state` of an optimizer's state dict. `tensors` are its slots, under the names `parameter/slot`."""
    state: dict[int, dict[str, Any]] = {}
    in_tensors = () if str(saved.metadata.kind).startswith(BITSANDBYTES) else ("step",)
    for name, scalars in saved.metadata.scalars.items():
        state[index[name]] = {
            slot: torch.tensor(float(value)) if value is not None and (slot in in_tensors or dtype) else value
            for slot, (value, dtype, _) in scalars.items()
        }
    for entry, tensor in tensors.items():
        name, _, slot = entry.rpartition("/")
        state.setdefault(index[name], {})[slot] = tensor
    return state


def _stock_groups(saved: list[list[str]], model: LiveModel | None) -> list[list[str]]:
    """Return the groups that the resuming trainer will have. More than two come from a subclass, and are kept."""
    if model is None or len(saved) > 2:
        return saved + [[]] * (2 - len(saved))  # Stock makes two groups, even if one is empty.
    trained = {name for group in saved for name in group}
    return [[name for name in group if name in trained] for group in compat.decay_groups(model.module)]
