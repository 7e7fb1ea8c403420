"""`RemoteTier`: the second home of a job's checkpoints. They go there in the background, and a resume looks there."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.lifecycle.destination import OutputFolder
from trainer_fsdp_fix.checkpoint.lifecycle.pins import Pins
from trainer_fsdp_fix.checkpoint.remote.access import check_access
from trainer_fsdp_fix.checkpoint.remote.backlog import Backlog, is_uploaded
from trainer_fsdp_fix.checkpoint.remote.catalog import RemoteCatalog
from trainer_fsdp_fix.checkpoint.remote.claim import RemoteClaim
from trainer_fsdp_fix.checkpoint.remote.fallback import RemoteFallback
from trainer_fsdp_fix.checkpoint.remote.lag import Lag
from trainer_fsdp_fix.checkpoint.remote.local_checkpoint import LocalCheckpoint
from trainer_fsdp_fix.checkpoint.remote.uploader import Uploader
from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.long_work import run_on_main
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.storage.folders import new_id
from trainer_fsdp_fix.storage.stores.opening import open_store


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
        with ranks.together(f"use the remote {options.location}"):
            _refuse_unsuitable(options, ranks)
            store = open_store(options.location, ranks.timeout)
            if writes:
                check_access(store, ranks)
            self._catalog, self._claim = RemoteCatalog(store), RemoteClaim(store, ranks)
            run_on_main(ranks, self._claim.note_predecessor)
        self.fallback = RemoteFallback(self._catalog, ranks, copy_count)
        self.fallback.scan()
        own_ranks = registry.job_ranks(ranks.timeout, f"upload {ranks.broadcast('connection', new_id())}")
        own_ranks.barrier("connect")  # Connecting reads the environment and the job's store, which a thread must not.
        self._uploader = Uploader(Backlog(self._catalog, self._claim, self.lag, pins, own_ranks), own_ranks)
        self._folders: dict[str, Path] = {}

    @property
    def known(self) -> list[Entry]:
        """On rank 0, the checkpoints that the store was last seen to have. A new save is ordered after them."""
        return [entry for entry in self._catalog.known.values() if entry.status is not Status.INCOMPLETE]

    def mirrors(self, folder: Path) -> bool:
        """Return whether the checkpoints in a local folder are those that go to the store."""
        root = self.options.root
        return root is None or any(self._ranks.gather_counts("is mirrored", folder.resolve() == root.resolve()))

    def take_over(self) -> None:
        """Keep an older job from uploading and pruning from now on. Otherwise the first upload does that."""
        with self._ranks.together(f"use the remote {self.options.location}"):
            run_on_main(self._ranks, self._claim.take)

    def begin(self, origin: Entry | None, folder: OutputFolder | None, retention: Retention) -> None:
        """Begin a job that continues `origin`, and queue what earlier jobs have left unsent in `folder`."""
        uploaded = self.fallback.entries
        if self._ranks.is_main:
            self._warn_of_other_contents(origin, uploaded.values())
        if origin is None:
            return
        on_line = [entry for entry in uploaded.values() if entry.has_weights and origin.continues(entry)]
        self.lag.note_start(max(on_line, key=lambda entry: entry.age_key, default=None))
        if folder is None:
            return
        with self._ranks.together(f"list the checkpoints in {folder.path.name}"):
            local = folder.catalog.scan(self._ranks).values()
        if self._ranks.is_main:
            self._warn_of_later_checkpoint(origin, local)
        for entry in sorted(local, key=lambda entry: entry.age_key):
            if origin.continues(entry) and _is_unsent(entry, uploaded.get(entry.name)):
                self._queue(
                    LocalCheckpoint(entry, folder.path / entry.name, folder.topology, self._for_store(retention))
                )

    def require_suitable(self, target: Path) -> None:
        """Raise if a folder that stands alone could not be uploaded under its name. Call it inside `together`."""
        if self.options.root:
            return
        _refuse_same_folder(self.options.location, target.parent)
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
        retention = self._for_store(saved.retention)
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
        self._uploader.wait()

    def _queue(self, checkpoint: LocalCheckpoint) -> str | None:
        warning = self.lag.note_save(checkpoint.entry)
        self._uploader.submit(checkpoint)
        return warning

    def _for_store(self, retention: Retention) -> Retention | None:
        return retention.for_remote() if self.options.root else None

    def _warn_of_later_checkpoint(self, origin: Entry, local: Collection[Entry]) -> None:
        """Warn a script that has looked for the last checkpoint by itself, and so on the disks only."""
        seen = {origin.save_id, *(entry.save_id for entry in local)}
        unseen = [entry for entry in self.fallback.entries.values() if entry.save_id not in seen and entry.finite]
        if later := [entry for entry in unseen if entry.status is Status.WHOLE and entry.continues(origin)]:
            logger.warning(
                "This job goes on from %s, although the run came as far as %s. auto_resume takes the newest "
                "checkpoint, wherever it is.",
                origin.name,
                self._catalog.store.location_of(max(later, key=lambda entry: entry.age_key).name),
            )

    def _warn_of_other_contents(self, origin: Entry | None, uploaded: Collection[Entry]) -> None:
        location = self.options.location
        if foreign := sorted(self._catalog.foreign):
            logger.warning(
                "%s holds %s, without a manifest. They are neither resumed from nor pruned. If another program has "
                "written them, a checkpoint of the same name cannot be uploaded.",
                location,
                listing(foreign, 4),
            )
        usable = [entry for entry in History.of(uploaded).entries if entry.has_weights]
        if usable and not (origin and any(origin.is_related_to(entry) for entry in usable)):
            logger.warning(
                "%s holds checkpoints of an earlier run (%s), and this run does not continue it. To do that instead, "
                "stop now and resume from %s. That run's checkpoints there may be replaced or pruned, as they would "
                "be in a local folder.",
                location,
                listing((entry.name for entry in usable), 4),
                self._catalog.store.location_of(usable[0].name),
            )


def _is_unsent(entry: Entry, in_store: Entry | None) -> bool:
    """Return whether a local checkpoint can be uploaded, and the store has neither it nor a later one of its name."""
    if not (entry.save_id and entry.has_weights) or entry.is_displaced or is_uploaded(entry, in_store):
        return False
    return in_store is None or in_store.age_key <= entry.age_key


def _refuse_unsuitable(options: RemoteOptions, ranks: Ranks) -> None:
    locations = ranks.gather_distinct("remote", options.location)
    if len(locations) > 1:
        raise UnsupportedSetupError(f"the ranks have different remotes: {listing(locations.values(), 2)}.")
    if options.root:
        _refuse_same_folder(options.location, options.root)


def _refuse_same_folder(location: str, root: Path) -> None:
    if not urls.is_url(location) and Path(location).resolve() == root.resolve():
        raise UnsupportedSetupError("remote is the folder that checkpoints are saved to. Name another, or none.")
