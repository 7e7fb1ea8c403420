"""`load_pretrained`: loads ordinary weights into a model that is sharded already."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from trainer_fsdp_fix import flags, urls
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.meta_device import materialise
from trainer_fsdp_fix.backends.zero_engine import with_engine
from trainer_fsdp_fix.checkpoint.layout_check import check_layout
from trainer_fsdp_fix.checkpoint.load.comparison import have_same_values
from trainer_fsdp_fix.checkpoint.load.opening import open_checkpoint
from trainer_fsdp_fix.checkpoint.load.reader import Load, Reader
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.state.model_weights import fits
from trainer_fsdp_fix.checkpoint.state.module_state import ModuleState
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, NoCheckpointError
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.hf.weights import init_missing
from trainer_fsdp_fix.hf.weights.download import download_weights
from trainer_fsdp_fix.hf.weights.hub_files import ModelFilesCache
from trainer_fsdp_fix.hf.weights.key_mapping import match
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL


class LoadReport(NamedTuple):
    """What `load_pretrained` could not load.

    Attributes:
        missing: The model's weights that were not in the files.
        unexpected: The stored tensors that the model has no use for.
        misshapen: The model's weights that were stored in another shape.
    """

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
    """Load weights into a model in place, each rank reading only its share. Every rank must call it.

    The parameters stay the same objects, so an optimizer that exists already stays valid.

    Args:
        model: It may be sharded by any backend, and under FSDP2 it may be on the meta device.
        name_or_folder: A name on the Hub, a folder or a file. It is enough if one node has the files.
        strict: If false, missing and misshapen weights are initialised as in a new model, the same on all ranks.
        revision: The branch, tag or commit of a model on the Hub.
        timeout: The seconds to wait for another rank. By default, `--fsdp_safe_timeout` or `FSDP_SAFE_TIMEOUT`.

    Returns:
        The weights that did not match. With `strict` there are none.

    Raises:
        NoCheckpointError: If there are no weights of that name.
        DamagedCheckpointError: If a file is missing or damaged.
        CheckpointError: If `strict` is set and the weights do not match the model, which is then unchanged.
    """
    urls.refuse_as_folder(name_or_folder, "name_or_folder", "Download it first, or resume from it, which takes a URL.")
    config = flags.configured()
    ranks = registry.job_ranks(config.timeout if timeout is None else timeout)
    folder, only = _locate(os.fspath(name_or_folder), revision, ranks)
    checkpoint = open_checkpoint(folder, ranks, item=MODEL, only=only, subject="the weights of ")
    with checkpoint.loading(Path(name_or_folder).name):
        model = with_engine(model)
        live = LiveModel(backend_of(model))
        checkpoint.migrate({MODEL: live.backend})
        tensors, report = _match(checkpoint.source, live, strict=strict)
        new_buffers = init_missing.unsaved_buffers(live)
        del live  # Its views would keep the tensors on the meta device from being swapped.
        materialise(model)
        if config.check_layout:
            check_layout(backend_of(model), ranks)
        live = LiveModel(backend_of(model))
        loads = [Load(weight.shard(MODEL), tensors[weight.name]) for weight in live.weights if weight.name in tensors]
        Reader(checkpoint.source.files).load(loads)
        init_missing.set_buffers(live, new_buffers)
        if others := {weight.name for weight in live.weights} - tensors.keys():
            init_missing.initialise(live, others, ranks.broadcast("seed", torch.initial_seed()))
        ranks.barrier("weights loaded")
        live.backend.sync_compute_weights()
        restore_module_state = ModuleState(MODEL, live.backend, from_rank=0).prepare_load(checkpoint.source)
        restore_module_state()
    checkpoint.log_load()
    return report


def _match(
    source: CheckpointSource, model: LiveModel, *, strict: bool
) -> tuple[Mapping[str, StoredTensor], LoadReport]:
    """Return the stored tensors that fit the model, by their live names, and a report of the rest."""
    if not source.holds(MODEL):
        raise NoCheckpointError("it holds no model.safetensors, pytorch_model.bin or other file of weights.")
    model_files = ModelFilesCache().of(model, source.ranks, hub=True)
    tensors, unexpected, optional = match(source.weights(MODEL), model, model_files)
    untied = _stored_apart(source, model)
    if strict and untied:
        raise CheckpointError(
            f"they have values of their own for {listing(untied)}, which the model ties to another weight. Nothing was "
            "changed. Give the model a separate parameter for it, or pass strict=False to drop those values."
        )
    unexpected += untied
    weights = {weight.name: weight for weight in model.weights}
    shapes = {name: weight.spec.shape for name, weight in weights.items()}
    missing = [name for name in shapes if name not in tensors and name not in optional]
    misshapen = [name for name, tensor in tensors.items() if not fits(tensor, weights[name])]
    if packed := [name for name in misshapen if weights[name].is_packed]:
        raise CheckpointError(
            f"the model has quantised {listing(packed, 3)}, and they are stored in another form. Nothing was changed. "
            "Load a quantised model with from_pretrained."
        )
    if strict and (missing or unexpected or misshapen):
        wrong = [
            f"{n} is {list(tensors[n].spec.shape)} in the files and {list(shapes[n])} in the model" for n in misshapen
        ]
        kinds = {"missing": missing, "unexpected": unexpected, "misshapen": wrong}
        faults = "; ".join(f"{kind}: {listing(names)}" for kind, names in kinds.items() if names)
        raise CheckpointError(
            f"they do not match the model. {faults}. "
            "Nothing was changed. Build the model from the same config, or pass strict=False."
        )
    fitting = {name: tensor for name, tensor in tensors.items() if name not in misshapen}
    return fitting, LoadReport(missing, unexpected, misshapen)


def _stored_apart(source: CheckpointSource, model: LiveModel) -> list[str]:
    """Return the names that the model ties to another weight but the files give different values, as in Flan-T5."""
    saved, reader, found = source.weights(MODEL).tensors, Reader(source.files, quiet=True), []
    for weight in model.weights:
        names = [name for name in weight.names if name in saved]
        found += [name for name in names[1:] if not have_same_values(reader, saved[names[0]], saved[name])]
    return found


def _locate(name: str, revision: str | None, ranks: Ranks) -> tuple[Path, str | None]:
    """Return the folder, and the one file in it if a file was named. Every rank must call it; only rank 0 downloads."""
    path = Path(name).expanduser().absolute()
    seen = ranks.gather("pretrained", (path.is_dir(), path.is_file()))
    if any(is_file for _, is_file in seen):
        return path.parent, None if name.endswith(".index.json") else path.name
    if any(is_folder for is_folder, _ in seen):
        return path, None
    with ranks.together(f"find {name}"):
        return ranks.broadcast("snapshot", download_weights(name, revision) if ranks.is_main else path), None
