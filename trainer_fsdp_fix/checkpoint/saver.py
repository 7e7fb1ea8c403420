"""`CheckpointSaver`: takes each save from its snapshot to the commit, the pruning and the followers."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.lifecycle.claim import taken_over
from trainer_fsdp_fix.checkpoint.lifecycle.destination import Destination, OutputFolder
from trainer_fsdp_fix.checkpoint.lifecycle.pins import Pins
from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode, require_replaceable
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import Transaction
from trainer_fsdp_fix.checkpoint.output_folders import OutputFolders
from trainer_fsdp_fix.checkpoint.remote.tier import RemoteTier
from trainer_fsdp_fix.checkpoint.save.background import BackgroundSave
from trainer_fsdp_fix.checkpoint.save.commit import commit_checkpoint
from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave
from trainer_fsdp_fix.checkpoint.save.copier import Copier
from trainer_fsdp_fix.checkpoint.save.followers import Followers
from trainer_fsdp_fix.checkpoint.save.later_edits import accept_later_edits, note_edits_locally
from trainer_fsdp_fix.checkpoint.save.log import SaveLog
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.save.plan import Planner
from trainer_fsdp_fix.checkpoint.save.snapshot import Overlap, Snapshots
from trainer_fsdp_fix.checkpoint.state.item import StatefulItem
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology, detect_topology
from trainer_fsdp_fix.errors import CheckpointError, TakenOverError
from trainer_fsdp_fix.formats.manifest import Placement
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage.folders import Purpose


class SaveOptions(NamedTuple):
    """How to make one save."""

    in_place: bool = False
    """Whether to merge the checkpoint into the target folder, keeping any other files there. Otherwise it replaces that
    folder, and if its name is numbered it belongs to the series of checkpoints in the parent folder."""
    model_on_every_disk: bool = False
    """Whether every disk gets the files that `from_pretrained` reads. Otherwise the main disk does."""
    background: Ranks | None = None
    """A second connection between the ranks. With it, the caller waits for a snapshot and a thread does the rest."""
    overlap: Overlap = Overlap()
    """What that snapshot may leave to the thread."""
    awaits_edits: bool = False
    """Whether the script may edit the files after the commit. The save is then finished by `accept_later_edits`."""


class Timing(NamedTuple):
    """How long a save held up its caller, how long it took until it was committed, and its size in bytes."""

    stall: float
    seconds: float
    size: int


class CheckpointSaver:
    """The half of `CheckpointManager` that saves. It keeps plans and buffers from one save to the next.

    Every rank must call each method, in the same order. A failure on any rank raises a `CheckpointError` on all.

    Args:
        copy_count: On how many disks each file is kept, if the ranks have several.
        quiet: Whether saves go unlogged.

    Attributes:
        last: The last checkpoint that it has committed in this run.
        longest_save: The most seconds that any of its saves has taken until the commit.
        log: Prints the line for each save.
        folders: The folders of numbered checkpoints that it has saved to or looked into.
        snapshots: Has the copies that a save in the background writes.
        pins: The checkpoints that may not be pruned for now.
        followers: What is done with each finished checkpoint, beside training.
        remote: Where they also go, if anywhere.
    """

    def __init__(self, ranks: Ranks, *, copy_count: int, quiet: bool) -> None:
        self.ranks = ranks
        self.folders = OutputFolders(ranks, copy_count)
        self.planner = Planner(ranks)
        self.background = BackgroundSave(logs_failure=ranks.is_main)
        self.last: CommittedSave | None = None
        self.longest_save = 0.0
        self.log = SaveLog()
        self.snapshots = Snapshots()
        self.pins = Pins()
        self.followers = Followers()
        self.remote: RemoteTier | None = None
        self._quiet = quiet
        self._copier = Copier(copy_count)
        self._timing: Timing | None = None

    def save(self, target: Path, items: Sequence[StatefulItem], options: SaveOptions = SaveOptions()) -> None:  # noqa: B008
        """Save `items` as the checkpoint `target`."""
        with self.saving(target, options) as pending:
            pending.add(items)

    @contextlib.contextmanager
    def saving(self, target: Path, options: SaveOptions = SaveOptions()) -> Iterator[PendingSave]:  # noqa: B008
        """Save what the block adds, or writes into the save's folder, if every rank leaves the block cleanly."""
        began = time.perf_counter()
        self.begin_snapshot(options.overlap)
        with contextlib.ExitStack() as claim:
            destination, transaction = self._begin(target, options, claim)
            snapshots = self.snapshots if options.background else None
            with self._filling(transaction, destination, options, self.ranks, snapshots) as pending:
                yield pending
            held = claim.pop_all()
        persist = functools.partial(self._persist, pending, transaction, destination, held, options, began)
        if options.background:
            self.background.start(functools.partial(persist, options.background, time.perf_counter() - began))
        else:
            persist(self.ranks)

    def begin_snapshot(self, overlap: Overlap) -> None:
        """Wait for the last save, whose buffers are reused, and start a new snapshot. `saving` calls it by itself."""
        self.wait()
        self.followers.hand_over(self.last, self.ranks)  # An error in a callback may have kept it from being finished.
        self.snapshots.begin(overlap)

    def save_captured(
        self, folder: OutputFolder, name: str, fill: Callable[[PendingSave], None], options: SaveOptions, began: float
    ) -> None:
        """Save items that have been captured since `begin_snapshot`, at the time `began`. It uses no collective.

        The whole save goes on in the background, where `fill` adds them. The job must own `folder`.
        """
        target, ranks, claim = folder.path / name, options.background, contextlib.ExitStack()
        assert ranks
        if self.remote:
            self.remote.prepare_save(target)
        claim.enter_context(folder.held())

        def work(stall: float) -> None:
            with claim:
                with self._writing(target, ranks, folder):
                    self.snapshots.finish()
                    transaction = self._transaction(target, folder, detect_topology(target, ranks), options, ranks)
                with self._filling(transaction, folder, options, ranks, snapshots=None) as pending:
                    fill(pending)
                self._persist(pending, transaction, folder, claim, options, began, ranks, stall)

        self.background.start(functools.partial(work, time.perf_counter() - began))

    def wait(self) -> None:
        """Wait for the save in the background, if there is one, and raise its failure."""
        self.background.wait()

    def drain(self, retention: Retention | None = None) -> None:
        """Wait for the save in the background and for all followers, and raise their failures.

        Then prune what they have kept from being pruned: by `retention`, or else by that of the last save.
        """
        self.wait()
        self.followers.hand_over(self.last, self.ranks)
        self.followers.wait(self.ranks)
        if self.last and (retention or (self.followers and not self.last.retention.keeps_all)):
            self.prune(retention or self.last.retention)

    def prune(self, retention: Retention) -> None:
        """Apply `retention` to the checkpoints beside the last one."""
        if self.last is None:
            return
        with self.ranks.together("delete old checkpoints"):
            folder = self.folders.at(self.last.folder.parent)
            with folder.held():
                folder.require_claim(self.folders.job, self.ranks)
                folder.catalog.scan(self.ranks)  # The best one may have been downloaded since the last save.
                retention = self.ranks.broadcast("retention", retention)
                folder.prune(self.last.folder.name, self.last.manifest.save_id, retention, self.pins, self.ranks)

    def accept_later_edits(self) -> None:
        """Amend the last checkpoint, so that the changes which the script has made to its files are no damage."""
        if self.last and not self.background.is_pending:
            self.last = accept_later_edits(self.last, self._copier, self.ranks)
            self.followers.hand_over(self.last, self.ranks)

    def hand_over(self) -> None:
        """Give the followers the last checkpoint, if it was awaiting edits and `accept_later_edits` has not come."""
        if not self.background.is_pending:
            self.followers.hand_over(self.last, self.ranks)

    def note_edits_locally(self) -> None:
        """Amend the manifest on this disk now, ahead of `accept_later_edits`. A rank may call this by itself."""
        if self.last and not self.background.is_pending:
            note_edits_locally(self.last)

    def take_timing(self) -> Timing | None:
        """Return the timing of the last save, once, and only when all ranks know that it has ended."""
        if self.background.is_pending:
            return None
        timing, self._timing = self._timing, None
        return timing

    def _begin(
        self, target: Path, options: SaveOptions, claim: contextlib.ExitStack
    ) -> tuple[Destination, Transaction]:
        """Claim the destination of `target` until `claim` is closed, and make the save's transaction."""
        with self._writing(target, self.ranks):
            if self.remote:
                self.remote.prepare_save(target)
            topology = detect_topology(target, self.ranks)
            destination = self.folders.destination_of(target, topology, stands_alone=options.in_place)
            claim.enter_context(destination.held())
            self.folders.prepare(destination)
            return destination, self._transaction(target, destination, topology, options, self.ranks)

    def _transaction(
        self, target: Path, destination: Destination, topology: DiskTopology, options: SaveOptions, ranks: Ranks
    ) -> Transaction:
        if topology.is_first_on_disk:
            require_replaceable(target)
        mode = Mode.MERGE if options.in_place and target.is_dir() else Mode.REPLACE
        return Transaction(target, mode, Purpose.SAVE, topology, ranks, claim=destination.claim)

    @contextlib.contextmanager
    def _filling(
        self,
        transaction: Transaction,
        destination: Destination,
        options: SaveOptions,
        ranks: Ranks,
        snapshots: Snapshots | None,
    ) -> Iterator[PendingSave]:
        """Make the temporary directory, and yield the `PendingSave`. With `snapshots`, it defers writing its items."""
        with self._writing(transaction.target, ranks, destination, transaction):
            transaction.begin(ranks)
            pending = PendingSave(
                transaction.folder,
                transaction.topology,
                ranks,
                self.planner.on(ranks),
                model_placement=Placement.ALL if options.model_on_every_disk else Placement.MAIN,
                snapshots=snapshots,
                blocks=not options.background,
                previous=self.last,
            )
            with transaction.watched():
                yield pending
            pending.close()

    def _persist(
        self,
        pending: PendingSave,
        transaction: Transaction,
        destination: Destination,
        claim: contextlib.ExitStack,
        options: SaveOptions,
        began: float,
        ranks: Ranks,
        stall: float | None = None,
    ) -> None:
        """Finish a save: write, index, copy, commit, prune, hand over. It may be running in the background."""
        with claim:
            with self._writing(transaction.target, ranks, destination, transaction):
                pending.write(ranks)
                index = pending.index(ranks)
                if not index.records:  # A subclass has chosen not to save this time.
                    transaction.abort()
                    return
                link_from = self.last if pending.frozen else None
                index = self._copier.add_copies(pending.folder, index, pending.topology, ranks, link_from)
                elsewhere, least = (self.remote.known, self.remote.least_generation) if self.remote else ((), 0)
                job = self.folders.job
                saved = commit_checkpoint(pending, index, transaction, destination, job, ranks, elsewhere, least)
            self._note_commit(saved, time.perf_counter() - began, stall)
            if isinstance(destination, OutputFolder):
                destination.prune(saved.folder.name, saved.manifest.save_id, saved.retention, self.pins, ranks)
        if not options.awaits_edits:
            self.followers.hand_over(saved, ranks)

    @contextlib.contextmanager
    def _writing(
        self, target: Path, ranks: Ranks, destination: Destination | None = None, transaction: Transaction | None = None
    ) -> Iterator[None]:
        """Run a part of a save on all ranks. If it fails, abort the save, and say which checkpoint is intact."""
        try:
            with ranks.together(f"write {target.name}"):
                yield
        except Exception as error:
            if transaction:
                transaction.abort()
            if isinstance(error, TakenOverError):
                raise
            # A job that has taken the folder over has deleted this save's files.
            if destination and destination.seems_taken_over(self.folders.job):
                raise TakenOverError(f"could not write {target.name}: {taken_over(destination.path)}") from error
            if isinstance(error, CheckpointError) and self.last:
                error.args = (f"{error}\n{self.last.folder.name} is intact; you can resume from it.",)
            raise

    def _note_commit(self, saved: CommittedSave, seconds: float, stall: float | None) -> None:
        stall = stall and stall + self.snapshots.waited
        has_just_diverged = saved.not_finite and not (self.last and self.last.not_finite)
        self.last, self._timing = saved, Timing(stall or seconds, seconds, saved.manifest.size)
        self.longest_save = max(self.longest_save, seconds)
        if not self.ranks.is_main or self._quiet:
            return
        self.log.add(saved.folder, saved.manifest.size, seconds, stall)
        if has_just_diverged:
            logger.warning(
                "%s has values that are not finite, in %s for one. The last finite checkpoint before it is kept, and "
                "a resume from the newest checkpoint takes that one.",
                saved.folder,
                saved.not_finite,
            )
