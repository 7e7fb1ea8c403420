"""Examines a checkpoint in a store, as `inspection` does one in a folder. It downloads no more than it has to read."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.catalog.entry import Status
from trainer_fsdp_fix.checkpoint.catalog.optimizer_files import without_optimizer
from trainer_fsdp_fix.checkpoint.load.file_sets import FolderFileSet
from trainer_fsdp_fix.checkpoint.load.native import NativeSource
from trainer_fsdp_fix.checkpoint.load.reader import Reader
from trainer_fsdp_fix.checkpoint.load.source import CheckpointFiles
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.formats.filenames import TRAINER_STATE, TRAINING_ARGS, optimizer_metadata
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.formats.stored_tensor import Extent
from trainer_fsdp_fix.formats.tensor_table import one_for_each_file
from trainer_fsdp_fix.messages import progress
from trainer_fsdp_fix.sharding.names import OPTIMIZER
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.tools import inspection
from trainer_fsdp_fix.tools.inspection import Found
from trainer_fsdp_fix.tools.store_discovery import StoredCandidate
from trainer_fsdp_fix.tools.stored_files import StoredFiles, temporary_folder


class Reading(NamedTuple):
    """How much of a checkpoint to read. An unread file counts as good if it has the size and tag of its upload."""

    checksums: bool = False
    """Read every file."""
    values: bool = False
    """Look for values that are not finite. One file of tensors at a time is on the disk for that."""
    folder: Path | None = None
    """Where downloads go and stay. Without it, the `source` of the result cannot be read afterwards."""
    wanted: Callable[[Manifest], Collection[str]] = lambda _: ()
    """Picks the files to download from the manifest."""


def examine(candidate: StoredCandidate, reading: Reading) -> Found | None:
    """Find out what state a checkpoint is in. Returns `None` if a running job has deleted it meanwhile.

    Raises:
        RemoteError: If the store cannot be read.
    """
    for _ in range(inspection.ATTEMPTS):
        contents = Contents.of(candidate.store, candidate.name)
        entry = contents.entry()
        if entry is None:
            return None
        found = Found(entry, [], FolderFileSet([]), entry.status, contents=contents)
        with contextlib.nullcontext(reading.folder) if reading.folder else temporary_folder() as folder:
            try:
                _examine_once(found, candidate, folder, reading)
            except DamagedCheckpointError as error:
                found.add_problem(str(error))
        if not found.problems or candidate.look_up() == entry:
            return found
    return Found(found.entry, [], FolderFileSet([]), Status.BEING_WRITTEN)


def _examine_once(found: Found, candidate: StoredCandidate, folder: Path, reading: Reading) -> None:
    contents = found.contents
    assert contents
    if contents.summary is None:
        found.problems.append(found.entry.problem)
        return
    found.status, record = Status.WHOLE, contents.manifest()
    if found.entry.lost_optimizer:
        record = without_optimizer(record, record.files.keys() - contents.objects.keys())
    _check_files(found, StoredFiles(candidate.store, contents, record), record, folder, reading)
    found.file_set = FolderFileSet([folder])
    good = {path: folder / path for path in record.files if path not in found.bad_files}
    inspection.take_source(found, NativeSource(CheckpointFiles.in_one_process(Path(found.name), good), record))
    inspection.conclude(found)


def _small_files_to_read(record: Manifest) -> list[str]:
    if record.format == 1:  # The last two show whether it is scrambled.
        return [TRAINER_STATE, TRAINING_ARGS, optimizer_metadata(OPTIMIZER)]
    return [TRAINER_STATE]


def _check_files(found: Found, files: StoredFiles, record: Manifest, folder: Path, reading: Reading) -> None:
    """Record what is wrong with each file, and leave those that are needed afterwards in `folder`."""
    kept = record.files.keys() & {*_small_files_to_read(record), *reading.wanted(record)}
    values = _NonFiniteValues(record, folder) if reading.values else None
    total = record.size if reading.checksums else sum(record.files[path].digest.size for path in kept)
    with progress(f"Reading {found.name}", total) as advance:
        for path in record.files:
            has_values = values is not None and values.are_in(path)
            if path in kept or has_values:
                fault = files.fetch(path, folder, advance)
            elif reading.checksums:
                fault = files.read(path, advance)
            else:
                fault = files.look_at(path)
            if fault:
                found.bad_files.add(path)
                found.add_problem(fault)
            elif values and has_values:
                values.count_in(path)
                if path not in kept:
                    (folder / path).unlink()
    if values:
        found.not_finite = values.describe()


class _NonFiniteValues:
    """Counts the NaNs and infinities of each tensor, a file at a time. A tensor may have shards in many files."""

    def __init__(self, record: Manifest, folder: Path) -> None:
        self._tensors = {key: tensor for key, tensor in record.tensors.items() if tensor.spec.dtype.is_floating_point}
        self._reader = Reader(CheckpointFiles.in_one_process(folder, {p: folder / p for p in record.files}), quiet=True)
        self._counts: Counter[TensorKey] = Counter()
        # By the pattern of their files' names, since a list for each of a thousand ranks would be large.
        self._extents: dict[str, list[tuple[TensorKey, Extent]]] = defaultdict(list)
        for key, tensor in self._tensors.items():
            for extent in tensor.extents:
                self._extents[extent.file].append((key, extent))
        self._patterns_and_ranks: dict[str, set[tuple[str, int]]] = defaultdict(set)
        for extent in one_for_each_file(extent for tensor in self._tensors.values() for extent in tensor.extents):
            for rank in extent.series.ranks:
                self._patterns_and_ranks[extent.path(rank)].add((extent.file, rank))

    def are_in(self, path: str) -> bool:
        """Return whether a file has values that could be other than finite."""
        return path in self._patterns_and_ranks

    def count_in(self, path: str) -> None:
        """Count the non-finite values in a file, which must have been downloaded to the folder."""
        for pattern, rank in self._patterns_and_ranks[path]:
            for key, extent in self._extents[pattern]:
                region = extent.series.region_of(rank)
                self._counts[key] += inspection.count_non_finite(self._reader, key, self._tensors[key], region)

    def describe(self) -> list[str]:
        """Return a line on each tensor that has non-finite values."""
        return [inspection.describe_non_finite(key, self._counts[key]) for key in self._tensors if self._counts[key]]
