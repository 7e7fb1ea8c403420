"""Lists the files of a save on all disks, including those that other code put there."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.lifecycle.amendment import Header, check_edit
from trainer_fsdp_fix.checkpoint.lifecycle.file_copies import FileLocations
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import require_files
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.formats.filenames import MANIFEST, TRAINER_STATE, TRAINING_ARGS
from trainer_fsdp_fix.formats.manifest import FileRecord, Placement
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.storage import files

# Files up to this size go to every node, because transformers and subclasses read them by path on every rank.
_SMALL_FILE = 64 << 20
# The nodes' versions of these files differ only in timings and rank numbers, so the first node's is used for all.
_INTERCHANGEABLE = {TRAINER_STATE, TRAINING_ARGS, "README.md"}


class WrittenFile(NamedTuple):
    """A file that this rank wrote, and its stamp at that moment."""

    record: FileRecord
    stamp: files.Stamp | None


class FileIndex(NamedTuple):
    """The files of one save, and the disks that have each. It is the same on every rank."""

    records: Mapping[str, FileRecord]
    locations: FileLocations

    @property
    def size(self) -> int:
        return sum(record.digest.size for record in self.records.values())

    def sizes_on(self, disk: int) -> dict[str, int]:
        """Return the size of each file that one disk has."""
        return {path: record.digest.size for path, record in self.records.items() if disk in self.locations[path]}


def index_files(
    folder: Path,
    written: Mapping[str, WrittenFile],
    tensors: Mapping[TensorKey, StoredTensor],
    headers: Mapping[str, Header],
    topology: DiskTopology,
    ranks: Ranks,
) -> FileIndex:
    """List the folder on every disk, and checksum what other code has added or changed. Every rank must call it.

    Raises if a file that this rank wrote is missing or truncated. The script may rewrite a file in `headers` to another
    size, as long as the tensors that a resume needs keep their values.
    """
    require_files(folder, {path: 0 if path in headers else file.record.digest.size for path, file in written.items()})
    ours = {}
    for path, (record, stamp) in written.items():
        now = files.stamp(folder / path)
        if now and now == stamp and now.size == record.digest.size:
            ours[path] = record
        else:
            ours[path] = check_edit(folder, path, record, tensors, headers.get(path)) or record
    reports = ranks.gather("written files", ours)
    others = {}
    if topology.is_first_on_disk:
        known = {path for rank in topology.ranks_on[topology.my_disk] for path in reports[rank]}
        for path in files.walk(folder):
            if path not in known and path != MANIFEST:
                digest = files.sync_and_checksum(folder / path)
                others[path] = FileRecord(digest, Placement.ALL if digest.size <= _SMALL_FILE else Placement.MAIN)
    return merge_reports([*enumerate(reports), *enumerate(ranks.gather("other files", others))], topology)


def merge_reports(reports: Iterable[tuple[int, Mapping[str, FileRecord]]], topology: DiskTopology) -> FileIndex:
    """Make one index of the files that each rank has found.

    A file of which the disks have different versions, such as a node's log, stays where it is and is not listed.
    """
    versions = defaultdict(list)
    for rank, report in reports:
        for path, record in report.items():
            versions[path].append((topology.disk_of[rank], record))
    records, locations = {}, {}
    for path, found in sorted(versions.items()):
        _, first = found[0]
        disks = [disk for disk, record in found if record.digest == first.digest]
        if len(disks) == len(found) or path in _INTERCHANGEABLE:
            is_everywhere = len(disks) == len(topology.ranks_on) > 1
            records[path] = first._replace(placement=Placement.ALL) if is_everywhere else first
            locations[path] = disks
    return FileIndex(records, locations)
