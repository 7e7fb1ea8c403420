"""`OutputFolders`: the folders of numbered checkpoints that a manager saves to or looks into, and its job in them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.catalog.job import Job
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.lifecycle.claim import taken_over
from trainer_fsdp_fix.checkpoint.lifecycle.destination import Destination, OutputFolder, SingleFolder
from trainer_fsdp_fix.checkpoint.load.latest import check_earlier_run, restore_other_copies
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint
from trainer_fsdp_fix.checkpoint.save.background import wait_for_background_saves
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.errors import CheckpointError, TakenOverError, UnreadableCheckpointError


class OutputFolders:
    """Keeps each folder's catalog and claim from one call to the next. Every rank must call each method.

    Attributes:
        job: Gives the saves their lineage.
    """

    def __init__(self, ranks: Ranks, copy_count: int) -> None:
        self.job = Job()
        self._ranks, self._copy_count = ranks, copy_count
        self._known: list[OutputFolder] = []

    def at(self, root: Path, naming: Naming = Naming.STEPS) -> OutputFolder:
        """Return the `OutputFolder` for this rank's path `root`. A cached one is reused only if all ranks name it."""
        mine = [index for index, folder in enumerate(self._known) if folder.path == root.absolute()]
        common = set(mine).intersection(*self._ranks.gather("known folders", mine))
        return self._known[max(common)] if common else self._add(root, naming)

    def history(self, root: Path, naming: Naming = Naming.STEPS) -> History:
        """Return the checkpoints that a folder holds now, by their lineage."""
        with self._ranks.together(f"list the checkpoints in {root.name}"):
            return History.of(self.at(root, naming).catalog.scan(self._ranks).values())

    @contextlib.contextmanager
    def owning(self, root: Path) -> Iterator[None]:
        """Take a folder of `checkpoint-N`s over for a block, and finish or remove what earlier jobs have left in it.

        An older job that is still alive can no longer commit or prune there. A save outside such a block does the same,
        if it is the job's first to its folder.
        """
        wait_for_background_saves()
        with contextlib.ExitStack() as claim:
            with self._ranks.together("start training"):
                self._known.clear()  # Anything may have happened to the folders since the last training.
                folder = self._add(root, Naming.STEPS)
                claim.enter_context(folder.held())
                folder.take_over(self._ranks)
            try:
                yield
            except CheckpointError as error:
                # A later job deletes this one's temporary files, and may prune the checkpoint that it is loading.
                is_explained = isinstance(error, TakenOverError | UnreadableCheckpointError)
                if not is_explained and folder.seems_taken_over(self.job):
                    raise taken_over(root) from error
                raise

    def start(self, checkpoint: OpenCheckpoint | None) -> None:
        """Begin a job that continues `checkpoint`, or with `None` a new run."""
        self.job = Job(checkpoint.entry, checkpoint.folder.parent) if checkpoint else Job()
        with self._ranks.together("start training"):
            for folder in self._owned():
                folder.enter(self.job, self._ranks)
                check_earlier_run(folder.path, folder.catalog, self.job.origin, self._ranks)

    def destination_of(self, target: Path, topology: DiskTopology, *, stands_alone: bool) -> Destination:
        """Return the series that a checkpoint belongs to by its name, or else its own folder."""
        naming = Naming.of(self._ranks.broadcast("name", target.name) if stands_alone else target.name)
        series = self.at(target.parent, naming) if naming else None
        if series and not stands_alone:
            return series
        return SingleFolder(target, topology, series.catalog if series else None)

    def prepare(self, destination: Destination) -> None:
        """Get ready to save. If it is the job's first save there, take the place over."""
        is_first_save = not self.job.has_entered(destination.path)
        with destination.held():
            destination.prepare(self.job, self._ranks)
            if is_first_save and isinstance(destination, OutputFolder):
                check_earlier_run(destination.path, destination.catalog, self.job.origin, self._ranks)

    def owned(self, root: Path) -> OutputFolder | None:
        """Return the folder `root`, if `owning` holds it and the job has begun there. A rank may call it alone."""
        folders = (folder for folder in self._owned() if folder.path == root.absolute())
        return next((folder for folder in folders if self.job.has_entered(folder.path)), None)

    def require_ownership(self) -> None:
        """Raise `TakenOverError` if another job has started in the folder that `owning` holds."""
        with self._ranks.together("go on"):
            for folder in self._owned():
                folder.require_claim(self.job, self._ranks)

    def restore_copies_beside(self, checkpoint: OpenCheckpoint, root: Path, naming: Naming = Naming.STEPS) -> None:
        """After a resume from `checkpoint`, recreate the copies that the others in `root` have lost with a disk."""
        if checkpoint.entry and self._ranks.size > 1:
            with self._ranks.together("restore lost copies"):
                catalog = self.at(root, naming).catalog
                restore_other_copies(root, catalog, checkpoint.entry, self._ranks, self._copy_count)

    def _add(self, root: Path, naming: Naming) -> OutputFolder:
        self._known.append(OutputFolder(root.absolute(), naming, self._ranks, self._copy_count))
        return self._known[-1]

    def _owned(self) -> list[OutputFolder]:
        return [folder for folder in self._known if folder.is_taken]
