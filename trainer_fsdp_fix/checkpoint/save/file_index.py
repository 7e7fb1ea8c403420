"""Lists what a folder holds across storage domains, including the files that other code put there."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainer_fsdp_fix.checkpoint.lifecycle.replication import FileLocations
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import safetensors_file
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.formats.manifest import FileRecord, Manifest, Placement
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.checksum import Checksums, Digest

# Files up to this size go to every node, because transformers and subclasses read them by path on every rank.
_SMALL_FILE = 64 << 20
# Each node's version of these says the same in other words (run times, its own rank), so the first serves all.
_INTERCHANGEABLE = {"trainer_state.json", "training_args.bin", "README.md"}

Headers = Mapping[str, Mapping[str, TensorSpec]]
"""For each file of whole tensors, the tensors that the save wrote there, in their order."""


class Written(NamedTuple):
    """A file that this rank wrote, and its stamp at that moment."""

    record: FileRecord
    stamp: object


@dataclass(frozen=True)
class SavedCheckpoint:
    """A committed checkpoint. `stamps` describe this domain's files at that moment, on its leader."""

    folder: Path
    manifest: Manifest
    topology: DiskTopology
    locations: FileLocations
    stamps: Mapping[str, object]
    digests_as_written: Mapping[str, Digest]
    """Of this rank's files, before any other code could edit them."""
    frozen: Mapping[str, Any]
    headers: Headers


def require_files(folder: Path, sizes: Mapping[str, int]) -> None:
    """Raise if any of these files is absent, or shorter than its size."""
    stamps = {path: files.stamp(folder / path) for path in sizes}
    lost = [
        f"{path} is {'cut short' if now else 'gone'}"
        for path, now in stamps.items()
        if not now or now.size < sizes[path]
    ]
    if lost:
        raise CheckpointError(
            f"{listing(lost, 4)}, although this save wrote it. Something has deleted or changed the unfinished "
            "checkpoint: another job with the same output folder, a clean-up script, or the script itself."
        )


def index_files(
    folder: Path,
    written: Mapping[str, Written],
    tensors: Mapping[TensorKey, StoredTensor],
    headers: Headers,
    topology: DiskTopology,
    ranks: Ranks,
) -> tuple[dict[str, FileRecord], FileLocations]:
    """List the folder on all ranks, and checksum whatever was added or changed since we wrote it.

    Raises if a file that we wrote is absent or short. Only those in `headers` may shrink, if they keep their tensors.
    """
    require_files(folder, {path: 0 if path in headers else record.digest.size for path, (record, _) in written.items()})
    ours = {}
    for path, (record, stamp) in written.items():
        now = files.stamp(folder / path)
        if now and now == stamp and now.size == record.digest.size:
            ours[path] = record
        else:
            ours[path] = recheck(folder, path, record, tensors, headers.get(path)) or record
    reports = ranks.gather("written files", ours)
    theirs = {}
    if topology.is_first_on_disk:
        known = {path for rank in topology.ranks_on[topology.my_disk] for path in reports[rank]}
        for path in files.walk(folder):
            if path not in known and path != MANIFEST:
                digest = files.sync_and_checksum(folder / path)
                theirs[path] = FileRecord(digest, Placement.ALL if digest.size <= _SMALL_FILE else Placement.MAIN)
    found = [*enumerate(reports), *enumerate(ranks.gather("other files", theirs))]
    return merge_reports([(topology.disk_of[rank], report) for rank, report in found], topology.ranks_on)


def merge_reports(
    reports: list[tuple[int, dict[str, FileRecord]]], topology: Collection[int]
) -> tuple[dict[str, FileRecord], FileLocations]:
    """One record for each path. A file of which each domain has its own version stays where it is, unlisted."""
    versions = defaultdict(list)
    for disk, report in reports:
        for path, record in report.items():
            versions[path].append((disk, record))
    records, locations = {}, {}
    for path, found in sorted(versions.items()):
        first = found[0][1]
        same = [disk for disk, record in found if record.digest == first.digest]
        if len(same) == len(found) or path in _INTERCHANGEABLE:
            records[path] = first._replace(placement=Placement.ALL) if len(same) == len(topology) > 1 else first
            locations[path] = same
    return records, locations


def recheck(
    folder: Path,
    path: str,
    record: FileRecord,
    tensors: Mapping[TensorKey, StoredTensor],
    header: Mapping[str, TensorSpec] | None = None,
) -> FileRecord | None:
    """The new record of a file that the user's code rewrote, or `None` if it deleted it.

    A file that a resume reads tensors from must keep their values, or they would no longer go with the optimizer's
    state. Given the `header` that the file had, it may list them in another order.
    """
    exists = (folder / path).is_file()
    digest = files.sync_and_checksum(folder / path) if exists else None
    needed = [
        key
        for key, tensor in tensors.items()
        for extent in tensor.extents
        if path.startswith(extent.file.partition("*")[0]) and path in extent.paths()
    ]
    if (
        needed
        and digest != record.digest
        and not (exists and header and _digest_as(header, folder / path) == record.digest)
    ):
        raise CheckpointError(
            f"a resume needs {listing(needed, 2)} as {path} had it, and the script "
            f"{'rewrites' if exists else 'deletes'} that file. Let it write its own version of the model to "
            "another folder."
        )
    return record._replace(digest=digest) if digest else None


def _digest_as(header: Mapping[str, TensorSpec], path: Path) -> Digest | None:
    """The digest that a safetensors file would have with these tensors in this order, or `None` if it lacks one."""
    found = safetensors_file.read_header(path)
    if any(name not in found or found[name].spec != spec for name, spec in header.items()):
        return None
    checksums = Checksums()
    checksums.update(safetensors_file.encode_header(header))
    for name, spec in header.items():
        for chunk in Region.whole(spec.nbytes).chunks(WINDOW):
            buffer = memoryview(bytearray(chunk.numel))
            files.read_into(path, found[name].offset + chunk.start, buffer)
            checksums.update(buffer)
    return checksums.digest()
