"""`load_pretrained`: ordinary weights into a model that is sharded already."""

import os
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.meta_device import materialise
from trainer_fsdp_fix.checkpoint.layout_check import check_layout
from trainer_fsdp_fix.checkpoint.load import migration, opening
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.load.reader import fill
from trainer_fsdp_fix.checkpoint.state.module_state import load_own_state
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, NoCheckpointError
from trainer_fsdp_fix.formats.external.base import StoredWeights
from trainer_fsdp_fix.hf.weights import init_missing
from trainer_fsdp_fix.hf.weights.download import download_weights
from trainer_fsdp_fix.hf.weights.hub_files import ModelFilesCache
from trainer_fsdp_fix.hf.weights.key_mapping import match
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.sharding.shard import TensorKey


class LoadReport(NamedTuple):
    """Weights that were not in the files, stored tensors that were not used, and weights stored in another shape."""

    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]


def load_pretrained(
    model: nn.Module,
    name_or_folder: str | os.PathLike[str],
    *,
    strict: bool = True,
    revision: str | None = None,
    timeout: float | None = None,
) -> LoadReport:
    """Fill a model from a Hub name, a folder or a file, each rank reading only its share. Every rank must call it.

    The model may be sharded by FSDP1, FSDP2 or ZeRO-3, and may be on the meta device. Its parameters stay the same
    objects, so an optimizer that exists already stays valid. One node having the files is enough.

    Without `strict`, missing and misshapen weights are initialised as in a new model, the same on all ranks.
    `timeout` is the seconds to wait for another rank; by default, `--fsdp_safe_timeout` or `FSDP_SAFE_TIMEOUT`.
    """
    config = flags.configured()
    ranks = registry.job_ranks(config.timeout if timeout is None else timeout)
    path, only = _locate(os.fspath(name_or_folder), revision, ranks)
    checkpoint = opening.open_checkpoint(path, ranks, copy_count=None, item=MODEL, only=only)
    began = time.perf_counter()
    with ranks.together(f"load the weights of {Path(name_or_folder).name}"):
        live = LiveModel(backend_of(model))
        migration.migrate(checkpoint, {MODEL: live.backend})
        tensors, unexpected, optional = match(weights_in(checkpoint), live, ModelFilesCache().of(live, ranks, hub=True))
        shapes = {weight.name: weight.spec.shape for weight in live.weights}
        misshapen = [name for name, tensor in tensors.items() if tensor.spec.shape != shapes[name]]
        report = LoadReport(
            [name for name in shapes if name not in tensors and name not in optional], unexpected, misshapen
        )
        if strict and any(report):
            wrong = [
                f"{n} is {list(tensors[n].spec.shape)} in the files and {list(shapes[n])} in the model"
                for n in misshapen
            ]
            kinds = {"missing": report.missing, "unexpected": unexpected, "misshapen": wrong}
            faults = "; ".join(f"{kind}: {listing(names)}" for kind, names in kinds.items() if names)
            raise CheckpointError(
                f"they do not match the model. {faults}. "
                "Nothing was changed. Build the model from the same config, or pass strict=False."
            )
        new_buffers = init_missing.unsaved_buffers(live)
        del live  # Its views would keep the tensors on the meta device from being swapped.
        materialise(model)
        if config.check_layout:
            check_layout(backend_of(model), ranks)
        live = LiveModel(backend_of(model))
        loaded = {name: tensor for name, tensor in tensors.items() if name not in misshapen}
        checkpoint.manifest.tensors.update({TensorKey(MODEL, name): tensor for name, tensor in loaded.items()})
        fill([weight.shard(MODEL) for weight in live.weights if weight.name in loaded], checkpoint)
        init_missing.set_buffers(live, new_buffers)
        if others := shapes.keys() - loaded.keys():
            init_missing.initialise(live, others, ranks.broadcast("seed", torch.initial_seed()))
        ranks.barrier("filled")
        live.backend.sync_compute_weights()
        load_own_state(checkpoint, MODEL, live.backend, rank=0)
    checkpoint.seconds += time.perf_counter() - began
    checkpoint.log_load("the weights of ")
    return report


def weights_in(checkpoint: Checkpoint) -> StoredWeights:
    if not checkpoint.holds(MODEL):
        raise NoCheckpointError("it holds no model.safetensors, pytorch_model.bin or other file of weights.")
    if checkpoint.external:
        return checkpoint.external.weights[MODEL]
    tensors = {key.name: tensor for key, tensor in checkpoint.manifest.tensors.items() if key.item == MODEL}
    return StoredWeights(checkpoint.folder.name, tensors, live_names=True)


def _locate(name: str, revision: str | None, ranks: Ranks) -> tuple[Path, str | None]:
    """A collective: the folder, and the one file in it if a file was named. Only rank 0 downloads."""
    path = Path(name).expanduser().absolute()
    seen = ranks.gather("pretrained", (path.is_dir(), path.is_file()))
    if any(is_file for _, is_file in seen):
        return path.parent, None if name.endswith(".index.json") else path.name
    if any(is_folder for is_folder, _ in seen):
        return path, None
    with ranks.together(f"find {name}"):
        return ranks.broadcast("snapshot", download_weights(name, revision) if ranks.is_main else path), None
