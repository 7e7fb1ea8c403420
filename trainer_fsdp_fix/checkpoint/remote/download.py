"""Brings a checkpoint from a store to the job's disks, or those of its files that they lack."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.job import note_download
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming, earlier_name
from trainer_fsdp_fix.checkpoint.catalog.optimizer_files import THINNED, was_removed, without_optimizer
from trainer_fsdp_fix.checkpoint.catalog.sighting import look_at, merge
from trainer_fsdp_fix.checkpoint.lifecycle.file_copies import FileLocations, missing_copies
from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import Transaction
from trainer_fsdp_fix.checkpoint.load import repair, verify
from trainer_fsdp_fix.checkpoint.load.native import choose_manifest
from trainer_fsdp_fix.checkpoint.load.source import CheckpointFiles
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.checkpoint.remote.sharing import deal
from trainer_fsdp_fix.distributed.long_work import Meter, run_long, run_on_main
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology, detect_topology
from trainer_fsdp_fix.errors import DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.formats.filenames import MANIFEST, rank_of
from trainer_fsdp_fix.formats.manifest import Manifest, Placement
from trainer_fsdp_fix.messages import announce, listing, progress, readable_size
from trainer_fsdp_fix.storage import files, folders
from trainer_fsdp_fix.storage.checksum import BLOCK, Checksums, Digest
from trainer_fsdp_fix.storage.stores.base import Store
from trainer_fsdp_fix.storage.threads import for_each

_BLOCKS_AT_ONCE = 8


def fetch(store: Store, entry: Entry, folder: Path, ranks: Ranks, copy_count: int = 1) -> None:
    """Make `folder` hold the store's checkpoint `entry`. Every rank must call it.

    Each file that no disk has a good copy of is downloaded by one rank, and passed on to other disks from there. The
    folder changes only once all of them have matched their checksums.

    Raises:
        NoCheckpointError: If the store no longer has that save.
        DamagedCheckpointError: If a file that is needed is missing or changed in the store.
        RemoteError: If the store cannot be read.
    """
    name = entry.name
    with ranks.together(f"download {name}"):
        topology = detect_topology(folder, ranks)
        theirs, sizes = run_on_main(ranks, lambda: read_manifest(store, name))
        if theirs.save_id != entry.save_id:
            raise NoCheckpointError(f"{store.location_of(name)} has just been replaced by another save.")
        record, present = _manifest_to_go_by(folder, theirs, topology, ranks)
        locations, _ = verify.check_files(folder, record, record.files, present, topology, ranks)
        lost = [path for path, disks in locations.items() if not disks]
        _require_in_store(store.location_of(name), lost, record, theirs, sizes)
        if not lost:
            return
        candidates = {path: _ranks_for(path, record, topology) for path in lost}
        fetchers = deal({path: record.files[path].digest.size for path in lost}, candidates)
        mine = {path: record.files[path].digest for path in lost if fetchers[path] == ranks.rank}
        total = sum(record.files[path].digest.size for path in lost)
        if record.lineage:
            note_download(record.lineage)
        mode = _mode_for(folder, is_present=topology.my_disk in present)
        transaction = Transaction(folder, mode, folders.Purpose.SCRATCH, topology, ranks)
        try:
            transaction.begin(ranks)
            with progress(f"Downloading {name}", total, shown=ranks.is_main) as advance:
                meter = Meter(advance)
                run_long(ranks, lambda: download(store, name, mine, transaction.folder, meter.add), meter)
            if mode is Mode.REPLACE and topology.is_first_on_disk:
                _keep_other_save(folder, transaction.id)
            transaction.commit(ranks, record)
        except BaseException:
            transaction.abort()
            raise
        locations = {**locations, **{path: [topology.disk_of[rank]] for path, rank in fetchers.items()}}
        _pass_on(folder, record, locations, copy_count, topology, ranks)
    if ranks.is_main:
        what = f"{listing(lost, 3)}, missing or damaged here, of " if present else ""
        announce(f"Downloaded {what}{store.location_of(name)} ({readable_size(total)}) to {folder}")


def read_manifest(store: Store, name: str) -> tuple[Manifest, dict[str, int]]:
    """Return the manifest of a checkpoint in a store, and the size of each object that is there.

    If its optimizer has been deleted, the manifest is that of the rest.
    """
    contents = Contents.of(store, name)
    if not contents.has_manifest:
        raise NoCheckpointError(f"there is no checkpoint at {contents.url}: it has no {MANIFEST}. Check the URL.")
    record = contents.manifest()
    missing = record.files.keys() - contents.objects.keys()
    if was_removed(record, record.files, missing, [contents.objects]):
        record = without_optimizer(record, missing)
    return record, {path: found.size for path, found in contents.objects.items()}


def download(
    store: Store, name: str, digests: Mapping[str, Digest], folder: Path, advance: Callable[[int], object]
) -> None:
    """Write some files of a store's checkpoint into `folder`, durably, and several blocks at a time.

    Raises:
        DamagedCheckpointError: If one is missing or does not match its checksums.
    """
    for path in digests:
        files.write_file(folder / path, b"")

    def fetch_block(block: tuple[str, int]) -> None:
        path, index = block
        start, checksums = index * BLOCK, Checksums()
        with (folder / path).open("r+b") as file:
            file.seek(start)
            try:
                for chunk in store.stream(f"{name}/{path}", start, min(start + BLOCK, digests[path].size)):
                    checksums.update(chunk)
                    advance(file.write(chunk))
            except FileNotFoundError:
                raise DamagedCheckpointError(f"{store.location_of(name)}/{path} is missing.") from None
            if checksums.digest().checksums != digests[path].checksums[index : index + 1]:
                raise DamagedCheckpointError(f"{store.location_of(name)}/{path} does not match its checksum.")
            file.flush()
            os.fsync(file.fileno())

    blocks = [(path, index) for path, digest in digests.items() for index in range(len(digest.checksums))]
    for_each(blocks, fetch_block, _BLOCKS_AT_ONCE)


def _manifest_to_go_by(
    folder: Path, theirs: Manifest, topology: DiskTopology, ranks: Ranks
) -> tuple[Manifest, list[int]]:
    """Return the manifest for the folder, and the disks that have a part of this save already."""
    try:
        chosen = choose_manifest(folder, theirs.save_id, topology, ranks)
    except DamagedCheckpointError:  # No disk has that save.
        return theirs, []
    ours = chosen.manifest
    if ours.info.get(THINNED) and not theirs.info.get(THINNED):
        return dataclasses.replace(theirs, revision=max(ours.revision, theirs.revision) + 1), chosen.present
    return ours, chosen.present  # It may have been amended since the upload.


def _require_in_store(
    url: str, lost: Collection[str], record: Manifest, theirs: Manifest, sizes: Mapping[str, int]
) -> None:
    problems = []
    for path in lost:
        digest = record.files[path].digest
        if path not in sizes:
            problems.append(f"{path} is missing")
        elif path not in theirs.files or theirs.files[path].digest != digest:
            problems.append(f"{path} is of another revision")
        elif sizes[path] != digest.size:
            problems.append(f"{path} has {sizes[path]} bytes instead of {digest.size}")
    if problems:
        raise DamagedCheckpointError(f"in {url}, {listing(problems, 4, '; ')}.")


def _ranks_for(path: str, record: Manifest, topology: DiskTopology) -> Collection[int]:
    """Return the ranks that may download a file: those on the disk where it belongs, or on which it will be read."""
    if record.files[path].placement is Placement.MAIN:
        return topology.ranks_on[0]
    size, writer = len(topology.disk_of), rank_of(path)
    if writer is not None and record.info.get("ranks") == size:
        return [writer % size]
    return range(size)


def _mode_for(folder: Path, *, is_present: bool) -> Mode:
    if is_present:
        return Mode.ADD
    return Mode.MERGE if folder.exists() and Naming.of(folder.name) is None else Mode.REPLACE


def _keep_other_save(folder: Path, tag: str) -> None:
    """Rename any other save in `folder` to `earlier-...`. Only pruning can tell whether it is still needed."""
    seen = look_at(folder)
    if seen and not seen.is_corrupt and seen.status is not Status.INCOMPLETE:
        merge(folder.name, [seen]).require_known()
        folders.rename(folder, earlier_name(folder.name, tag))


def _pass_on(
    folder: Path, record: Manifest, locations: FileLocations, copy_count: int, topology: DiskTopology, ranks: Ranks
) -> None:
    needed = missing_copies(record.files, locations, topology.ranks_on, copy_count)
    repair.add_copies(CheckpointFiles(folder, locations, topology, ranks), record, needed)
