"""Adds to what the catalog says of a checkpoint by reading its files, from one process and without a model."""

import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trainer_fsdp_fix.checkpoint.catalog import optimizer_files, remote_folders
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.naming import step_of
from trainer_fsdp_fix.checkpoint.catalog.sighting import looks_ours
from trainer_fsdp_fix.checkpoint.lifecycle.publish import unfinished_saves_of
from trainer_fsdp_fix.checkpoint.load import migration
from trainer_fsdp_fix.checkpoint.load.external import ExternalSource, is_small_state, load_small_file
from trainer_fsdp_fix.checkpoint.load.file_sets import FolderFileSet
from trainer_fsdp_fix.checkpoint.load.native import NativeSource
from trainer_fsdp_fix.checkpoint.load.reader import Load, Reader
from trainer_fsdp_fix.checkpoint.load.source import CheckpointFiles, CheckpointSource
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.enums import StrEnum
from trainer_fsdp_fix.errors import (
    CheckpointError,
    DamagedCheckpointError,
    NoCheckpointError,
    UnreadableCheckpointError,
    UnsupportedSetupError,
)
from trainer_fsdp_fix.formats import manifest, trainer_state
from trainer_fsdp_fix.formats.external import detect
from trainer_fsdp_fix.formats.external.flat_slices import SliceFinder, likely_slices
from trainer_fsdp_fix.formats.filenames import MANIFEST, TRAINER_STATE
from trainer_fsdp_fix.formats.manifest import FileRecord
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import listing, progress
from trainer_fsdp_fix.sharding.names import OPTIMIZER
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.storage import files, owner
from trainer_fsdp_fix.storage.faults import FaultKind, find_fault
from trainer_fsdp_fix.storage.folders import HIDDEN_PREFIX
from trainer_fsdp_fix.tools.discovery import Candidate

# How often a checkpoint is examined anew because a running job has changed it meanwhile.
ATTEMPTS = 4


class Kind(StrEnum):
    """Which program wrote a checkpoint. The values are what `inspect` prints."""

    OURS = "fsdp_safe"
    TRAINER = "stock Trainer"
    ACCELERATE = "accelerate"
    MODEL = "model"


@dataclass
class Found:
    """What `examine` has found out about a checkpoint."""

    entry: Entry
    folders: list[Path]
    file_set: FolderFileSet
    status: Status
    """The status in `entry`, corrected by what reading the files has shown."""
    source: CheckpointSource | None = None
    """Reads whichever of its files are good."""
    kind: Kind = Kind.OURS
    problems: list[str] = field(default_factory=list)
    not_finite: list[str] = field(default_factory=list)
    """A line on each tensor that has a NaN or an infinity, if the values were read."""
    bad_files: set[str] = field(default_factory=set)
    """The files of which no folder has a good copy."""
    is_scrambled: bool = False
    trainer_state: dict[str, Any] = field(default_factory=dict)
    """The content of `trainer_state.json`, if that can be read."""
    contents: Contents | None = None
    """What the store has, if it is in one. It then has no `folders`, and `file_set` is what has been downloaded."""

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def state(self) -> str:
        """What the commands print for its status."""
        return "scrambled" if self.is_scrambled and not self.bad_files else self.status

    @property
    def size(self) -> int:
        """The bytes in its files, down to the depth to which `file_set` goes."""
        if self.contents:
            return sum(one.size for path, one in self.contents.objects.items() if path.count("/") <= 1)
        return sum(self.file_set.sizes.values())

    @property
    def is_unfinished_upload(self) -> bool:
        """Whether it is in a store or a remote, and lacks the manifest with which an upload ends."""
        if self.entry.status is not Status.INCOMPLETE:
            return False
        return self.contents is not None or any(map(remote_folders.is_upload, self.folders))

    def unlisted_files(self) -> list[str]:
        """Return the files that lie in a checkpoint of ours, and are not in its manifest."""
        assert isinstance(self.source, NativeSource)
        present = set(self.contents.objects if self.contents else ())
        present.update(path for folder in self.folders for path in files.walk(folder, links=True))
        return sorted(p for p in present - {MANIFEST, *self.source.manifest.files} if HIDDEN_PREFIX not in p)

    def can_read(self, item: str) -> bool:
        """Return whether a model or optimizer is there, in files that are not known to be bad."""
        return bool(self.source and self.source.holds(item) and not self.bad_files & self.source.files_of(item))

    def add_problem(self, problem: str, status: Status = Status.CORRUPT) -> None:
        """Record what is wrong. The first bad status is kept, but `UNREADABLE` replaces any other."""
        if problem not in self.problems:
            self.problems.append(problem)
        if self.status in (Status.WHOLE, Status.WEIGHTS_ONLY) or status is Status.UNREADABLE:
            self.status = status


def examine(
    candidate: Candidate,
    *,
    checksums: bool,
    values: bool = False,
    slice_finder: Callable[[Path], SliceFinder] | None = None,
) -> Found | None:
    """Find out what state a checkpoint is in. Returns `None` if a running job has renamed or deleted it meanwhile.

    Args:
        checksums: Read every file. Otherwise one of the right size counts as good.
        values: Also look for values that are not finite.
        slice_finder: Takes the `config.json` of another program's checkpoint, and returns a finder of flat slices.

    Raises:
        NoCheckpointError: If the folder holds neither a checkpoint nor a model.
    """
    entry = candidate.look_up()
    for _ in range(ATTEMPTS):
        if entry is None:
            if candidate.is_unpublished or not any(folder.is_dir() for folder in candidate.folders):
                return None
            raise NoCheckpointError(f"{candidate.folders[0]} holds no checkpoint and no model.")
        found = Found(entry, candidate.folders, FolderFileSet([]), entry.status)
        try:
            _examine_once(found, candidate, slice_finder, checksums=checksums)
            found.not_finite = list(non_finite(found)) if values else []
        except UnreadableCheckpointError as error:
            found.add_problem(str(error), Status.UNREADABLE)
        except OSError as error:
            found.add_problem(f"{error.filename or found.name} cannot be read ({error.strerror}).", Status.UNREADABLE)
        except DamagedCheckpointError as error:
            found.add_problem(str(error))
        if not found.problems:
            return found
        if _is_being_committed(candidate):
            break
        before, entry = entry, candidate.look_up()
        if entry == before:
            return found
    return Found(found.entry, candidate.folders, FolderFileSet([]), Status.BEING_WRITTEN)


def _is_being_committed(candidate: Candidate) -> bool:
    """Return whether a job that may be alive is moving a new save into the checkpoint's folder."""
    saves = [temp_dir.path for folder in candidate.folders for temp_dir in unfinished_saves_of(folder)]
    return any((path / MANIFEST).exists() and owner.is_in_use(path.parent) is not False for path in saves)


def _examine_once(
    found: Found, candidate: Candidate, slice_finder: Callable[[Path], SliceFinder] | None, *, checksums: bool
) -> None:
    entry = found.entry
    if entry.status is Status.BEING_WRITTEN:
        return
    found.file_set = FolderFileSet(found.folders)
    is_unfinished = found.is_unfinished_upload or (candidate.is_unpublished and entry.save_id is None)
    if is_unfinished or entry.status in (Status.NEWER, Status.UNREADABLE, Status.AMBIGUOUS):
        found.problems.append(entry.problem)
        return
    found.status = Status.WHOLE
    if entry.save_id:
        _examine_ours(found, checksums=checksums)
    else:
        config = found.file_set.paths.get("config.json")
        find_slices = slice_finder(config) if slice_finder and config else likely_slices
        if entry.status is Status.CORRUPT:
            found.add_problem(f"{entry.problem}, so the optimizer's state cannot be read.")
        _examine_external(found, find_slices, checksums=checksums)
    conclude(found)


def take_source(found: Found, source: NativeSource) -> None:
    """Record the good files of a checkpoint of ours, and whether they are scrambled."""
    found.source, found.is_scrambled = source, migration.is_scrambled(source)
    if found.is_scrambled:
        found.add_problem(migration.SCRAMBLED)


def conclude(found: Found) -> None:
    """Read the trainer's state, and settle the status, once the files have been checked."""
    if TRAINER_STATE in found.file_set.paths and TRAINER_STATE not in found.bad_files:
        try:
            found.trainer_state = trainer_state.read(found.file_set.paths[TRAINER_STATE])
        except DamagedCheckpointError as error:
            found.bad_files.add(TRAINER_STATE)
            found.add_problem(str(error))
    if found.status is Status.WHOLE and found.entry.status is not Status.WHOLE and not found.can_read(OPTIMIZER):
        found.status = Status.WEIGHTS_ONLY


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
            if count := count_non_finite(reader, key, tensor, Region.whole(tensor.spec.numel), advance):
                yield describe_non_finite(key, count)


def count_non_finite(
    reader: Reader,
    key: TensorKey,
    tensor: StoredTensor,
    region: Region,
    advance: Callable[[int], object] = lambda _: None,
) -> int:
    """Count the NaNs in a region of a tensor, and the infinities unless it is a mask.

    `region` indexes the elements as the extents do, which for a tiled tensor is tile by tile.
    """
    tensor = tensor._replace(tiles=())  # The order does not matter for a count, so the tiles are read as they lie.
    spec, count = tensor.spec, 0
    for chunk in region.chunks(WINDOW // torch.float64.itemsize):
        values = torch.empty(chunk.numel, dtype=torch.float64 if spec.dtype == torch.float64 else torch.float32)
        reader.load([Load(LocalShard(key, spec, chunk, values), tensor)])
        count += int((values.isnan() if "mask" in key.name else ~values.isfinite()).sum())
        advance(chunk.numel * spec.dtype.itemsize)
    return count


def describe_non_finite(key: TensorKey, count: int) -> str:
    """Return the line that reports a tensor's `count` non-finite values."""
    return f"{key} has {count} values that are not finite."


def _examine_ours(found: Found, *, checksums: bool) -> None:
    records, problems = {}, []
    for folder in found.folders:
        try:
            records[folder] = manifest.read(folder)
        except DamagedCheckpointError as error:
            problems.append(str(error))
    of_this_save = [record for record in records.values() if record and record.save_id == found.entry.save_id]
    if not of_this_save:
        raise DamagedCheckpointError(listing(problems, 2, " ") or f"{MANIFEST} is missing.")
    record = max(of_this_save, key=lambda record: record.version)
    places = [folder for folder in found.folders if (records.get(folder) or record).save_id == record.save_id]
    if found.entry.lost_optimizer:
        lost = [path for path in record.files if not any((place / path).exists() for place in places)]
        record = optimizer_files.without_optimizer(record, list(filter(optimizer_files.is_training_state, lost)))
    good_copies = {}
    with progress(f"Checking {found.name}", record.size) as advance:
        for path, entry in record.files.items():
            copy = _find_good_copy(found, path, entry, places, checksums=checksums)
            advance(entry.digest.size)
            if copy:
                good_copies[path] = copy
            else:
                found.bad_files.add(path)
    found.file_set.paths |= {path: copy for path, copy in good_copies.items() if path in found.file_set.paths}
    take_source(found, NativeSource(CheckpointFiles.in_one_process(found.folders[0], good_copies), record))


def _find_good_copy(found: Found, path: str, entry: FileRecord, places: list[Path], *, checksums: bool) -> Path | None:
    """Return the first good copy of a file in some folders, and record what is wrong with the bad ones."""
    faults = {place / path: find_fault(place / path, entry.digest, None if checksums else ()) for place in places}
    good = next((copy for copy, fault in faults.items() if not fault), None)
    bad = {copy: fault for copy, fault in faults.items() if fault and not fault.is_absent}
    if not (good or bad):
        found.add_problem(f"{path} is missing (written on {listing(dict.fromkeys(entry.hosts), 3)}).")
    for copy, fault in bad.items():
        status = Status.UNREADABLE if fault.kind is FaultKind.UNREADABLE else Status.CORRUPT
        found.add_problem(f"{copy} {fault.text}{'; a copy is good' if good else ''}.", status)
    return good


def _examine_external(found: Found, find_slices: SliceFinder, *, checksums: bool) -> None:
    file_set, has_trainers_name = found.file_set, step_of(found.name) is not None
    if has_trainers_name and TRAINER_STATE not in file_set.sizes:
        problem = f"a half-written save: {TRAINER_STATE}, which is written last, is missing."
        found.add_problem(problem, Status.INCOMPLETE)
    contents = detect.read(file_set, find_slices=find_slices)
    problems = list(contents.problems)
    if public := detect.public_files(file_set):  # A resume may not need it, but `from_pretrained` does.
        with detect.reading(public[0], problems):
            detect.read_public(file_set, public[0], find_slices)
    for error in problems:
        may_be_whole = isinstance(error, UnsupportedSetupError)
        found.add_problem(str(error), Status.UNREADABLE if may_be_whole else Status.CORRUPT)
    if not (contents.weights or problems):
        if not (has_trainers_name or found.problems):
            raise NoCheckpointError(f"{found.folders[0]} holds no checkpoint and no model.")
        found.add_problem("it holds no weights.")
    _check_small_files(found)
    if checksums:
        for path, place in file_set.paths.items():
            if _fails_crc(place):
                found.bad_files.add(path)
                found.add_problem(f"{path} does not match its checksum.")
    found.kind = _kind_of_external(found)
    found.source = ExternalSource(CheckpointFiles.in_one_process(found.folders[0], file_set.paths), file_set, contents)


def _check_small_files(found: Found) -> None:
    """Load each file of small state. One that holds the script's own classes is refused by us, but is not damaged."""
    for path in filter(is_small_state, found.file_set.sizes):
        try:
            found.file_set.read(load_small_file, [(path,)])
        except DamagedCheckpointError as error:
            found.bad_files.add(path)
            found.add_problem(str(error))
        except UnreadableCheckpointError:
            raise
        except CheckpointError:
            continue


def _kind_of_external(found: Found) -> Kind:
    if any(map(looks_ours, found.folders)):
        return Kind.OURS
    if step_of(found.name) is not None or TRAINER_STATE in found.file_set.sizes:
        return Kind.TRAINER
    return Kind.ACCELERATE if any(path.startswith("random_states") for path in found.file_set.sizes) else Kind.MODEL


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
