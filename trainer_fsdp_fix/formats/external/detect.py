"""Recognises what a folder holds, and reads the best source of each model and optimizer in it."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats.external import dcp, deepspeed_zero, full_state_dict
from trainer_fsdp_fix.formats.external.base import FileSet, StoredOptimizer, StoredWeights
from trainer_fsdp_fix.formats.external.flat_slices import SliceFinder, evident_slices, likely_slices, refuse_slices
from trainer_fsdp_fix.formats.filenames import ADAPTER_FILES
from trainer_fsdp_fix.sharding.names import numbered


@dataclass
class ExternalContents:
    """Models and optimizers go by owner, such as `model_1`. `problems` are those of sources passed over."""

    backend: str = "unsharded or DDP"
    ranks: int = 1
    weights: dict[str, StoredWeights] = field(default_factory=dict)
    optimizers: dict[str, StoredOptimizer] = field(default_factory=dict)
    scheduler: dict[str, Any] | None = None
    problems: list[CheckpointError] = field(default_factory=list)


def read(file_set: FileSet, *, optimizers: bool = True, find_slices: SliceFinder | None = None) -> ExternalContents:
    """Read a folder's models and optimizers. `find_slices` judges the first model, which a config would describe."""
    found = ExternalContents()
    by_rank = (re.fullmatch(r"(?:rng_state|random_states)_(\d+)\.p\w+", path) for path in file_set.sizes)
    found.ranks = max([int(match[1]) + 1 for match in by_rank if match], default=1)
    for index in itertools.count():
        _read_numbered(file_set, found, index, None if index else find_slices, optimizers=optimizers)
        if not {numbered("model", index), numbered("optimizer", index)} & {*found.weights, *found.optimizers}:
            return found
    raise AssertionError


def public_files(file_set: FileSet, index: int = 0) -> list[str]:
    """The files that `from_pretrained` would look for, in its order."""
    names = [f"{numbered('model', index)}.safetensors", f"{numbered('pytorch_model', index)}.bin"]
    names = [name + ending for name in names for ending in ("", ".index.json")] + [*ADAPTER_FILES] * (not index)
    return [name for name in names if name in file_set.sizes]


@contextlib.contextmanager
def reading(source: str, problems: list[CheckpointError]) -> Iterator[None]:
    """Note what is wrong with a source, instead of raising it."""
    try:
        yield
    except CheckpointError as error:
        problems.append(error)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        problems.append(DamagedCheckpointError(f"{source} does not hold what its name says ({error!r:.200})."))


def read_public(file_set: FileSet, name: str, find_slices: SliceFinder | None = None) -> StoredWeights:
    """Read a file of whole weights, or an index of several. Raises if it holds flat slices instead."""
    weights = full_state_dict.read_weights(file_set, name)
    refuse_slices(weights, evident_slices(weights) + (find_slices(weights) if find_slices else []))
    return weights


def _read_numbered(
    file_set: FileSet, found: ExternalContents, index: int, find_slices: SliceFinder | None, *, optimizers: bool
) -> None:
    """Full precision first: DeepSpeed's masters, then FSDP's own files, then those meant for `from_pretrained`."""
    model, optimizer = numbered("model", index), numbered("optimizer", index)
    subfolders = {path.partition("/")[0] for path in file_set.sizes if "/" in path}
    steps = [name for name in subfolders if re.fullmatch(r"global_step\d+", name) and not index]
    tags = (
        sorted(steps, key=lambda name: int(name.removeprefix("global_step")))
        or {numbered("pytorch_model", index)} & subfolders
    )
    for tag in list(tags)[-1:]:
        found.backend = "ZeRO"
        with reading(tag, found.problems):
            stage, found.ranks, found.weights[model], found.optimizers[optimizer], found.scheduler = (
                deepspeed_zero.read(file_set, tag)
            )
            found.backend = f"ZeRO-{stage}"
    sharded, full = f"pytorch_model_fsdp_{index}", f"{numbered('pytorch_model_fsdp', index)}.bin"
    if sharded in subfolders or full in file_set.sizes:
        found.backend = "FSDP sharded" if sharded in subfolders else "FSDP full"
    sources = [name for name in (sharded, full) if name in subfolders or name in file_set.sizes]
    for name in (*sources, *public_files(file_set, index)):
        if model not in found.weights:
            # FSDP's own file is where a failed gather leaves slices. Finding them now lets the next source stand in.
            finder = find_slices or (likely_slices if name == full else None)
            with reading(name, found.problems):
                found.weights[model] = (
                    dcp.read_weights(file_set, name) if name == sharded else read_public(file_set, name, finder)
                )
    if optimizers and f"optimizer_{index}" in subfolders:
        with reading(f"optimizer_{index}", found.problems):
            found.optimizers[optimizer] = dcp.read_optimizer(file_set, f"optimizer_{index}")
    for name in (f"{optimizer}.bin", f"{optimizer}.pt") if optimizers else ():
        if name in file_set.sizes and optimizer not in found.optimizers:
            with reading(name, found.problems):
                found.optimizers[optimizer] = full_state_dict.read_optimizer(file_set, name)
