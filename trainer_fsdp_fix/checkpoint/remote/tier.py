"""`RemoteTier`: uploads a job's checkpoints to a store in the background, and fetches what a resume lacks."""

import os
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.lifecycle.destination import OutputFolder
from trainer_fsdp_fix.checkpoint.lifecycle.pins import Pins
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint
from trainer_fsdp_fix.checkpoint.remote import start_warnings
from trainer_fsdp_fix.checkpoint.remote.access import check_access
from trainer_fsdp_fix.checkpoint.remote.backlog import Backlog
from trainer_fsdp_fix.checkpoint.remote.catalog import RemoteCatalog
from trainer_fsdp_fix.checkpoint.remote.claim import RemoteClaim
from trainer_fsdp_fix.checkpoint.remote.fallback import Opener, RemoteFallback
from trainer_fsdp_fix.checkpoint.remote.lag import Lag
from trainer_fsdp_fix.checkpoint.remote.local_checkpoint import LocalCheckpoint
from trainer_fsdp_fix.checkpoint.remote.schedule import left_unsent
from trainer_fsdp_fix.checkpoint.remote.uploader import Uploader
from trainer_fsdp_fix.checkpoint.save.background import wait_for_background_saves
from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.long_work import run_on_main
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.storage.stores.opening import open_store
from trainer_fsdp_fix.storage.stores.time_limit import TimeLimitedStore

# For each location, the one tier of this process that may be uploading. Two would prune and sweep each other's work.
_writers: dict[str, "RemoteTier"] = {}
os.register_at_fork(after_in_child=_writers.clear)
# For each location, the folder whose series this process has first mirrored there.
_first_roots: dict[str, Path] = {}


class RemoteOptions(NamedTuple):
    """Where checkpoints also go."""

    location: str
    """What `urls.location_of` has returned."""
    root: Path | None
    """The local folder whose series of checkpoints it mirrors. Without one, each folder that is saved goes there under
    its own name, and none is pruned."""


class RemoteTier:
    """A follower of a manager's saves, and a fallback for its loads. Every rank must make it, and call each method.

    Making it lists the store, and raises `RemoteError` if that fails.

    Args:
        writes: Whether the job is going to save. If so, each rank first tries the store out.
    """

    def __init__(self, options: RemoteOptions, ranks: Ranks, pins: Pins, copy_count: int, *, writes: bool) -> None:
        self.options, self.writes, self.lag, self._ranks = options, writes, Lag(), ranks
        self._folders: dict[str, Path] = {}  # Those that stand alone, by their names in the store.
        location = options.location
        with ranks.together(f"use the remote {location}"):
            self._store_folder = None if urls.is_url(location) else Path(location).resolve()
            self._refuse_unsuitable()
            store = open_store(location, ranks.timeout)
            if self._store_folder:
                store = TimeLimitedStore(store, ranks.timeout)
            self._catalog, self._claim = RemoteCatalog(store), RemoteClaim(store, ranks)
            own_ranks = registry.job_ranks(ranks.timeout, f"upload {location}")
            self._uploader = Uploader(Backlog(self._catalog, self._claim, self.lag, pins, own_ranks), own_ranks)
            if writes:
                check_access(store, ranks)
                self._become_the_writer()
                own_ranks.barrier("connect")  # That reads the environment and the job's store, which a thread must not.
            run_on_main(ranks, self._claim.note_predecessor)
        self.fallback = RemoteFallback(self._catalog, ranks, copy_count)
        self.fallback.scan()

    @property
    def known(self) -> list[Entry]:
        """On rank 0, the checkpoints that the store was last seen to have. A new save is ordered after them."""
        return [entry for entry in self._catalog.known.values() if entry.status is not Status.INCOMPLETE]

    @property
    def least_generation(self) -> int:
        """On rank 0, the generation that orders a save after those of all jobs that have had the store before."""
        return self._claim.generation

    def refuse_second_run(self) -> None:
        """Raise if this process has used the store for another folder's series, as cross-validation would."""
        location, root = self.options
        with self._ranks.together(f"use the remote {location}"):
            if root and _first_roots[location] != root.resolve():
                raise UnsupportedSetupError(
                    f"it has the checkpoints of {_first_roots[location]}, and those of {root} would be mixed with "
                    "them. Give each of a script's runs a remote of its own, in its FSDPSafeConfig."
                )

    def mirrors(self, folder: Path) -> bool:
        """Return whether the checkpoints in a local folder are those that go to the store."""
        root = self.options.root
        return root is None or any(self._ranks.gather_counts("is mirrored", folder.resolve() == root.resolve()))

    def open(self, folder: Path, open_here: Opener) -> OpenCheckpoint:
        """Open a local folder. What it lacks is fetched, unless the store has another folder under its name."""
        self.fallback.scan()
        name = self._ranks.broadcast("name", folder.name)
        is_namesake = any(self._ranks.gather_counts("is namesake", self._folders.get(name, folder) != folder))
        return self.fallback.open_named(folder, open_here, may_fetch=self.mirrors(folder.parent) and not is_namesake)

    def take_over(self) -> None:
        """Keep an older job from uploading and pruning from now on. Otherwise the first upload does that."""
        with self._ranks.together(f"use the remote {self.options.location}"):
            run_on_main(self._ranks, self._claim.take)

    def begin(self, origin: Entry | None, folder: OutputFolder | None, retention: Retention) -> None:
        """Begin a job that continues `origin`, and queue what earlier jobs have left unsent in `folder`."""
        uploaded = self.fallback.entries
        if self._ranks.is_main:
            start_warnings.warn_of_other_contents(self._catalog, origin)
        if origin is None:
            return
        on_line = [entry for entry in uploaded.values() if entry.has_weights and origin.continues(entry)]
        self.lag.note_start(max(on_line, key=lambda entry: entry.age_key, default=None))
        if folder is None:
            return
        with self._ranks.together(f"list the checkpoints in {folder.path.name}"):
            local = folder.catalog.scan(self._ranks).values()
        if self._ranks.is_main:
            start_warnings.warn_of_later_checkpoint(self._catalog, origin, local)
            start_warnings.warn_of_foreign_best(local, retention.best)
        for entry in left_unsent(local, uploaded, origin, retention.for_remote()):
            self._queue(LocalCheckpoint(entry, folder.path / entry.name, folder.topology, retention.for_remote()))

    def prepare_save(self, target: Path) -> None:
        """Raise if a folder that stands alone could not be uploaded under its name. Call it inside `together`."""
        self._become_the_writer()
        if self.options.root:
            return
        self._refuse_same_folder(target.parent)
        name = self._ranks.broadcast("name", target.name)
        if (other := self._folders.setdefault(name, target)) != target:
            raise UnsupportedSetupError(
                f"{other} and {target} would both be uploaded as {self._catalog.store.location_of(name)}. Give each "
                "checkpoint's folder a name of its own."
            )

    def submit(self, saved: CommittedSave, ranks: Ranks) -> None:
        """Queue a finished checkpoint. Raises if an earlier upload has found that another job has taken over."""
        if error := next(filter(None, ranks.gather("upload failure", self._uploader.fatal)), None):
            raise error
        retention = saved.retention.for_remote() if self.options.root else None
        warning = self._queue(LocalCheckpoint(saved.entry, saved.folder, saved.topology, retention, is_own=True))
        if warning and ranks.is_main:
            logger.warning(
                "%s %s. Losing every node would lose those. Check the store and the network, or save less often.",
                self.options.location,
                warning,
            )

    def note_stop(self) -> None:
        """Upload only the newest checkpoint, the best and the milestones from now on. One rank alone may call it."""
        self._uploader.is_stopping = True

    def wait(self, ranks: Ranks) -> None:
        """Wait until the store has all that it is to keep, or raise."""
        if _writers.get(self.options.location) is self:
            self._uploader.wait()

    def _queue(self, checkpoint: LocalCheckpoint) -> str | None:
        self._become_the_writer()
        warning = self.lag.note_save(checkpoint.entry)
        self._uploader.submit(checkpoint)
        return warning

    def _become_the_writer(self) -> None:
        """Wait for the uploads of an earlier `train()`, or of another trainer or accelerator, to the same location."""
        before = _writers.setdefault(self.options.location, self)
        if before is self:
            return
        wait_for_background_saves()
        _writers[self.options.location] = self
        try:
            before._uploader.wait()
        except CheckpointError:
            if not (self.options.root and before.options.root):  # Otherwise `begin` queues what is still needed.
                raise

    def _refuse_unsuitable(self) -> None:
        location, root = self.options
        locations = self._ranks.gather_distinct("remote", location)
        if len(locations) > 1:
            raise UnsupportedSetupError(f"the ranks have different remotes: {listing(locations.values(), 2)}.")
        if root:
            self._refuse_same_folder(root)
            _first_roots.setdefault(location, root.resolve())

    def _refuse_same_folder(self, root: Path) -> None:
        if self._store_folder == root.resolve():
            raise UnsupportedSetupError("remote is the folder that checkpoints are saved to. Name another, or none.")
