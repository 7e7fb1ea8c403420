"""Checkpoints seen from one process, without a model: finding them in folders, and saying what state they are in."""

import contextlib
import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trainer_fsdp_fix.checkpoint.lifecycle import transaction
from trainer_fsdp_fix.checkpoint.lifecycle.catalog import looks_ours
from trainer_fsdp_fix.checkpoint.load import external, migration
from trainer_fsdp_fix.checkpoint.load.file_sets import FolderFileSet
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.load.reader import Reader
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.errors import CheckpointError, NewerFormatError, NoCheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.external import detect as detect
from trainer_fsdp_fix.formats.external.flat_slices import SliceFinder, likely_slices
from trainer_fsdp_fix.formats.filenames import MANIFEST, TRAINER_STATE
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import listing, progress
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.faults import find_fault


@dataclass
class Found:
    """A checkpoint, which may have been collected into several folders. `checkpoint` has whatever of it can be read."""

    name: str
    sources: list[Path]
    file_set: FolderFileSet
    checkpoint: Checkpoint | None = None
    kind: str = "other"
    problems: list[str] = field(default_factory=list)
    bad_files: set[str] = field(default_factory=set)
    half_written: bool = False
    is_newer: bool = False
    """Whether a later release wrote it. Nothing more is known about it then."""
    is_scrambled: bool = False

    @property
    def trainer_state(self) -> dict[str, Any]:
        with contextlib.suppress(KeyError, OSError, ValueError, TypeError):
            return dict(json.loads(self.file_set.paths[TRAINER_STATE].read_bytes()))
        return {}

    def can_read(self, item: str) -> bool:
        """Whether one model or optimizer is there, in files that are not known to be bad."""
        checkpoint = self.checkpoint
        return bool(checkpoint and checkpoint.holds(item) and not self.bad_files & checkpoint.manifest.files_of(item))


def discover(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """The checkpoints in output folders, by name and lowest step first; or the one whose parts `paths` are."""
    for path in paths:
        if not path.is_dir():
            raise NoCheckpointError(f"there is no folder {path}.")
    steps = {folders.step_of(path.name) for path in paths} - {None}
    named: dict[str, list[Path]] = {}
    for path in paths:
        staged = [
            child for parent in folders.hidden_in(path, folders.Purpose.SAVE).values() for child in parent.iterdir()
        ]
        children = folders.checkpoints_in(path) + [child for child in staged if child.name != transaction.IN_PLACE]
        for child in children or [path] * (len(steps) > 1):
            named.setdefault(child.name + " (staged)" * (child in staged), []).append(child)
    if named:
        return dict(sorted(named.items(), key=lambda item: folders.step_of(item[0].split()[0]) or 0))
    return {paths[0].resolve().name: list(paths)}


def examine(
    name: str, sources: list[Path], *, checksums: bool, slice_finder: Callable[[Path], SliceFinder] | None = None
) -> Found:
    """Find out what state a checkpoint is in. Without `checksums`, a file of the right size counts as good.

    `slice_finder` is given the `config.json` of a checkpoint that another program wrote, and judges its shapes.
    """
    found = Found(name, sources, FolderFileSet(sources))
    records, unreadable = [], []
    for source in sources:
        try:
            records += [(record, source)] if (record := manifest.read(source)) else []
        except NewerFormatError as error:
            found.kind, found.is_newer, found.problems = "fsdp_safe", True, [str(error)]
            return found
        except CheckpointError as error:
            unreadable.append(str(error))
    if records:
        newest = max((record for record, _ in records), key=lambda record: record.created)
        older = [source for record, source in records if record.save_id != newest.save_id]
        _examine_ours(found, newest, [source for source in sources if source not in older], checksums=checksums)
    elif name.endswith("(staged)"):
        found.kind, found.half_written = "fsdp_safe", True
        found.problems.append("a half-written save that never got its name. The next run in this folder removes it.")
    else:
        config = found.file_set.paths.get("config.json")
        _examine_foreign(found, slice_finder(config) if slice_finder and config else likely_slices, checksums=checksums)
        if any(map(looks_ours, sources)):
            found.kind = "fsdp_safe"
            found.problems += unreadable or [f"{MANIFEST} is missing, so the optimizer's state cannot be read."]
    return found


def non_finite(found: Found) -> Iterator[str]:
    """The tensors with NaN in them, or with an infinity outside a mask."""
    checkpoint = found.checkpoint
    assert checkpoint
    tensors = {
        key: tensor
        for key, tensor in all_tensors(checkpoint).items()
        if tensor.spec.dtype.is_floating_point
        and not any(found.bad_files.intersection(e.paths()) for e in tensor.extents)
    }
    reader = Reader(checkpoint, quiet=True)
    with progress(f"Reading {found.name}", sum(tensor.spec.nbytes for tensor in tensors.values())) as advance:
        for key, (spec, _, _) in tensors.items():
            count = 0
            for chunk in Region.whole(spec.numel).chunks(WINDOW // 8):
                values = torch.empty(
                    chunk.numel,
                    dtype=torch.promote_types(torch.float32, spec.dtype) if spec.dtype.itemsize > 1 else torch.float32,
                )
                reader.fill([LocalShard(key, spec, chunk, values)], tensors)
                count += int((values.isnan() if "mask" in key.name else ~values.isfinite()).sum())
                advance(chunk.numel * spec.dtype.itemsize)
            if count:
                yield f"{key} has {count} values that are not finite."


def all_tensors(checkpoint: Checkpoint) -> dict[TensorKey, StoredTensor]:
    """Those of a foreign checkpoint go by the names, or the indices, that it has for them."""
    if checkpoint.external is None:
        return checkpoint.manifest.tensors
    tensors = {
        TensorKey(item, name): t
        for item, saved in checkpoint.external.weights.items()
        for name, t in saved.tensors.items()
    }
    for item, optimizer in checkpoint.external.optimizers.items():
        for param, slots in optimizer.state.items():
            tensors |= {
                TensorKey(item, str(param), slot): t for slot, t in slots.items() if isinstance(t, StoredTensor)
            }
    return tensors


def _examine_ours(found: Found, record: Manifest, sources: list[Path], *, checksums: bool) -> None:
    found.kind, paths = "fsdp_safe", {}
    with progress(f"Checking {found.name}", record.size) as advance:
        for path, (digest, _, hosts) in record.files.items():
            blocks = range(len(digest.checksums) if checksums else 0)
            faults = {
                source / path: find_fault(source / path, digest, blocks)
                for source in sources
                if (source / path).is_file()
            }
            advance(digest.size)
            if good := [place for place, fault in faults.items() if not fault]:
                paths[path] = good[0]
            else:
                found.bad_files.add(path)
            found.problems += [
                f"{place} {fault.text}{'; a copy is good' * bool(good)}." for place, fault in faults.items() if fault
            ]
            found.problems += [] if faults else [f"{path} is missing (written on {listing(dict.fromkeys(hosts), 3)})."]
    found.checkpoint = _alone(found, record, paths)
    found.is_scrambled = migration.is_scrambled(found.checkpoint)
    if found.is_scrambled:
        found.problems.append(migration.SCRAMBLED)


def _examine_foreign(found: Found, find_slices: SliceFinder, *, checksums: bool) -> None:
    file_set = found.file_set
    contents = detect.read(file_set, find_slices=find_slices)
    problems = list(contents.problems)
    for name in detect.public_files(file_set)[:1]:  # A resume would not need it, but `from_pretrained` does.
        with detect.reading(name, problems):
            detect.read_public(file_set, name, find_slices)
    found.problems += dict.fromkeys(map(str, problems))
    is_trainers = folders.step_of(found.name) is not None
    if not (contents.weights or found.problems or is_trainers):
        raise NoCheckpointError(f"{found.sources[0]} holds no checkpoint and no model.")
    if not (contents.weights or found.problems):
        found.problems.append("it holds no weights.")
    if is_trainers and not found.trainer_state:
        found.half_written = True
        found.problems.append(f"a half-written save: {TRAINER_STATE}, which is written last, is missing or cut short.")
    for path, place in file_set.paths.items() if checksums else ():
        if path.endswith((".pt", ".pth", ".bin")) and zipfile.is_zipfile(place) and not _crc_matches(place):
            found.problems.append(f"{path} does not match its checksum.")
    is_accelerates = any(path.startswith("random_states") for path in file_set.sizes)
    found.kind = (
        "stock Trainer"
        if TRAINER_STATE in file_set.sizes or is_trainers
        else "accelerate"
        if is_accelerates
        else "model"
    )
    found.checkpoint = _alone(found, external.manifest_of(contents, file_set), file_set.paths)
    found.checkpoint.external = contents


def _crc_matches(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            unchecked = not any(entry.CRC for entry in archive.infolist())  # torch can be told to leave them out.
            return unchecked or archive.testzip() is None
    except zipfile.BadZipFile:
        return False


def _alone(found: Found, record: Manifest, paths: dict[str, Path]) -> Checkpoint:
    ranks = Ranks()
    locations = {path: [0] for path in paths}
    return Checkpoint(found.sources[0], record, locations, DiskTopology(0, (0,), (ranks.host,)), ranks, 0, paths=paths)
