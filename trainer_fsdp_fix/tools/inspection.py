"""Finds checkpoints in folders and works out what state they are in, from one process and without a model."""

import contextlib
import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainer_fsdp_fix.checkpoint.lifecycle.catalog import looks_ours
from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode, unfinished_saves
from trainer_fsdp_fix.checkpoint.load import migration
from trainer_fsdp_fix.checkpoint.load.external import ExternalSource
from trainer_fsdp_fix.checkpoint.load.file_sets import FolderFileSet
from trainer_fsdp_fix.checkpoint.load.native import NativeSource
from trainer_fsdp_fix.checkpoint.load.reader import Load, Reader
from trainer_fsdp_fix.checkpoint.load.source import CheckpointFiles, CheckpointSource
from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.errors import CheckpointError, NewerFormatError, NoCheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.external import detect
from trainer_fsdp_fix.formats.external.flat_slices import SliceFinder, likely_slices
from trainer_fsdp_fix.formats.filenames import MANIFEST, TRAINER_STATE
from trainer_fsdp_fix.formats.manifest import FileRecord, Manifest
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import listing, progress
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.faults import find_fault


class Kind(StrEnum):
    """Which program wrote a checkpoint. The values are what `inspect` prints."""

    OURS = "fsdp_safe"
    TRAINER = "stock Trainer"
    ACCELERATE = "accelerate"
    MODEL = "model"


class Candidate(NamedTuple):
    """What may be a checkpoint: one folder, or the parts of it that were collected from several nodes."""

    name: str
    folders: list[Path]
    is_unpublished: bool = False
    """Whether the folders are the temporary directories of a save that was interrupted."""


@dataclass
class Found:
    """What `examine` has found out about a checkpoint."""

    name: str
    folders: list[Path]
    file_set: FolderFileSet
    source: CheckpointSource | None = None
    """Whatever of it can be read."""
    kind: Kind = Kind.OURS
    problems: list[str] = field(default_factory=list)
    bad_files: set[str] = field(default_factory=set)
    """The files of which no folder has a good copy."""
    half_written: bool = False
    is_newer: bool = False
    """Whether a later release wrote it. Nothing more is known about it then."""
    is_scrambled: bool = False

    @property
    def trainer_state(self) -> dict[str, Any]:
        """The content of `trainer_state.json`, or nothing if that cannot be read."""
        with contextlib.suppress(KeyError, OSError, ValueError, TypeError):
            return dict(json.loads(self.file_set.paths[TRAINER_STATE].read_bytes()))
        return {}

    def can_read(self, item: str) -> bool:
        """Return whether a model or optimizer is there, in files that are not known to be bad."""
        return bool(self.source and self.source.holds(item) and not self.bad_files & self.source.files_of(item))


def discover(paths: Sequence[Path]) -> list[Candidate]:
    """Return the checkpoints in output folders, lowest step first, or else the one checkpoint whose parts `paths` are.

    Raises:
        NoCheckpointError: If a path is not a folder.
    """
    for path in paths:
        if not path.is_dir():
            raise NoCheckpointError(f"there is no folder {path}.")
    are_different_checkpoints = len({folders.step_of(path.name) for path in paths} - {None}) > 1
    by_name: dict[str, Candidate] = {}

    def add(name: str, folder: Path, *, is_unpublished: bool = False) -> None:
        by_name.setdefault(name, Candidate(name, [], is_unpublished)).folders.append(folder)

    for path in paths:
        published = folders.checkpoints_in(path)
        unpublished = [temp_dir.path for temp_dir in unfinished_saves(path) if temp_dir.mode is Mode.REPLACE]
        for folder in published:
            add(folder.name, folder)
        for folder in unpublished:
            add(f"{folder.name} (staged)", folder, is_unpublished=True)
        if are_different_checkpoints and not (published or unpublished):
            add(path.name, path)
    if not by_name:
        return [Candidate(paths[0].resolve().name, list(paths))]
    return sorted(by_name.values(), key=lambda candidate: folders.step_of(candidate.folders[0].name) or 0)


def examine(
    candidate: Candidate, *, checksums: bool, slice_finder: Callable[[Path], SliceFinder] | None = None
) -> Found:
    """Find out what state a checkpoint is in.

    Args:
        checksums: Read every file. Otherwise one of the right size counts as good.
        slice_finder: Is given the `config.json` of another program's checkpoint, and returns a judge of its shapes.

    Raises:
        NoCheckpointError: If the folder holds neither a checkpoint nor a model.
    """
    found = Found(candidate.name, candidate.folders, FolderFileSet(candidate.folders))
    records: dict[Path, Manifest] = {}
    unreadable = []
    for folder in candidate.folders:
        try:
            if record := manifest.read(folder):
                records[folder] = record
        except NewerFormatError as error:
            found.is_newer, found.problems = True, [str(error)]
            return found
        except CheckpointError as error:
            unreadable.append(str(error))
    if records:
        newest = max(records.values(), key=lambda record: record.created)
        of_that_save = [folder for folder in found.folders if records.get(folder, newest).save_id == newest.save_id]
        _examine_ours(found, newest, of_that_save, checksums=checksums)
    elif candidate.is_unpublished:
        found.half_written = True
        found.problems.append("a half-written save that never got its name. The next run in this folder removes it.")
    else:
        config = found.file_set.paths.get("config.json")
        _examine_external(
            found, slice_finder(config) if slice_finder and config else likely_slices, checksums=checksums
        )
        if any(map(looks_ours, found.folders)):
            found.kind = Kind.OURS
            found.problems += unreadable or [f"{MANIFEST} is missing, so the optimizer's state cannot be read."]
    return found


def non_finite(found: Found) -> Iterator[str]:
    """Describe each readable tensor that has a NaN in it, or an infinity without being a mask."""
    if found.source is None:
        return
    tensors = {
        key: tensor
        for key, tensor in found.source.tensors.items()
        if tensor.spec.dtype.is_floating_point
        and not any(found.bad_files.intersection(extent.paths()) for extent in tensor.extents)
    }
    reader = Reader(found.source.files, quiet=True)
    with progress(f"Reading {found.name}", sum(tensor.spec.nbytes for tensor in tensors.values())) as advance:
        for key, tensor in tensors.items():
            if count := _count_non_finite(reader, key, tensor, advance):
                yield f"{key} has {count} values that are not finite."


def _count_non_finite(reader: Reader, key: TensorKey, tensor: StoredTensor, advance: Callable[[int], object]) -> int:
    spec, count = tensor.spec, 0
    for chunk in Region.whole(spec.numel).chunks(WINDOW // torch.float64.itemsize):
        values = torch.empty(chunk.numel, dtype=torch.float64 if spec.dtype == torch.float64 else torch.float32)
        reader.load([Load(LocalShard(key, spec, chunk, values), tensor)])
        count += int((values.isnan() if "mask" in key.name else ~values.isfinite()).sum())
        advance(chunk.numel * spec.dtype.itemsize)
    return count


def _examine_ours(found: Found, record: Manifest, places: list[Path], *, checksums: bool) -> None:
    good_copies = {}
    with progress(f"Checking {found.name}", record.size) as advance:
        for path, entry in record.files.items():
            copy, problems = _find_good_copy(path, entry, places, checksums=checksums)
            advance(entry.digest.size)
            found.problems += problems
            if copy:
                good_copies[path] = copy
            else:
                found.bad_files.add(path)
    found.file_set.paths |= {path: copy for path, copy in good_copies.items() if path in found.file_set.paths}
    found.source = NativeSource(CheckpointFiles.in_one_process(found.folders[0], good_copies), record)
    found.is_scrambled = migration.is_scrambled(found.source)
    if found.is_scrambled:
        found.problems.append(migration.SCRAMBLED)


def _find_good_copy(
    path: str, entry: FileRecord, places: list[Path], *, checksums: bool
) -> tuple[Path | None, list[str]]:
    """Return the first good copy of a file in some folders, and what is wrong with the bad ones."""
    copies = [place / path for place in places if (place / path).is_file()]
    if not copies:
        return None, [f"{path} is missing (written on {listing(dict.fromkeys(entry.hosts), 3)})."]
    faults = {copy: find_fault(copy, entry.digest, None if checksums else ()) for copy in copies}
    good = next((copy for copy, fault in faults.items() if not fault), None)
    consolation = "; a copy is good" if good else ""
    return good, [f"{copy} {fault.text}{consolation}." for copy, fault in faults.items() if fault]


def _examine_external(found: Found, find_slices: SliceFinder, *, checksums: bool) -> None:
    file_set = found.file_set
    contents = detect.read(file_set, find_slices=find_slices)
    problems = list(contents.problems)
    if public := detect.public_files(file_set):  # A resume may not need it, but `from_pretrained` does.
        with detect.reading(public[0], problems):
            detect.read_public(file_set, public[0], find_slices)
    found.problems += dict.fromkeys(map(str, problems))
    has_trainers_name = folders.step_of(found.name) is not None
    if not (contents.weights or found.problems):
        if not has_trainers_name:
            raise NoCheckpointError(f"{found.folders[0]} holds no checkpoint and no model.")
        found.problems.append("it holds no weights.")
    if has_trainers_name and not found.trainer_state:
        found.half_written = True
        found.problems.append(f"a half-written save: {TRAINER_STATE}, which is written last, is missing or cut short.")
    if checksums:
        found.problems += [
            f"{path} does not match its checksum." for path, place in file_set.paths.items() if _fails_crc(place)
        ]
    if has_trainers_name or TRAINER_STATE in file_set.sizes:
        found.kind = Kind.TRAINER
    elif any(path.startswith("random_states") for path in file_set.sizes):
        found.kind = Kind.ACCELERATE
    else:
        found.kind = Kind.MODEL
    found.source = ExternalSource(CheckpointFiles.in_one_process(found.folders[0], file_set.paths), file_set, contents)


def _fails_crc(path: Path) -> bool:
    """Return whether a file is a `torch.save` archive whose content does not match its own checksums."""
    if path.suffix not in (".pt", ".pth", ".bin") or not zipfile.is_zipfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            has_checksums = any(entry.CRC for entry in archive.infolist())  # torch can be told to leave them out.
            return has_checksums and archive.testzip() is not None
    except zipfile.BadZipFile:
        return True
