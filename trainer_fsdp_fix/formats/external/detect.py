"""Recognises what an external checkpoint holds, and reads the best source of each model and optimizer in it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, UnreadableCheckpointError
from trainer_fsdp_fix.formats.external import dcp, deepspeed_zero, full_state_dict
from trainer_fsdp_fix.formats.external.base import FileSet, StoredOptimizer, StoredWeights
from trainer_fsdp_fix.formats.external.flat_slices import SliceFinder, evident_slices, likely_slices, refuse_slices
from trainer_fsdp_fix.formats.filenames import ADAPTER_FILES
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER, numbered

_RANK_RNG_FILE = re.compile(r"(?:rng_state|random_states)_(\d+)\.p\w+")
_ZERO_FOLDER = re.compile(r"global_step(\d+)")


@dataclass
class ExternalContents:
    """What an external checkpoint holds. Models and optimizers go by the name of their item, such as `model_1`."""

    backend: str = "unsharded or DDP"
    """The label, for messages, of the backend that wrote it."""
    ranks: int = 1
    weights: dict[str, StoredWeights] = field(default_factory=dict)
    optimizers: dict[str, StoredOptimizer] = field(default_factory=dict)
    scheduler: dict[str, Any] | None = None
    """The scheduler's state dict, if DeepSpeed saved it. Otherwise it has a file of its own."""
    problems: list[CheckpointError] = field(default_factory=list)
    """What is wrong with each source that could not be read."""


def read(file_set: FileSet, *, optimizers: bool = True, find_slices: SliceFinder | None = None) -> ExternalContents:
    """Locate the models and optimizers of an external checkpoint. A damaged source is noted in `problems`, not raised.

    A model is taken from the first source that can be read, the most precise first: DeepSpeed's master weights, FSDP's
    own files, the files for `from_pretrained`. `find_slices` is used for the first model only, which is the one that
    a `config.json` describes.
    """
    contents = ExternalContents(ranks=_count_ranks(file_set))
    index = 0
    while True:
        model, optimizer = numbered(MODEL, index), numbered(OPTIMIZER, index)
        _read_zero(file_set, contents, index)
        _read_weights(file_set, contents, index, find_slices if index == 0 else None)
        if optimizers:
            _read_optimizer(file_set, contents, index)
        if model not in contents.weights and optimizer not in contents.optimizers:
            return contents
        index += 1


def public_files(file_set: FileSet, index: int = 0) -> list[str]:
    """Return the files of model number `index` that `from_pretrained` would look for, in its order."""
    safetensors, pickled = f"{numbered(MODEL, index)}.safetensors", f"{numbered('pytorch_model', index)}.bin"
    names = [safetensors, f"{safetensors}.index.json", pickled, f"{pickled}.index.json"]
    if index == 0:
        names += ADAPTER_FILES
    return [name for name in names if name in file_set.sizes]


@contextlib.contextmanager
def reading(source: str, problems: list[CheckpointError]) -> Iterator[None]:
    """Run a block that reads `source`. If that fails, append the error to `problems` instead of raising it."""
    try:
        yield
    except UnreadableCheckpointError:  # An I/O error does not show that the source is damaged.
        raise
    except CheckpointError as error:
        problems.append(error)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        problems.append(DamagedCheckpointError(f"{source} does not hold what its name says ({error!r:.200})."))


def read_public(file_set: FileSet, name: str, find_slices: SliceFinder | None = None) -> StoredWeights:
    """Read a file of whole weights, or an index of several. Raises if it holds flat slices instead."""
    weights = full_state_dict.read_weights(file_set, name)
    slices = evident_slices(weights)
    if find_slices:
        slices += find_slices(weights)
    refuse_slices(weights, slices)
    return weights


def _count_ranks(file_set: FileSet) -> int:
    """Return the number of ranks that wrote the checkpoint, going by their files of random states."""
    ranks = [int(match[1]) for path in file_set.sizes if (match := _RANK_RNG_FILE.fullmatch(path))]
    return max(ranks, default=0) + 1


def _subfolders(file_set: FileSet) -> set[str]:
    return {path.partition("/")[0] for path in file_set.sizes if "/" in path}


def _zero_folder(file_set: FileSet, index: int) -> str | None:
    """Return DeepSpeed's folder: Trainer's newest `global_stepN`, or else accelerate's `pytorch_model`."""
    subfolders = _subfolders(file_set)
    by_step = {int(match[1]): name for name in subfolders if (match := _ZERO_FOLDER.fullmatch(name))}
    if index == 0 and by_step:
        return by_step[max(by_step)]
    name = numbered("pytorch_model", index)
    return name if name in subfolders else None


def _read_zero(file_set: FileSet, contents: ExternalContents, index: int) -> None:
    folder = _zero_folder(file_set, index)
    if folder is None:
        return
    contents.backend = "ZeRO"
    with reading(folder, contents.problems):
        saved = deepspeed_zero.read(file_set, folder)
        contents.backend, contents.ranks, contents.scheduler = f"ZeRO-{saved.stage}", saved.ranks, saved.scheduler
        contents.weights[numbered(MODEL, index)] = saved.weights
        contents.optimizers[numbered(OPTIMIZER, index)] = saved.optimizer


def _read_weights(file_set: FileSet, contents: ExternalContents, index: int, find_slices: SliceFinder | None) -> None:
    """Read a model from FSDP's files or those for `from_pretrained`, unless DeepSpeed's files have supplied it."""
    model = numbered(MODEL, index)
    sharded, full = f"pytorch_model_fsdp_{index}", f"{numbered('pytorch_model_fsdp', index)}.bin"
    sources = public_files(file_set, index)
    if full in file_set.sizes:
        contents.backend = "FSDP full"
        sources.insert(0, full)
    if sharded in _subfolders(file_set):
        contents.backend = "FSDP sharded"
        sources.insert(0, sharded)
    for source in sources:
        if model in contents.weights:
            return
        with reading(source, contents.problems):
            if source == sharded:
                contents.weights[model] = dcp.read_weights(file_set, source)
            elif source == full:
                # A failed gather leaves flat slices in this file. Finding them now lets the next source stand in.
                contents.weights[model] = read_public(file_set, source, find_slices or likely_slices)
            else:
                contents.weights[model] = read_public(file_set, source, find_slices)


def _read_optimizer(file_set: FileSet, contents: ExternalContents, index: int) -> None:
    optimizer, sharded = numbered(OPTIMIZER, index), f"optimizer_{index}"
    if sharded in _subfolders(file_set):
        with reading(sharded, contents.problems):
            contents.optimizers[optimizer] = dcp.read_optimizer(file_set, sharded)
    for name in (f"{optimizer}.bin", f"{optimizer}.pt"):
        if name in file_set.sizes and optimizer not in contents.optimizers:
            with reading(name, contents.problems):
                contents.optimizers[optimizer] = full_state_dict.read_optimizer(file_set, name)
