"""Opens a checkpoint that stock Trainer, accelerate, DeepSpeed or `save_pretrained` wrote."""

import contextlib
import functools
import io
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from typing_extensions import override

from trainer_fsdp_fix.checkpoint.load.external_optimizer import name_optimizer
from trainer_fsdp_fix.checkpoint.load.file_sets import ClusterFileSet
from trainer_fsdp_fix.checkpoint.load.reader import Reader
from trainer_fsdp_fix.checkpoint.load.source import (
    CheckpointFiles,
    CheckpointSource,
    LiveParameters,
    RunInfo,
    SavedModuleState,
    SavedOptimizer,
)
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats import safe_pickle, torch_save, trainer_state
from trainer_fsdp_fix.formats.external import detect
from trainer_fsdp_fix.formats.external.base import FileSet, StoredWeights, map_nested
from trainer_fsdp_fix.formats.filenames import RNG_STATE, SCHEDULER, TRAINER_STATE, TRAINING_ARGS, for_rank
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.storage.files import write_file

_SMALL_STATE = re.compile(r"(scheduler|dl_state_dict)(_\d+)?\.(pt|bin)|scaler\.pt|custom_checkpoint_\d+\.pkl")
_RANDOM_STATE = re.compile(r"(?:rng_state|random_states)(?:_(\d+))?\.(?:pth|pkl)")


class ExternalSource(CheckpointSource):
    """Another program's checkpoint. `contents` is what was detected in `file_set`. Every rank must construct it."""

    has_manifest = False

    def __init__(self, files: CheckpointFiles, file_set: FileSet, contents: detect.ExternalContents) -> None:
        info = RunInfo(contents.backend, contents.ranks, _global_batch(file_set, contents.ranks))
        super().__init__(files, info, [*contents.weights, *contents.optimizers], _all_tensors(contents))
        self._file_set, self._contents = file_set, contents
        self._small_state: dict[str, Any] | None = None

    @property
    @override
    def size(self) -> int:
        return sum(self._file_set.sizes[path] for path in _files_with(self.tensors.values()))

    @override
    def files_of(self, item: str) -> set[str]:
        return _files_with(self.tensors_of(item).values())

    @override
    def read_state(self, path: str) -> Any:
        return self.read_small_state().get(path)

    @override
    def weights(self, item: str) -> StoredWeights:
        return self._contents.weights[item]

    @override
    def module_state(self, item: str, rank: int, prefixes: Collection[str]) -> SavedModuleState:
        saved, reader = self.weights(item).extra_state, Reader(self.files, quiet=True)
        extra = {prefix: _read_extra_state(reader, prefix, saved[prefix]) for prefix in prefixes if prefix in saved}
        return SavedModuleState({}, extra)

    @override
    def optimizer(self, item: str, describe_live: Callable[[], LiveParameters] | None = None) -> SavedOptimizer:
        return name_optimizer(self._contents.optimizers[item], item, describe_live() if describe_live else None)

    def read_small_state(self) -> dict[str, Any]:
        """Return schedulers, scaler and registered objects under their own file names, and random states under ours.

        The files are read at the first call, which every rank must make.
        """
        if self._small_state is None:
            paths = list(filter(is_small_state, self._file_set.sizes))
            values = self._file_set.read(load_small_file, [(path,) for path in paths])
            found: dict[str, Any] = {SCHEDULER: self._contents.scheduler} if self._contents.scheduler else {}
            for path, value in zip(paths, values, strict=True):
                if match := _RANDOM_STATE.fullmatch(path):
                    rank = int(match[1] or 0)
                    found[for_rank(RNG_STATE, rank)] = _random_state(value, rank)
                else:
                    found[path] = value
            self._small_state = found
        return self._small_state


def open_external(
    folder: Path, topology: DiskTopology, ranks: Ranks, *, weights_only: bool, may_write: bool, only: str | None = None
) -> ExternalSource:
    """Read the headers of another program's checkpoint, and raise if it is not whole. Every rank must call it.

    Args:
        weights_only: Ignore the training state, and any damage to it.
        may_write: Copy `trainer_state.json` to the disks that lack it, since Trainer reads it by path on every rank.
        only: The one file of weights to read, if the rest of the folder is to be ignored.
    """
    file_set = ClusterFileSet(folder, topology, ranks, only)
    if only:
        contents = detect.ExternalContents(weights={MODEL: detect.read_public(file_set, only)})
    else:
        contents = detect.read(file_set, optimizers=not weights_only)
    if contents.problems and not (weights_only and contents.weights):
        raise contents.problems[0]
    if contents.problems and ranks.is_main:
        logger.warning(
            "The weights are taken from %s, because %s", contents.weights[MODEL].source, contents.problems[0]
        )
    source = ExternalSource(CheckpointFiles(folder, file_set.locations, topology, ranks), file_set, contents)
    if not weights_only:
        source.read_small_state()
        if TRAINER_STATE in file_set.sizes:
            file_set.read(trainer_state.read, [(TRAINER_STATE,)])
    if may_write and TRAINER_STATE in file_set.sizes:
        (data,) = file_set.read(Path.read_bytes, [(TRAINER_STATE,)])
        if topology.is_first_on_disk and not (folder / TRAINER_STATE).exists():
            write_file(folder / TRAINER_STATE, data)
    return source


def is_small_state(path: str) -> bool:
    """Return whether a file holds a scheduler, a scaler, a registered object or random states."""
    return bool(_SMALL_STATE.fullmatch(path) or _RANDOM_STATE.fullmatch(path))


def load_small_file(path: Path) -> Any:
    """Load a `torch.save` file. torch's various errors for a truncated one become `DamagedCheckpointError`."""
    damaged = DamagedCheckpointError(f"{path} is cut short or damaged.")
    data = path.read_bytes()
    if data.startswith(b"PK") and not zipfile.is_zipfile(io.BytesIO(data)):
        raise damaged
    try:
        return safe_pickle.load(path)
    except Exception as error:
        if isinstance(error, OSError) or (isinstance(error, CheckpointError) and data.startswith(b"PK")):
            raise
        raise damaged from error


def _all_tensors(contents: detect.ExternalContents) -> dict[TensorKey, StoredTensor]:
    """Key each tensor by the name that the checkpoint has for it, which for an optimizer's may be an index."""
    tensors = {}
    for item, weights in contents.weights.items():
        tensors.update({TensorKey(item, name): tensor for name, tensor in weights.tensors.items()})
    for item, optimizer in contents.optimizers.items():
        for param, slots in optimizer.state.items():
            for slot, value in slots.items():
                if isinstance(value, StoredTensor):
                    tensors[TensorKey(item, str(param), slot)] = value
    return tensors


def _files_with(tensors: Iterable[StoredTensor]) -> set[str]:
    return {extent.file for tensor in tensors for extent in tensor.extents}


def _global_batch(file_set: FileSet, ranks: int) -> int | None:
    """Work out the global batch size from Trainer's pickled arguments, if they are there and are of the usual kind."""
    with contextlib.suppress(CheckpointError, AttributeError, KeyError, TypeError):
        args = file_set.read(torch_save.read, [(TRAINING_ARGS,)])[0].state
        per_rank = args["per_device_train_batch_size"] * max(1, args["_n_gpu"]) * args["gradient_accumulation_steps"]
        parallelism = getattr(args.get("parallelism_config"), "state", None) or {}
        return int(per_rank * ranks // (parallelism.get("cp_size") or 1))
    return None


def _read_extra_state(reader: Reader, prefix: str, value: Any) -> Any:
    """Return a module's extra state with real tensors in place of the stored ones."""
    if isinstance(value, StoredTensor):
        return reader.read_whole(value)
    if isinstance(value, torch_save.Placeholder):
        raise CheckpointError(
            f"the extra state of {prefix[:-1] or 'the model'} holds a {value.name}, which cannot be read back "
            "safely. Load it once with stock Trainer or accelerate, and save it again with this package."
        )
    return map_nested(functools.partial(_read_extra_state, reader, prefix), value)


def _random_state(saved: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """Convert a rank's random state to our form from Trainer's or accelerate's, which name its parts differently."""
    kind, keys, *rest = saved.get("numpy") or saved["numpy_random_seed"]
    gpu = saved.get("cuda", saved.get("torch_cuda_manual_seed"))
    if isinstance(gpu, list) and gpu:  # The states of all the node's GPUs.
        gpu = gpu[rank % len(gpu)]
    now = {
        "python": saved.get("python") or saved["random_state"],
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "cpu": saved.get("cpu", saved.get("torch_manual_seed")),
        "devices": [("cuda", gpu)] if isinstance(gpu, torch.Tensor) else [],
    }
    return {"now": now, "step": saved.get("step", 0)}
