"""Opens a checkpoint that this package wrote, which its manifest describes."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import override

from trainer_fsdp_fix.checkpoint.lifecycle.catalog import looks_ours
from trainer_fsdp_fix.checkpoint.lifecycle.file_copies import Copy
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
from trainer_fsdp_fix.errors import DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.formats import filenames, manifest, safe_pickle
from trainer_fsdp_fix.formats.external.base import StoredWeights
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.storage import folders


class NativeSource(CheckpointSource):
    """A checkpoint of ours. Its `tensors` are the manifest's, unless others are given."""

    has_manifest = True

    def __init__(
        self, files: CheckpointFiles, record: Manifest, tensors: Mapping[TensorKey, StoredTensor] | None = None
    ) -> None:
        info = record.info
        run = RunInfo(info.get("backend"), info.get("ranks", 1), info.get("global_batch"), info.get("step"))
        super().__init__(files, run, info.get("owners", ()), record.tensors if tensors is None else tensors)
        self.manifest = record

    @property
    @override
    def size(self) -> int:
        return sum(self.manifest.files[path].digest.size for path in self.files.locations)

    @override
    def files_of(self, item: str) -> set[str]:
        return self.manifest.files_of(item)

    @override
    def read_state(self, path: str) -> Any:
        return safe_pickle.load(self.files.path_of(path)) if path in self.files else None

    @override
    def weights(self, item: str) -> StoredWeights:
        tensors = {key.name: tensor for key, tensor in self.tensors_of(item).items()}
        return StoredWeights(self.folder.name, tensors, live_names=True)

    @override
    def module_state(self, item: str, rank: int, prefixes: Collection[str]) -> SavedModuleState:
        path = filenames.for_rank(filenames.module_state(item), rank)
        self.fetch([path] if path in self.files else [])
        state = self.read_state(path)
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
    """The newest manifest that any disk has in a folder."""

    manifest: Manifest
    present: list[int]
    """The disks whose files may be of that save: they have a version of its manifest, or one that is damaged."""
    current: list[int]
    """The disks that have this very version."""


class _Version(NamedTuple):
    created: float
    save_id: str


class _DiskReport(NamedTuple):
    version: _Version | None = None
    problem: str | None = None
    has_files: bool = False


def choose_manifest(folder: Path, topology: DiskTopology, ranks: Ranks) -> ChosenManifest | None:
    """Read the manifest on every disk. Returns `None` if another program wrote the folder. Every rank must call it."""
    record, mine = _look_for_manifest(folder, ranks.host) if topology.is_first_on_disk else (None, _DiskReport())
    reports = ranks.gather("manifests", mine)
    versions = {disk: report.version for disk, report in enumerate(reports) if report.version}
    problems = {disk: report.problem for disk, report in enumerate(reports) if report.problem}
    if not versions:
        if problems:
            raise DamagedCheckpointError(f"{listing(problems.values(), 2, '; ')}.")
        if any(report.has_files for report in reports):
            return None
        shown = ranks.broadcast("path", str(folder))
        raise NoCheckpointError(f"there is no checkpoint at {shown} on any node. Check the path.")
    newest = max(versions, key=versions.__getitem__)
    chosen = ranks.broadcast("manifest", record, newest)
    assert chosen is not None
    same_save = [disk for disk, version in versions.items() if version.save_id == chosen.save_id]
    current = [disk for disk, version in versions.items() if version == versions[newest]]
    return ChosenManifest(chosen, sorted([*same_save, *problems]), current)


def open_native(
    folder: Path, chosen: ChosenManifest, topology: DiskTopology, ranks: Ranks, *, item: str | None, copies: int | None
) -> NativeSource:
    """Check all files, or those of one `item`, and raise if any has no good copy. Every rank must call it.

    With `copies`, bad files are then replaced, and each file gets that many copies again.
    """
    record = chosen.manifest
    paths = record.files if item is None else record.files_of(item)
    locations, faults = verify.check_files(folder, record, paths, chosen.present, topology, ranks)
    if losses := verify.describe_losses(record, locations, faults, topology):
        raise DamagedCheckpointError(
            f"{listing(losses, 12, '; ')}. No good copy was found on any node. (If you edited or deleted a config or "
            "other small file on purpose, run trainer-fsdp-fix verify --accept-edits on the folder.)"
        )
    if faults and ranks.is_main:
        bad = listing((verify.describe_fault(*fault, topology) for fault in faults.items()), 6, "; ")
        logger.warning("%s has damaged files, for which good copies on other nodes are used: %s.", folder, bad)
    files = CheckpointFiles(folder, locations, topology, ranks)
    if copies is not None:
        files = repair.restore_copies(files, record, faults, chosen.present, copies)
        if topology.rank in chosen.present and topology.rank not in chosen.current:
            manifest.write(record, folder)
    return NativeSource(files, record)


def _look_for_manifest(folder: Path, host: str) -> tuple[Manifest | None, _DiskReport]:
    try:
        record = manifest.read(folder)
    except DamagedCheckpointError as error:
        return None, _DiskReport(problem=f"on {host}, {error}")
    if record:
        return record, _DiskReport(_Version(record.created, record.save_id))
    if not folder.is_dir():
        return None, _DiskReport()
    if looks_ours(folder):
        return None, _DiskReport(problem=f"{filenames.MANIFEST} is missing on {host}")
    return None, _DiskReport(
        has_files=any(not path.name.startswith(folders.HIDDEN_PREFIX) for path in folder.iterdir())
    )
