"""`CheckpointManager`: saves and loads stateful items, for the trainer, custom loops and the smoke test alike."""

import functools
import weakref
from collections.abc import Collection, Sequence
from pathlib import Path

from torch import nn

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.layout_check import check_layout
from trainer_fsdp_fix.checkpoint.lifecycle import recovery
from trainer_fsdp_fix.checkpoint.load.latest import Latest, open_latest
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint, open_checkpoint
from trainer_fsdp_fix.checkpoint.remote.fallback import RemoteFallback
from trainer_fsdp_fix.checkpoint.remote.tier import RemoteOptions, RemoteTier
from trainer_fsdp_fix.checkpoint.save.background import wait_for_background_saves
from trainer_fsdp_fix.checkpoint.saver import CheckpointSaver, SaveOptions, Timing
from trainer_fsdp_fix.checkpoint.state.item import StatefulItem
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.distributed.ranks import Ranks

__all__ = ["CheckpointManager", "SaveOptions", "Timing"]


class CheckpointManager(CheckpointSaver):
    """Saves the checkpoints of one run, as `CheckpointSaver` describes, and finds, checks and loads them.

    Every rank must call each method, in the same order. A failure on any rank raises a `CheckpointError` on all.

    Args:
        checks_layout: Whether `check_layout` does anything.
    """

    def __init__(self, ranks: Ranks, *, copy_count: int = 1, checks_layout: bool = True, quiet: bool = False) -> None:
        super().__init__(ranks, copy_count=copy_count, quiet=quiet)
        self._copy_count, self._checks_layout = copy_count, checks_layout
        # For each model whose layout has been checked, the ids of the optimizers that were checked with it.
        self._checked: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()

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
