"""Finds a checkpoint and checks it, whichever program wrote it. Each step is one decision for all ranks."""

import contextlib
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.backends.base import Backend
from trainer_fsdp_fix.checkpoint.lifecycle.catalog import names_in
from trainer_fsdp_fix.checkpoint.load import migration
from trainer_fsdp_fix.checkpoint.load.external import open_external
from trainer_fsdp_fix.checkpoint.load.native import choose_manifest, open_native
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.errors import DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.formats.filenames import TRAINER_STATE
from trainer_fsdp_fix.messages import logger, readable_size


class OpenCheckpoint:
    """A checkpoint during a load, which may have several steps.

    Attributes:
        source: What to read from.
        subject: What messages say is being loaded from it, such as `the weights of `. Empty for all of it.
    """

    def __init__(self, source: CheckpointSource, seconds: float, subject: str = "") -> None:
        self.source, self.subject = source, subject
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

    def log_load(self) -> None:
        """Log the size, and the time that checking and all steps have taken."""
        if self.source.ranks.is_main:
            size = readable_size(self.source.size)
            logger.info("Loaded %s%s (%s) in %.2f s", self.subject, self.folder, size, self._seconds)


class Latest(NamedTuple):
    """The whole checkpoint with the highest step, if there is one, and what is wrong with each later one, by name."""

    checkpoint: OpenCheckpoint | None
    damaged: dict[str, str]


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
    """
    began = time.perf_counter()
    source: CheckpointSource
    with ranks.together(f"load {folder.name}"):
        topology = detect_topology(folder, ranks, must_write=False)
        chosen = None if only else choose_manifest(folder, topology, ranks)
        if chosen:
            source = open_native(folder, chosen, topology, ranks, item=item, copies=repair_to)
        else:
            weights_only, may_write = item is not None, repair_to is not None
            source = open_external(folder, topology, ranks, weights_only=weights_only, may_write=may_write, only=only)
    return OpenCheckpoint(source, time.perf_counter() - began, subject)


def open_latest(root: Path, ranks: Ranks, *, repair_to: int | None = None, skip: Collection[str] = ()) -> Latest:
    """Open the whole `checkpoint-N` in `root` with the highest step, but none in `skip`. Every rank must call it."""
    damaged: dict[str, str] = {}
    for name in names_in(root, ranks):
        if name in skip:
            continue
        try:
            checkpoint = open_checkpoint(root / name, ranks, repair_to=repair_to)
        except (DamagedCheckpointError, NoCheckpointError) as error:
            damaged[name] = str(error)
            continue
        if checkpoint.source.has_manifest or TRAINER_STATE in checkpoint.source.files:
            return Latest(checkpoint, damaged)
        damaged[name] = f"{name} is a half-written save: it has no {TRAINER_STATE}, which is written last."
    return Latest(None, damaged)
