"""What is remembered of the last save, so that the next can link its files and callbacks can still edit it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.lifecycle.amendment import Header
from trainer_fsdp_fix.checkpoint.lifecycle.file_copies import FileLocations
from trainer_fsdp_fix.checkpoint.save.incremental import FrozenFiles
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.storage import files

Stamps = Mapping[str, files.Stamp | None]


@dataclass(frozen=True)
class CommittedSave:
    """A checkpoint that this run has written."""

    folder: Path
    entry: Entry
    """What the catalog will say about it, as far as is needed to order it among others."""
    manifest: Manifest
    topology: DiskTopology
    locations: FileLocations
    stamps: Stamps
    """What `stamp_files` returned after the commit."""
    frozen: Mapping[str, FrozenFiles]
    headers: Mapping[str, Header]
    retention: Retention
    """The retention settings that rank 0 had for this save."""
    not_finite: TensorKey | None
    """A tensor in it that has a NaN or an infinity, if there is one."""


def stamp_files(folder: Path, locations: FileLocations, topology: DiskTopology) -> Stamps:
    """Return a stamp of each file on this disk, to detect later edits. Only the first rank of a disk gets any."""
    return {path: files.stamp(folder / path) for path, disks in locations.items() if topology.rank in disks}
