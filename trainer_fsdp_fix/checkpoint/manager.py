"""`CheckpointManager`: saves and loads stateful items, for the trainer, custom loops and the smoke test alike."""

import contextlib
import functools
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import nn

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.checkpoint.layout_check import check_layout
from trainer_fsdp_fix.checkpoint.lifecycle import recovery
from trainer_fsdp_fix.checkpoint.lifecycle.catalog import refuse_newer
from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode
from trainer_fsdp_fix.checkpoint.lifecycle.retention import Retention, prune
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import Transaction
from trainer_fsdp_fix.checkpoint.load.opening import Latest, OpenCheckpoint, open_checkpoint, open_latest
from trainer_fsdp_fix.checkpoint.save.background import BackgroundSave, wait_for_background_saves
from trainer_fsdp_fix.checkpoint.save.commit import commit_checkpoint
from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave
from trainer_fsdp_fix.checkpoint.save.copier import Copier
from trainer_fsdp_fix.checkpoint.save.later_edits import accept_later_edits
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.save.plan import Planner
from trainer_fsdp_fix.checkpoint.save.snapshot import SnapshotBuffers
from trainer_fsdp_fix.checkpoint.state.item import StatefulItem
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.manifest import Placement
from trainer_fsdp_fix.messages import logger, readable_size
from trainer_fsdp_fix.storage.folders import Purpose


class SaveOptions(NamedTuple):
    """How to make one save."""

    in_place: bool = False
    """Whether a folder that exists keeps whatever else it holds. Otherwise the checkpoint replaces it."""
    model_on_every_disk: bool = False
    """Whether every disk gets the files that `from_pretrained` reads. Otherwise the main disk does."""
    background: Ranks | None = None
    """A second connection between the ranks. With it, the caller waits for a snapshot and a thread does the rest."""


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
        last: The last checkpoint that this manager has committed.
    """

    def __init__(self, ranks: Ranks, *, copy_count: int = 1, checks_layout: bool = True, quiet: bool = False) -> None:
        self.ranks = ranks
        self.planner = Planner(ranks)
        self.background = BackgroundSave(ranks)
        self.last: CommittedSave | None = None
        self._copy_count, self._checks_layout, self._quiet = copy_count, checks_layout, quiet
        self._snapshots = SnapshotBuffers()
        self._copier = Copier(copy_count)
        self._timing: Timing | None = None
        # The checkpoints that `latest` has passed over. Pruning, which only looks at sizes, must not count them.
        self._damaged: set[Path] = set()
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
        transaction = self._begin(target, options)
        with self._writing(target, self.ranks, transaction):
            transaction.begin(self.ranks)
            pending = self._new_save(transaction, options)
            with transaction.watched():
                yield pending
            pending.close()
        persist = functools.partial(self._persist, pending, transaction, began)
        if options.background:
            self.background.start(functools.partial(persist, options.background, time.perf_counter() - began))
        else:
            persist(self.ranks)

    def _persist(
        self, pending: PendingSave, transaction: Transaction, began: float, ranks: Ranks, stall: float | None = None
    ) -> None:
        """Finish a save: write, index, copy, commit, prune. It may be running in the background."""
        with self._writing(transaction.target, ranks, transaction):
            pending.write(ranks)
            index = pending.index(ranks)
            if not index.records:  # A subclass has chosen not to save this time.
                transaction.abort()
                return
            link_from = self.last if pending.frozen else None
            index = self._copier.add_copies(pending.folder, index, pending.topology, ranks, link_from)
            saved = commit_checkpoint(pending, index, transaction, ranks)
        self._note_commit(saved, time.perf_counter() - began, stall)
        self.prune(pending.retention, ranks)

    def wait(self) -> None:
        """Wait for the save in the background, if there is one, and raise its failure."""
        self.background.wait()

    def prune(self, retention: Retention, ranks: Ranks | None = None) -> None:
        """Delete the checkpoints beside the last one that `retention` does not keep."""
        if self.last and not retention.keeps_all:
            root = self.last.folder.parent
            damaged = [path.name for path in self._damaged if path.parent == root.resolve()]
            prune(root, retention, damaged, self.last.topology, ranks or self.ranks)

    def accept_later_edits(self) -> None:
        """Amend the last checkpoint, so that the changes which the script has made to its files are no damage."""
        if self.last and not self.background.is_pending:
            self.last = accept_later_edits(self.last, self._copier, self.ranks)

    def take_timing(self) -> Timing | None:
        """Return the timing of the last save, once, and only when all ranks know that it has ended."""
        if self.background.is_pending:
            return None
        timing, self._timing = self._timing, None
        return timing

    def recover_root(self, root: Path) -> None:
        """Finish or remove whatever a crash has left in the folder of a run's checkpoints."""
        wait_for_background_saves()
        recovery.recover_root(root, self.ranks)

    def recover(self, folder: Path) -> None:
        """Finish or remove an interrupted save of one checkpoint."""
        wait_for_background_saves()
        recovery.recover_folder(folder, self.ranks)

    def open(self, folder: Path) -> OpenCheckpoint:
        """Check a checkpoint, restore the copies that its disks have lost, and return it for `load`.

        Raises:
            NoCheckpointError: If no rank sees anything in the folder.
            DamagedCheckpointError: If a file has no good copy on any disk.
        """
        self.recover(folder)
        return open_checkpoint(folder, self.ranks, repair_to=self._copy_count)

    def open_weights(self, folder: Path, item: str, subject: str) -> OpenCheckpoint:
        """Check the files of one model only, and change nothing on disk. `subject` names the model in messages."""
        self.wait()
        return open_checkpoint(folder, self.ranks, item=item, subject=subject)

    def latest(self, root: Path) -> Latest:
        """Open the whole checkpoint in `root` that has the highest step, as `open` does."""
        latest = open_latest(root, self.ranks, repair_to=self._copy_count)
        if latest.checkpoint:
            self._damaged.update(root.resolve() / name for name in latest.damaged)
        return latest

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

    def _begin(self, target: Path, options: SaveOptions) -> Transaction:
        with self._writing(target, self.ranks):
            topology = detect_topology(target, self.ranks)
            if topology.is_first_on_disk:
                refuse_newer(target)
            mode = Mode.MERGE if options.in_place and target.is_dir() else Mode.REPLACE
            return Transaction(target, mode, Purpose.SAVE, topology, self.ranks)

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
    def _writing(self, target: Path, ranks: Ranks, transaction: Transaction | None = None) -> Iterator[None]:
        """Run a part of a save on all ranks. If it fails, abort the save, and say which checkpoint is intact."""
        try:
            with ranks.together(f"write {target.name}"):
                yield
        except Exception as error:
            if transaction:
                transaction.abort()
            if isinstance(error, CheckpointError) and self.last:
                error.args = (f"{error}\n{self.last.folder.name} is intact; you can resume from it.",)
            raise

    def _note_commit(self, saved: CommittedSave, seconds: float, stall: float | None) -> None:
        self.last, self._timing = saved, Timing(stall or seconds, seconds, saved.manifest.size)
        self._damaged.discard(saved.folder.parent.resolve() / saved.folder.name)
        if self.ranks.is_main and not self._quiet:
            waited = f", of which training waited {stall:.2f} s" if stall else ""
            logger.info("Saved %s (%s) in %.2f s%s", saved.folder, readable_size(saved.manifest.size), seconds, waited)
