"""Finds a checkpoint and checks it, whichever program wrote it. All ranks reach the same result at each step."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainer_fsdp_fix.backends.base import Backend
from trainer_fsdp_fix.checkpoint.catalog.catalog import examine_one
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.load import migration
from trainer_fsdp_fix.checkpoint.load.external import open_external
from trainer_fsdp_fix.checkpoint.load.native import choose_manifest, open_native
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology, detect_topology
from trainer_fsdp_fix.errors import DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.messages import logger, readable_size


class OpenCheckpoint:
    """A checkpoint during a load, which may have several steps.

    Attributes:
        source: What to read from.
        subject: What messages say is being loaded from it, such as `the weights of `. Empty for all of it.
        entry: What the catalog says about it, unless only one file of it was opened.
        url: Where it has been downloaded from, if it was asked for by that URL.
    """

    def __init__(self, source: CheckpointSource, seconds: float, subject: str = "", entry: Entry | None = None) -> None:
        self.source, self.subject, self.entry = source, subject, entry
        self.url: str | None = None
        self._seconds = seconds

    @property
    def folder(self) -> Path:
        return self.source.folder

    @contextlib.contextmanager
    def loading(self, name: str | None = None) -> Iterator[None]:
        """Time one step of the load, and make a failure on any rank the same error on all. Every rank must call it."""
        began, before = time.perf_counter(), self._seconds
        with self.source.ranks.together(f"load {self.subject}{name or self.folder.name}"):
            yield
        self._seconds = before + time.perf_counter() - began  # So a step within a step counts once.

    def migrate(self, models: Mapping[str, Backend]) -> None:
        """Make `source` give the right values for these models, if an earlier format stored them wrongly."""
        self.source = migration.migrate(self.source, models)

    def describe_load(self) -> str:
        """Return a line with the size, and the time that checking and all steps have taken."""
        return f"Loaded {self.subject}{self.folder} ({readable_size(self.source.size)}) in {self._seconds:.2f} s"

    def log_load(self) -> None:
        """Log that line on rank 0, at the level `info`."""
        if self.source.ranks.is_main:
            logger.info("%s", self.describe_load())


def open_checkpoint(
    folder: Path,
    ranks: Ranks,
    *,
    repair_to: int | None = None,
    item: str | None = None,
    only: str | None = None,
    subject: str = "",
) -> OpenCheckpoint:
    """Check a checkpoint's files on all disks, and open it. Every rank must call it.

    Args:
        repair_to: Afterwards, replace bad files and give each file this many copies. By default nothing is written.
        item: The one model that will be loaded. Other files are not checked.
        only: The one file of weights that will be loaded. The rest of the folder is ignored.
        subject: See `OpenCheckpoint`.

    Raises:
        NoCheckpointError: If no rank sees anything in the folder.
        DamagedCheckpointError: If a file has no good copy on any disk. Nothing has been changed then.
        UnreadableCheckpointError: If reading a file kept failing, and no disk has a good copy of it.
    """
    began = time.perf_counter()
    source: CheckpointSource
    with ranks.together(f"load {folder.name}"):
        topology = detect_topology(folder, ranks, must_write=False)
        entry = None if only else _find(folder, topology, ranks)
        if entry and entry.save_id:
            chosen = choose_manifest(folder, entry.save_id, topology, ranks)
            source = open_native(folder, chosen, topology, ranks, item=item, copies=repair_to)
        else:
            weights_only, may_write = item is not None, repair_to is not None
            source = open_external(folder, topology, ranks, weights_only=weights_only, may_write=may_write, only=only)
    return OpenCheckpoint(source, time.perf_counter() - began, subject, entry)


def _find(folder: Path, topology: DiskTopology, ranks: Ranks) -> Entry:
    """Return the catalog's entry for a folder, or raise if it cannot be told what to read there."""
    entry = examine_one(folder, topology, ranks)
    if entry is None:
        shown = ranks.broadcast("path", str(folder))
        raise NoCheckpointError(f"there is no checkpoint at {shown} on any node. Check the path.")
    entry.require_known()
    if entry.status is Status.CORRUPT and entry.save_id is None:
        raise DamagedCheckpointError(f"{entry.problem}.")
    return entry
