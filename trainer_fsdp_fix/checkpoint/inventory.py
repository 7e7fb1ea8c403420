"""Lists what a folder holds across storage domains, including the files that other code put there."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainer_fsdp_fix.checkpoint.copies import Holders
from trainer_fsdp_fix.cluster.domains import Domains
from trainer_fsdp_fix.cluster.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.pieces import Key
from trainer_fsdp_fix.storage import files, manifest, tensor_files
from trainer_fsdp_fix.storage.manifest import FileRecord, Manifest, StoredTensor

# Files up to this size go to every node, because transformers and subclasses read them by path on every rank.
_SMALL_FILE = 64 << 20
# Each node's version of these says the same in other words (run times, its own rank), so the first serves all.
_INTERCHANGEABLE = {"trainer_state.json", "training_args.bin", "README.md"}


class Written(NamedTuple):
    """A file that this rank wrote, and its stamp at that moment."""

    record: FileRecord
    stamp: object


@dataclass(frozen=True)
class Saved:
    """A committed checkpoint. `stamps` describe this domain's files at that moment, on its leader."""

    folder: Path
    manifest: Manifest
    domains: Domains
    holders: Holders
    stamps: Mapping[str, object]
    digests_as_written: Mapping[str, files.Digest]
    """Of this rank's files, before any other code could edit them."""
    frozen: Mapping[str, Any]


def take_inventory(
    folder: Path, written: Mapping[str, Written], tensors: Mapping[Key, StoredTensor], domains: Domains, ranks: Ranks
) -> tuple[dict[str, FileRecord], Holders]:
    """A collective. Checksums whatever was added or changed since we wrote it."""
    ours = {}
    for path, (record, stamp) in written.items():
        if files.stamp(folder / path) == stamp:
            ours[path] = record
        elif changed := recheck(folder, path, record, tensors):
            ours[path] = changed
    reports = ranks.gather("written files", ours)
    theirs = {}
    if domains.is_leader:
        known = {path for rank in domains.members[domains.mine] for path in reports[rank]}
        for path in files.walk(folder):
            if path not in known and path != manifest.NAME:
                digest = files.adopt(folder / path)
                theirs[path] = FileRecord(digest, "all" if digest.size <= _SMALL_FILE else "main")
    found = [*enumerate(reports), *enumerate(ranks.gather("other files", theirs))]
    return merge_reports([(domains.leader_of[rank], report) for rank, report in found], domains.members)


def merge_reports(
    reports: list[tuple[int, dict[str, FileRecord]]], domains: Collection[int]
) -> tuple[dict[str, FileRecord], Holders]:
    """One record for each path. A file of which each domain has its own version stays where it is, unlisted."""
    versions = defaultdict(list)
    for domain, report in reports:
        for path, record in report.items():
            versions[path].append((domain, record))
    records, holders = {}, {}
    for path, found in sorted(versions.items()):
        first = found[0][1]
        same = [domain for domain, record in found if record.digest == first.digest]
        if len(same) == len(found) or path in _INTERCHANGEABLE:
            records[path] = first._replace(placement="all") if len(same) == len(domains) > 1 else first
            holders[path] = same
    return records, holders


def recheck(folder: Path, path: str, record: FileRecord, tensors: Mapping[Key, StoredTensor]) -> FileRecord | None:
    """The new record of a file that the user's code rewrote, or `None` if it deleted it. Tensors must have survived."""
    exists = (folder / path).is_file()
    expected = [
        (key, tensor.spec.dtype, extent)
        for key, tensor in tensors.items()
        for extent in tensor.extents
        if path.startswith(extent.file.partition("*")[0]) and path in extent.paths()
    ]
    header = tensor_files.read_header(folder / path) if expected and exists else {}
    for key, dtype, extent in expected:
        found = header.get(extent.entry)
        if not found or (found.spec.dtype, found.spec.numel) != (dtype, extent.run.length):
            raise CheckpointError(
                f"a resume needs {key} as {path} had it, and the script {'rewrites' if exists else 'deletes'} that "
                "file. Let it write its own version of the model to another folder."
            )
    return record._replace(digest=files.adopt(folder / path)) if exists else None
