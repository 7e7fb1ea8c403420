"""Finds a checkpoint, checks it and restores its lost copies. Each step is one decision for all ranks."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer_fsdp_fix.checkpoint.lifecycle import replication, transaction
from trainer_fsdp_fix.checkpoint.lifecycle.catalog import looks_ours, names_in
from trainer_fsdp_fix.checkpoint.load import external, verify
from trainer_fsdp_fix.checkpoint.load.file_sets import ClusterFileSet
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology, detect_topology
from trainer_fsdp_fix.errors import DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.formats import manifest, safe_pickle
from trainer_fsdp_fix.formats.external import detect as detect
from trainer_fsdp_fix.formats.external.detect import ExternalContents
from trainer_fsdp_fix.formats.filenames import MANIFEST, TRAINER_STATE
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import listing, logger, readable_size
from trainer_fsdp_fix.storage import folders


@dataclass
class Checkpoint:
    """A checked checkpoint. `folder` is this rank's path to it; `locations` covers the files that were checked."""

    folder: Path
    manifest: Manifest
    locations: replication.FileLocations
    topology: DiskTopology
    ranks: Ranks
    seconds: float
    """Spent on it so far."""
    external: ExternalContents | None = None
    """What was found in it, if another program wrote it."""
    objects: dict[str, Any] = field(default_factory=dict)
    """Small state that has been read already, by the path that it has or would have in a checkpoint of ours."""
    paths: dict[str, Path] = field(default_factory=dict)
    """For a checkpoint that was collected into several folders, where each file is."""
    reordered: set[str] | None = None
    """The parameters that `migration` repairs as they are read, once it has looked."""

    def path_of(self, path: str) -> Path:
        return self.paths.get(path) or self.folder / path

    def read(self, path: str) -> Any:
        """The small state in a file, or `None` if there is no such file."""
        if self.external or path not in self.locations:
            return self.objects.get(path)
        return safe_pickle.load(self.path_of(path))

    def holds(self, item: str) -> bool:
        return item in self.manifest.info.get("owners", ())

    def fetch(self, paths: Iterable[str]) -> None:
        """A collective: give each rank's domain the files that the rank names."""
        wishes = self.ranks.gather(
            "fetch", [path for path in paths if self.topology.my_disk not in self.locations[path]]
        )
        needed = {(path, self.topology.disk_of[rank]) for rank, wish in enumerate(wishes) for path in wish}
        self.add_copies([replication.Copy(path, self.locations[path][0], target) for path, target in sorted(needed)])

    def add_copies(self, needed: list[replication.Copy], absent: Collection[int] = ()) -> None:
        """A collective. The domains in `absent` have no folder of this save, and get one."""
        if not needed:
            return
        fresh = self.topology.my_disk in absent
        home = self.folder.parent if fresh else self.folder
        scratch = folders.hidden(home, folders.Purpose.SCRATCH, self.ranks.broadcast("repair id", folders.new_id()))
        temp_dir = scratch / self.folder.name
        try:
            replication.copy_files(needed, self.manifest.files, self.folder, temp_dir, self.topology, self.ranks)
            if self.topology.is_first_on_disk and fresh:
                temp_dir.mkdir(parents=True, exist_ok=True)
                manifest.write(self.manifest, temp_dir)
                folders.sync_tree(temp_dir)
                if self.folder.exists() and folders.step_of(self.folder.name) is None:
                    folders.merge(temp_dir, self.folder, last=[MANIFEST])
                elif trash := transaction.put_in_place(temp_dir, self.manifest):
                    folders.remove(trash)
            elif self.topology.is_first_on_disk:
                folders.merge(temp_dir, self.folder)
            self.ranks.barrier("copies in place")
        finally:
            if self.topology.is_first_on_disk:
                folders.remove(scratch)
        self.locations = replication.with_copies(self.locations, needed)

    def log_load(self, what: str = "") -> None:
        if self.ranks.is_main:
            used = (
                {extent.file for tensor in self.manifest.tensors.values() for extent in tensor.extents}
                if self.external
                else self.locations
            )
            size = sum(self.manifest.files[path].digest.size for path in used)
            logger.info("Loaded %s%s (%s) in %.2f s", what, self.folder, readable_size(size), self.seconds)


def open_checkpoint(
    folder: Path, ranks: Ranks, *, copy_count: int | None, item: str | None = None, only: str | None = None
) -> Checkpoint:
    """A collective. Checks every file, or those of one `item`, and changes nothing unless all are to be had.

    With `copy_count`, each domain then gets the files that it should hold. Without, nothing is written.
    With `only`, the checkpoint is that one file of weights.
    """
    began = time.perf_counter()
    with ranks.together(f"load {folder.name}"):
        topology = detect_topology(folder, ranks, must_write=False)
        chosen = None if only else _choose_manifest(folder, topology, ranks)
        if chosen is None:
            file_set = ClusterFileSet(folder, topology, ranks, only)
            checkpoint = _open_foreign(file_set, only, whole=item is None, share=copy_count is not None)
            checkpoint.seconds = time.perf_counter() - began
            return checkpoint
        record, present, current = chosen
        paths = record.files if item is None else record.files_of(item)
        locations, faults = verify.survey(folder, record, paths, present, topology, ranks)
        if losses := verify.describe_losses(record, locations, faults, topology):
            raise DamagedCheckpointError(
                f"{losses}. No good copy was found on any node. (If you edited or deleted a config or other small "
                "file on purpose, run trainer-fsdp-fix verify --accept-edits on the folder.)"
            )
        if faults and ranks.is_main:
            bad = listing((verify.describe_fault(*fault, topology) for fault in faults.items()), 6, "; ")
            logger.warning("%s has damaged files, for which good copies on other nodes are used: %s.", folder, bad)
        checkpoint = Checkpoint(folder, record, locations, topology, ranks, 0)
        if copy_count is not None:
            _repair(checkpoint, faults, present, current, copy_count)
    checkpoint.seconds = time.perf_counter() - began
    return checkpoint


def newest_good(
    root: Path, ranks: Ranks, *, copy_count: int | None, skip: Collection[str] = ()
) -> tuple[Checkpoint | None, dict[str, str]]:
    """A collective: the checkpoint with the highest step that is whole, and what is wrong with each later one."""
    damaged: dict[str, str] = {}
    for name in names_in(root, ranks):
        try:
            if name not in skip:
                checkpoint = open_checkpoint(root / name, ranks, copy_count=copy_count)
                if not checkpoint.external or TRAINER_STATE in checkpoint.locations:
                    return checkpoint, damaged
                damaged[name] = f"{name} is a half-written save: it has no {TRAINER_STATE}, which is written last."
        except (DamagedCheckpointError, NoCheckpointError) as error:
            damaged[name] = str(error)
    return None, damaged


def _open_foreign(file_set: ClusterFileSet, only: str | None, *, whole: bool, share: bool) -> Checkpoint:
    found = (
        ExternalContents(weights={"model": detect.read_public(file_set, only)})
        if only
        else detect.read(file_set, optimizers=whole)
    )
    if found.problems and (whole or not found.weights):
        raise found.problems[0]
    if found.problems and file_set.ranks.is_main:
        logger.warning("The weights are taken from %s, because %s", found.weights["model"].source, found.problems[0])
    objects = external.small_state(found, file_set) if whole else {}
    if share:
        external.share_file(
            TRAINER_STATE, file_set.folder, file_set, is_first_on_disk=file_set.topology.is_first_on_disk
        )
    record = external.manifest_of(found, file_set)
    return Checkpoint(file_set.folder, record, file_set.locations, file_set.topology, file_set.ranks, 0, found, objects)


def _choose_manifest(
    folder: Path, topology: DiskTopology, ranks: Ranks
) -> tuple[Manifest, list[int], list[int]] | None:
    """The newest manifest in any domain, the domains whose files may be of that save, and those that have it.

    `None` for a folder that another program wrote.
    """
    record, problem, names = None, None, []
    if topology.is_first_on_disk:
        try:
            record = manifest.read(folder)
        except DamagedCheckpointError as error:
            problem = f"on {ranks.host}, {error}"
        if record is None and folder.is_dir():
            names = [path.name for path in folder.iterdir() if not path.name.startswith(folders.HIDDEN_PREFIX)]
            if not problem and looks_ours(folder):
                problem = f"{MANIFEST} is missing on {ranks.host}"
    reports = ranks.gather("manifests", (record and (record.created, record.save_id), problem, bool(names)))
    versions = {rank: version for rank, (version, _, _) in enumerate(reports) if version}
    if not versions:
        if problems := [problem for _, problem, _ in reports if problem]:
            raise DamagedCheckpointError(f"{listing(problems, 2, '; ')}.")
        if any(occupied for _, _, occupied in reports):
            return None
        shown = ranks.broadcast("path", str(folder))
        raise NoCheckpointError(f"there is no checkpoint at {shown} on any node. Check the path.")
    source = max(versions, key=versions.__getitem__)
    chosen = ranks.broadcast("manifest", record, source)
    assert chosen is not None
    current = [rank for rank, version in versions.items() if version == versions[source]]
    same_save = [rank for rank, version in versions.items() if version[1] == chosen.save_id]
    return chosen, sorted(same_save + [rank for rank, (_, problem, _) in enumerate(reports) if problem]), current


def _repair(
    checkpoint: Checkpoint, faults: verify.Faults, present: list[int], current: list[int], copy_count: int
) -> None:
    topology, record, locations = checkpoint.topology, checkpoint.manifest, checkpoint.locations
    needed = [replication.Copy(path, locations[path][0], disk) for path, bad in faults.items() for disk in bad]
    spares = replication.missing_copies(
        record.files, replication.with_copies(locations, needed), topology.ranks_on, copy_count
    )
    # Spares must not be read from a copy that is yet to be mended.
    needed += [copy._replace(source=locations[copy.path][0]) for copy in spares]
    checkpoint.add_copies(needed, absent=[disk for disk in topology.ranks_on if disk not in present])
    if topology.rank in present and topology.rank not in current:
        manifest.write(record, checkpoint.folder)
    if needed and checkpoint.ranks.is_main:
        size = readable_size(sum(record.files[copy.path].digest.size for copy in needed))
        logger.warning("Restored %d files (%s) of %s on nodes that lacked them.", len(needed), size, checkpoint.folder)
