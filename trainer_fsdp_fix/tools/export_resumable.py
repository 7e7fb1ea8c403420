"""`export --resumable`: the rest of a folder that stock `Trainer` resumes in one process."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from trainer_fsdp_fix.checkpoint.load import external
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.save.writes import SliceEntry, TensorFile
from trainer_fsdp_fix.checkpoint.state import param_groups, rng
from trainer_fsdp_fix.checkpoint.state.master_weights import has_masters
from trainer_fsdp_fix.errors import DamagedCheckpointError, OptimizerMismatchError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER
from trainer_fsdp_fix.tools.export_model import stream
from trainer_fsdp_fix.tools.inspection import Found

# What torch's AdamW expects in a group, and DeepSpeed's does not record.
_ADAMW_OPTIONS = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}


def write_training_state(found: Found, model: LiveModel | None, folder: Path) -> None:
    checkpoint = found.checkpoint
    if found.bad_files or (found.problems and not found.can_read(OPTIMIZER)):
        raise DamagedCheckpointError(f"{found.name} cannot be resumed: {listing(found.problems, 4, ' ')}")
    if not (checkpoint and found.can_read(OPTIMIZER) and found.trainer_state):
        raise OptimizerMismatchError(
            f"{found.name} lacks the optimizer's state or {TRAINER_STATE_NAME}. Leave out --resumable."
        )
    if has_masters(checkpoint, MODEL):
        raise OptimizerMismatchError(
            f"the optimizer's state in {found.name} goes with master weights that differ from the model's, and stock "
            "Trainer cannot keep both in one process. Leave out --resumable, or resume with this package."
        )
    if checkpoint.external:
        checkpoint.objects.update(external.small_state(checkpoint.external, found.file_set))
    if checkpoint.external and OPTIMIZER_NAME in found.file_set.sizes:
        shutil.copyfile(checkpoint.path_of(OPTIMIZER_NAME), folder / OPTIMIZER_NAME)
        matches = []
    else:
        matches = _write_optimizer(checkpoint, model, folder)
    if scheduler := checkpoint.read(SCHEDULER_NAME):
        torch.save(param_groups.regrouped(scheduler, matches) if matches else scheduler, folder / SCHEDULER_NAME)
    if scaler := checkpoint.read(SCALER_NAME):
        torch.save(scaler, folder / SCALER_NAME)
    if saved := rng.read_own(checkpoint):
        kind, keys, *rest = saved["now"]["numpy"]
        state = {
            **saved["now"],
            "numpy": (kind, np.array(keys, dtype=np.uint32), *rest),
            **dict(saved["now"]["devices"][:1]),
        }
        torch.save(state, folder / "rng_state.pth")
    shutil.copyfile(checkpoint.path_of(TRAINER_STATE_NAME), folder / TRAINER_STATE_NAME)


def _write_optimizer(checkpoint: Checkpoint, model: LiveModel | None, folder: Path) -> list[int]:
    """The slots pass through a mapped file, since `torch.save` wants them all at once. Returns each group's origin."""
    if checkpoint.external:
        saved = checkpoint.external.optimizers[OPTIMIZER]
        shapes = {
            name: t.spec.shape for name, slots in saved.state.items() for t in slots.values() if hasattr(t, "spec")
        }
        summary, slots = external.named_optimizer(saved, OPTIMIZER, shapes, ())
    else:
        summary = checkpoint.read(f"{OPTIMIZER}/state.pt")
        slots = {key: tensor for key, tensor in checkpoint.manifest.tensors.items() if key.item == OPTIMIZER}
    if "opaque" in summary:
        raise OptimizerMismatchError(f"the state of {summary['class']} is not element-wise. Leave out --resumable.")
    names = _stock_groups([group["names"] for group in summary["groups"]], model)
    matches = param_groups.match_groups(names, summary["groups"])
    index = {name: number for number, name in enumerate(name for group in names for name in group)}
    state: dict[int, dict[str, Any]] = {
        index[name]: {
            slot: torch.tensor(float(value)) if slot == "step" or dtype else value
            for slot, (value, dtype, _) in counters.items()
        }
        for name, counters in summary["counters"].items()
    }
    scratch = folder / "slots.safetensors"
    entries = [SliceEntry.whole(f"{key.name}/{key.slot}", tensor.spec, key) for key, tensor in slots.items()]
    stream(checkpoint, slots, [TensorFile.of(scratch.name, entries)], folder)
    for entry, tensor in safetensors.torch.load_file(scratch).items():
        name, _, slot = entry.rpartition("/")
        state.setdefault(index[name], {})[slot] = tensor
    options = [summary["groups"][match]["options"] for match in matches]
    groups = [
        {**(_ADAMW_OPTIONS if "betas" in own else {}), **own, "params": [index[name] for name in group]}
        for group, own in zip(names, options, strict=True)
    ]
    torch.save({"state": state, "param_groups": groups}, folder / OPTIMIZER_NAME)
    scratch.unlink()
    return matches


def _stock_groups(saved: list[list[str]], model: LiveModel | None) -> list[list[str]]:
    """More than two groups come from a subclass, which will make the same ones again."""
    if model is None or len(saved) > 2:
        return saved + [[]] * (2 - len(saved))
    trained = {name for group in saved for name in group}
    return [[name for name in group if name in trained] for group in compat.decay_groups(model.module)]
