"""Opens a checkpoint that this package wrote, which its manifest describes."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import override

from trainer_fsdp_fix.checkpoint.catalog import optimizer_files
from trainer_fsdp_fix.checkpoint.catalog.sighting import looks_ours
from trainer_fsdp_fix.checkpoint.lifecycle.file_copies import Copy, FileLocations
from trainer_fsdp_fix.checkpoint.load import repair, verify
from trainer_fsdp_fix.checkpoint.load.source import (
    CheckpointFiles,
    CheckpointSource,
    LiveParameters,
    RunInfo,
    SavedModuleState,
    SavedOptimizer,
)
from trainer_fsdp_fix.checkpoint.optimizer_metadata import OptimizerMetadata
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.errors import DamagedCheckpointError, UnreadableCheckpointError
from trainer_fsdp_fix.formats import filenames, manifest, safe_pickle
from trainer_fsdp_fix.formats.external.base import StoredWeights
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.storage.faults import FaultKind


class NativeSource(CheckpointSource):
    """A checkpoint of ours. Its `tensors` are the manifest's, unless others are given."""

    has_manifest = True

    def __init__(
        self, files: CheckpointFiles, record: Manifest, tensors: Mapping[TensorKey, StoredTensor] | None = None
    ) -> None:
        info = record.info
        run = RunInfo(
            backend=info.get("backend"),
            ranks=info.get("ranks", 1),
            global_batch=info.get("global_batch"),
            step=info.get("step"),
            owes_evaluation=info.get("owes_evaluation") is True,
            ranks_per_batch=info.get("ranks_per_batch"),
        )
        super().__init__(files, run, info.get("owners", ()), record.tensors if tensors is None else tensors)
        self.manifest = record

    @property
    @override
    def size(self) -> int:
        return sum(self.manifest.files[path].digest.size for path in self.files.locations)

    @property
    @override
    def lost_optimizer(self) -> bool:
        return bool(self.manifest.info.get(optimizer_files.THINNED))

    @override
    def files_of(self, item: str) -> set[str]:
        return self.manifest.files_of(item)

    @override
    def read_state(self, path: str) -> Any:
        return safe_pickle.load(self.files.path_of(path)) if path in self.files else None

    @override
    def read_own_state(self, path: str) -> Any:
        files, topology = self.files, self.files.topology
        if len(topology.ranks_on) == 1:
            return self.read_state(path)
        wanted = {}
        if path in files and not files.is_on_this_disk(path):  # It is sent, since the folder may be read-only.
            wanted[topology.rank_on(files.locations[path][0], topology.rank)] = path
        asked = self.ranks.exchange("state wanted", wanted)
        sent = self.ranks.exchange("state", {rank: self.read_state(theirs) for rank, theirs in asked.items()})
        return sent.popitem()[1] if wanted else self.read_state(path)

    @override
    def weights(self, item: str) -> StoredWeights:
        tensors = {key.name: tensor for key, tensor in self.tensors_of(item).items()}
        return StoredWeights(self.folder.name, tensors, live_names=True)

    @override
    def module_state(self, item: str, rank: int, prefixes: Collection[str]) -> SavedModuleState:
        state = self.read_own_state(filenames.for_rank(filenames.module_state(item), rank))
        return SavedModuleState(state["buffers"], state["extra"]) if state else SavedModuleState({}, {})

    @override
    def optimizer(self, item: str, describe_live: Callable[[], LiveParameters] | None = None) -> SavedOptimizer:
        metadata = OptimizerMetadata.from_dict(self.read_state(filenames.optimizer_metadata(item)))
        return SavedOptimizer(metadata, self.tensors_of(item))

    @override
    def fetch(self, paths: Collection[str]) -> None:
        files = self.files
        lacking = self.ranks.gather("fetch", [path for path in paths if not files.is_on_this_disk(path)])
        wanted = {(path, files.topology.disk_of[rank]) for rank, report in enumerate(lacking) for path in report}
        needed = [Copy(path, files.locations[path][0], disk) for path, disk in sorted(wanted)]
        self.files = repair.add_copies(files, self.manifest, needed)


class ChosenManifest(NamedTuple):
    """The latest revision of the manifest of one save, of all that the disks have."""

    manifest: Manifest
    present: list[int]
    """The disks whose files may be of that save: they have a version of its manifest, or one that is damaged."""
    current: list[int]
    """The disks that have this very version."""


class _DiskReport(NamedTuple):
    version: tuple[tuple[int, float], str] | None = None
    """The version of this disk's manifest, and a hash of its digests, as two disks may each have amended theirs."""
    problem: str | None = None


def choose_manifest(folder: Path, save_id: str, topology: DiskTopology, ranks: Ranks) -> ChosenManifest:
    """Read the whole manifest of one save on every disk that has it. Every rank must call it."""
    record, mine = None, _DiskReport()
    if topology.is_first_on_disk:
        record, mine = _look_for_manifest(folder, save_id, ranks.host)
    reports = ranks.gather("manifests", mine)
    versions = {disk: report.version for disk, report in enumerate(reports) if report.version}
    problems = {disk: report.problem for disk, report in enumerate(reports) if report.problem}
    if not versions:
        raise DamagedCheckpointError(f"{listing(problems.values(), 2, '; ') or 'it was replaced just now'}.")
    newest = max(versions, key=lambda disk: versions[disk][0])
    chosen = ranks.broadcast("manifest", record, newest)
    assert chosen is not None
    current = [disk for disk, version in versions.items() if version == versions[newest]]
    return ChosenManifest(chosen, sorted([*versions, *problems]), current)


def open_native(
    folder: Path,
    chosen: ChosenManifest,
    topology: DiskTopology,
    ranks: Ranks,
    *,
    item: str | None,
    copies: int | None,
    checksums: bool = True,
) -> NativeSource:
    """Check all files, or those of one `item`, and raise if any has no good copy. Every rank must call it.

    A checkpoint whose optimizer has been deleted opens without it. With `copies`, bad files are then replaced, and each
    file gets that many copies again. Without `checksums`, files are judged by their sizes.
    """
    record = usable = chosen.manifest
    paths = list(record.files)
    if item is not None:  # A model's master weights count as optimizer state, and are not needed.
        paths = [path for path in record.files_of(item) if not optimizer_files.is_optimizer_file(path)]
    locations, faults = verify.check_files(folder, record, paths, chosen.present, topology, ranks, checksums=checksums)
    if lost := [path for path, disks in locations.items() if not disks]:
        _refuse_unless_optimizer_removed(chosen, lost, locations, faults, topology)
        usable = optimizer_files.without_optimizer(record, lost)
        locations = {path: disks for path, disks in locations.items() if path in usable.files}
        faults = {path: found for path, found in faults.items() if path in usable.files}
    if faults and ranks.is_main:
        bad = listing((verify.describe_fault(*fault, topology) for fault in faults.items()), 6, "; ")
        logger.warning("%s has damaged files, for which good copies on other nodes are used: %s.", folder, bad)
    files = CheckpointFiles(folder, locations, topology, ranks)
    if copies is not None:
        files = repair.restore_copies(files, record, faults, chosen.present, copies)
        if topology.rank in chosen.present and topology.rank not in chosen.current:
            manifest.write(record, folder)
    return NativeSource(files, usable)


def _refuse_unless_optimizer_removed(
    chosen: ChosenManifest, lost: list[str], locations: FileLocations, faults: verify.Faults, topology: DiskTopology
) -> None:
    record = chosen.manifest
    losses = listing(verify.describe_losses(record, lost, faults, topology), 12, "; ")
    if any(fault.kind is FaultKind.UNREADABLE for path in lost for fault in faults.get(path, {}).values()):
        raise UnreadableCheckpointError(f"{losses}. Nothing was done to it. Check that disk, and try again.")
    on_each_disk = [
        {path for path, disks in locations.items() if disk in disks or disk in faults.get(path, ())}
        for disk in chosen.present
    ]
    if not optimizer_files.was_removed(record, locations, lost, on_each_disk):
        raise DamagedCheckpointError(
            f"{losses}. No good copy was found on any node. (If you edited or deleted a config or other small file on "
            "purpose, run trainer-fsdp-fix verify --accept-edits on the folder.)"
        )


def _look_for_manifest(folder: Path, save_id: str, host: str) -> tuple[Manifest | None, _DiskReport]:
    try:
        record = manifest.read(folder)
    except DamagedCheckpointError as error:
        return None, _DiskReport(problem=f"on {host}, {error}")
    if record and record.save_id == save_id:
        digests = {path: entry.digest for path, entry in record.files.items()}
        return record, _DiskReport((record.version, manifest.checksum(digests)))
    if record is None and looks_ours(folder):
        return None, _DiskReport(problem=f"{filenames.MANIFEST} is missing on {host}")
    return None, _DiskReport()
