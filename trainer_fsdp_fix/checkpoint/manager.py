"""`CheckpointManager`: saves and loads stateful items, for the trainer, custom loops and the smoke test alike."""

import contextlib
import functools
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import nn

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.layout_check import check_layout
from trainer_fsdp_fix.checkpoint.lifecycle import recovery
from trainer_fsdp_fix.checkpoint.lifecycle.claim import taken_over
from trainer_fsdp_fix.checkpoint.lifecycle.destination import Destination, OutputFolder
from trainer_fsdp_fix.checkpoint.lifecycle.pins import Pins
from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode, require_replaceable
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import Transaction
from trainer_fsdp_fix.checkpoint.load.latest import Latest, open_latest
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint, open_checkpoint
from trainer_fsdp_fix.checkpoint.output_folders import OutputFolders
from trainer_fsdp_fix.checkpoint.remote.fallback import RemoteFallback
from trainer_fsdp_fix.checkpoint.remote.tier import RemoteOptions, RemoteTier
from trainer_fsdp_fix.checkpoint.save.background import BackgroundSave, wait_for_background_saves
from trainer_fsdp_fix.checkpoint.save.commit import commit_checkpoint
from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave
from trainer_fsdp_fix.checkpoint.save.copier import Copier
from trainer_fsdp_fix.checkpoint.save.followers import Followers
from trainer_fsdp_fix.checkpoint.save.later_edits import accept_later_edits, note_edits_locally
from trainer_fsdp_fix.checkpoint.save.log import SaveLog
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.save.plan import Planner
from trainer_fsdp_fix.checkpoint.save.snapshot import SnapshotBuffers
from trainer_fsdp_fix.checkpoint.state.item import StatefulItem
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.errors import CheckpointError, TakenOverError
from trainer_fsdp_fix.formats.manifest import Placement
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage.folders import Purpose


class SaveOptions(NamedTuple):
    """How to make one save."""

    in_place: bool = False
    """Whether the target stands alone, and keeps whatever else it holds. Otherwise the checkpoint replaces it, and
    if its name is numbered it is one of a series in the folder around it."""
    model_on_every_disk: bool = False
    """Whether every disk gets the files that `from_pretrained` reads. Otherwise the main disk does."""
    background: Ranks | None = None
    """A second connection between the ranks. With it, the caller waits for a snapshot and a thread does the rest."""
    awaits_edits: bool = False
    """Whether the script may edit the files after the commit. The save is then finished by `accept_later_edits`."""


class Timing(NamedTuple):
    """How long a save held up its caller, how long it took until it was committed, and its size in bytes."""

    stall: float
    seconds: float
    size: int


class CheckpointManager:
    """Saves and loads the checkpoints of one run, and keeps plans and buffers from one save to the next.

    Every rank must call each method, in the same order. A failure on any rank raises a `CheckpointError` on all.

    Args:
        copy_count: On how many disks each file is kept, if the ranks have several.
        checks_layout: Whether `check_layout` does anything.
        quiet: Whether saves go unlogged.

    Attributes:
        last: The last checkpoint that this manager has committed since `start`.
        longest_save: The most seconds that any of its saves has taken until the commit.
        log: Prints the line for each save.
        folders: The folders of numbered checkpoints that it has saved to or looked into.
        pins: The checkpoints that may not be pruned for now.
        followers: What is done with each finished checkpoint, beside training.
        remote: Where they also go, once `use_remote` has been called.
    """

    def __init__(self, ranks: Ranks, *, copy_count: int = 1, checks_layout: bool = True, quiet: bool = False) -> None:
        self.ranks = ranks
        self.folders = OutputFolders(ranks, copy_count)
        self.planner = Planner(ranks)
        self.background = BackgroundSave(logs_failure=ranks.is_main)
        self.last: CommittedSave | None = None
        self.longest_save = 0.0
        self.log = SaveLog()
        self.pins = Pins()
        self.followers = Followers()
        self.remote: RemoteTier | None = None
        self._copy_count, self._checks_layout, self._quiet = copy_count, checks_layout, quiet
        self._snapshots = SnapshotBuffers()
        self._copier = Copier(copy_count)
        self._timing: Timing | None = None
        # For each model whose layout has been checked, the ids of the optimizers that were checked with it.
        self._checked: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()

    def save(self, target: Path, items: Sequence[StatefulItem], options: SaveOptions = SaveOptions()) -> None:  # noqa: B008
        """Save `items` as the checkpoint `target`."""
        with self.saving(target, options) as pending:
            pending.add(items)

    @contextlib.contextmanager
    def saving(self, target: Path, options: SaveOptions = SaveOptions()) -> Iterator[PendingSave]:  # noqa: B008
        """Save what the block adds, or writes into the save's folder, if every rank leaves the block cleanly."""
        began = time.perf_counter()
        self.wait()
        self.followers.hand_over(self.last, self.ranks)  # An error in a callback may have kept it from being finished.
        with contextlib.ExitStack() as claim:
            destination, transaction = self._begin(target, options, claim)
            with self._writing(target, self.ranks, destination, transaction):
                transaction.begin(self.ranks)
                pending = self._new_save(transaction, options)
                with transaction.watched():
                    yield pending
                pending.close()
            held = claim.pop_all()
        persist = functools.partial(self._persist, pending, transaction, destination, held, options, began)
        if options.background:
            self.background.start(functools.partial(persist, options.background, time.perf_counter() - began))
        else:
            persist(self.ranks)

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
        """Do this disk's part of `accept_later_edits` ahead of it. A rank may call this by itself."""
        if self.last and not self.background.is_pending:
            note_edits_locally(self.last)

    def take_timing(self) -> Timing | None:
        """Return the timing of the last save, once, and only when all ranks know that it has ended."""
        if self.background.is_pending:
            return None
        timing, self._timing = self._timing, None
        return timing

    def use_remote(self, options: RemoteOptions, *, writes: bool) -> RemoteTier:
        """Upload the saves from now on, and look for checkpoints in the remote too. See `RemoteTier`."""
        if self.remote and self.remote.options != options:
            self.leave_remote()
        self._forget_remote()
        self.remote = RemoteTier(options, self.ranks, self.pins, self._copy_count, writes=writes)
        self.followers["remote"] = self.remote
        return self.remote

    def leave_remote(self) -> None:
        """Upload no more saves. Wait for the uploads that are under way, and raise if they fail."""
        if remote := self._forget_remote():
            remote.wait(self.ranks)

    def start(self, checkpoint: OpenCheckpoint | None) -> None:
        """Make the saves from now on continue `checkpoint`, or with `None` begin a new run."""
        self.last = None
        self.folders.start(checkpoint)

    def open(self, folder: Path) -> OpenCheckpoint:
        """Check a checkpoint, restore the copies that its disks have lost, and return it for `load`.

        What no disk has a good copy of is fetched from the remote, if there is one.

        Raises:
            NoCheckpointError: If no rank sees anything in the folder.
            DamagedCheckpointError: If a file has no good copy on any disk.
        """
        wait_for_background_saves()
        recovery.finish_commits(folder, self.ranks)
        open_here = functools.partial(open_checkpoint, folder, self.ranks, repair_to=self._copy_count)
        return self.remote.open(folder, open_here) if self.remote else open_here()

    def open_weights(self, folder: Path, item: str, subject: str) -> OpenCheckpoint:
        """Check the files of one model only, and change nothing on disk. `subject` names the model in messages."""
        self.wait()
        return open_checkpoint(folder, self.ranks, item=item, subject=subject)

    def latest(
        self, root: Path, naming: Naming = Naming.STEPS, *, needs_optimizer: bool = True, skip: Collection[str] = ()
    ) -> Latest:
        """Open the newest good checkpoint in `root` or its remote, as `open` does. `open_latest` has the arguments."""
        wait_for_background_saves()
        recovery.finish_commits(root, self.ranks, is_root=True)
        with self.ranks.together("find the newest checkpoint"):
            catalog = self.folders.at(root, naming).catalog
        fallback = self._fallback_for(root)
        find = functools.partial(
            open_latest,
            root,
            catalog,
            self.ranks,
            repair_to=self._copy_count,
            needs_optimizer=needs_optimizer,
            skip=skip,
            fallback=fallback,
        )
        return fallback.search(find) if fallback else find()

    def history(self, root: Path, naming: Naming = Naming.STEPS) -> History:
        """Return the checkpoints that `root` holds now, and those that its remote held at the last look."""
        local, fallback = self.folders.history(root, naming), self._fallback_for(root)
        return History.of(fallback.combined(local.entries, naming)) if fallback else local

    def load(self, checkpoint: OpenCheckpoint, items: Sequence[StatefulItem]) -> None:
        """Restore `items` from a checkpoint, in order. Unless it fits all of them on all ranks, none is changed."""
        with checkpoint.loading():
            if models := {item.name: item.backend for item in items if isinstance(item, ModelWeights)}:
                checkpoint.migrate(models)
            restores = [item.prepare_load(checkpoint.source) for item in items]
            checkpoint.source.ranks.barrier("everything fits")
            for restore in filter(None, restores):
                restore()

    def check_layout(self, model: nn.Module, optimizers: Sequence[LiveOptimizer] = (), prefix: str = "") -> None:
        """Compare our shards of a model with what its backend gathers, unless that was done with these optimizers.

        See `layout_check.check_layout` for the arguments.
        """
        ids = {id(live.optimizer) for live in optimizers}
        if not self._checks_layout or (model in self._checked and ids <= self._checked[model]):
            return
        backend = backend_of(model)
        if backend.sharded:
            with self.ranks.together("check the layout of the shards"):
                check_layout(backend, self.ranks, optimizers, prefix)
            self._checked[model] = ids

    def forget_layouts(self) -> None:
        """Have `check_layout` check each model again, since it may have been wrapped anew."""
        self._checked.clear()

    def _forget_remote(self) -> RemoteTier | None:
        remote, self.remote = self.remote, None
        if remote:
            del self.followers["remote"]
        return remote

    def _fallback_for(self, root: Path) -> RemoteFallback | None:
        return self.remote.fallback if self.remote and self.remote.mirrors(root) else None

    def _begin(
        self, target: Path, options: SaveOptions, claim: contextlib.ExitStack
    ) -> tuple[Destination, Transaction]:
        """Make sure of the right to save to `target`, which lasts until `claim` is closed."""
        with self._writing(target, self.ranks):
            if self.remote:
                self.remote.prepare_save(target)
            topology = detect_topology(target, self.ranks)
            destination = self.folders.destination_of(target, topology, stands_alone=options.in_place)
            claim.enter_context(destination.held())
            self.folders.prepare(destination)
            if topology.is_first_on_disk:
                require_replaceable(target)
            mode = Mode.MERGE if options.in_place and target.is_dir() else Mode.REPLACE
            return destination, Transaction(target, mode, Purpose.SAVE, topology, self.ranks, claim=destination.claim)

    def _new_save(self, transaction: Transaction, options: SaveOptions) -> PendingSave:
        return PendingSave(
            transaction.folder,
            transaction.topology,
            self.ranks,
            self.planner,
            model_placement=Placement.ALL if options.model_on_every_disk else Placement.MAIN,
            snapshots=self._snapshots if options.background else None,
            previous=self.last,
        )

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
            if destination and destination.seems_taken_over(
                self.folders.job
            ):  # That job has deleted this save's files.
                raise TakenOverError(f"could not write {target.name}: {taken_over(destination.path)}") from error
            if isinstance(error, CheckpointError) and self.last:
                error.args = (f"{error}\n{self.last.folder.name} is intact; you can resume from it.",)
            raise

    def _note_commit(self, saved: CommittedSave, seconds: float, stall: float | None) -> None:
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
