"""`RemoteFallback`: lets a resume take from the remote what the job's disks lack."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.catalog import examine_one
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming, is_earlier_name_of
from trainer_fsdp_fix.checkpoint.load.latest import Latest
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint
from trainer_fsdp_fix.checkpoint.remote.catalog import RemoteCatalog
from trainer_fsdp_fix.checkpoint.remote.download import fetch
from trainer_fsdp_fix.distributed.long_work import run_on_main
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.messages import logger

Opener = Callable[[], OpenCheckpoint]
"""Opens a checkpoint from the job's disks."""

_UNUSABLE = (Status.CORRUPT, Status.INCOMPLETE)
_SEARCHES = 3


class RemoteFallback:
    """The remote as one more location of a folder's checkpoints. Every rank must call each method.

    Attributes:
        entries: The committed checkpoints that the remote had at the last `scan`.
    """

    def __init__(self, catalog: RemoteCatalog, ranks: Ranks, copy_count: int) -> None:
        self.entries: Mapping[str, Entry] = {}
        self._catalog, self._ranks, self._copy_count = catalog, ranks, copy_count

    def scan(self) -> None:
        """List the remote. One that cannot be reached raises `RemoteError`, and never passes for an empty one."""
        with self._ranks.together(f"list the checkpoints in {self._catalog.store.location}"):
            found = run_on_main(self._ranks, lambda: self._catalog.scan(Ranks()))
        self.entries = {name: entry for name, entry in found.items() if entry.status is not Status.INCOMPLETE}

    def search(self, find: Callable[[], Latest]) -> Latest:
        """List the remote, and `find` the newest checkpoint with its help.

        An older job that is still alive may upload another meanwhile, and prune the one that is being fetched.
        """
        self.scan()
        latest = find()
        for _ in range(_SEARCHES - 1):
            if not (latest.passed_over and self._has_new_saves()):
                break
            latest = find()
        return latest

    def combined(self, local: Iterable[Entry], naming: Naming) -> list[Entry]:
        """Return one entry for each save that is in a local folder, in the remote or in both: the better of the two."""
        local = list(local)
        remote = [entry for entry in self.entries.values() if Naming.of(entry.name) is naming]
        ours, theirs = _without_remains(local, remote), _without_remains(remote, local)
        saves = {entry.save_id for entry in ours if entry.save_id}
        return [*map(self._improved, ours), *(entry for entry in theirs if entry.save_id not in saves)]

    def open(self, folder: Path, wanted: Entry, open_here: Opener) -> OpenCheckpoint:
        """Open the save `wanted` in `folder`, after fetching what is missing or damaged there if the remote has it."""
        twin = self._twin_of(wanted)
        if twin is None:
            return open_here()
        here, problem = self._examine(folder), ""
        if here and here.save_id and here.save_id == twin.save_id and self._improved(here) is here:
            try:
                return open_here()
            except DamagedCheckpointError as error:
                problem = f"{error} "
        try:
            fetch(self._catalog.store, twin, folder, self._ranks, self._copy_count)
        except (DamagedCheckpointError, NoCheckpointError) as error:
            self._catalog.note_corrupt(twin.name, str(error))
            self.entries = {**self.entries, twin.name: dataclasses.replace(twin, status=Status.CORRUPT)}
            raise DamagedCheckpointError(f"{problem}{error}") from None
        return open_here()

    def open_named(self, folder: Path, open_here: Opener, *, may_fetch: bool) -> OpenCheckpoint:
        """Open what `folder` holds. If that is no checkpoint, and with `may_fetch`, take the remote's of that name."""
        here = self._examine(folder)
        theirs = self._named(self._ranks.broadcast("name", folder.name)) if may_fetch else None
        if here and here.save_id:
            if theirs:
                self._note_later_save(folder, here, theirs)
            return self.open(folder, here, open_here)
        try:
            return open_here()
        except (DamagedCheckpointError, NoCheckpointError):
            if theirs is None or (here and here.status not in _UNUSABLE):
                raise
        return self.open(folder, theirs, open_here)

    def _has_new_saves(self) -> bool:
        before = {entry.save_id for entry in self.entries.values()}
        self.scan()
        return any(entry.save_id not in before for entry in self.entries.values())

    def _note_later_save(self, folder: Path, here: Entry, theirs: Entry) -> None:
        """Warn if the remote has a later save of this name. Raise if the name has no number and the run is the same."""
        if not (theirs.has_weights and theirs.lineage and theirs.lineage.follows(here.lineage, here.number)):
            return
        url = self._catalog.store.location_of(theirs.name)
        if Naming.of(theirs.name) is None and here.lineage and here.lineage.run == theirs.lineage.run:
            raise CheckpointError(
                f"{self._ranks.broadcast('folder', folder)} is out of date: {url} is a later save of the same run. "
                "To go on from there, load that, or delete the local folder. To roll back, rename the local folder."
            )
        if self._ranks.is_main:
            logger.warning("%s is loaded, although %s is a later save. To load that, name it instead.", folder, url)

    def _examine(self, folder: Path) -> Entry | None:
        with self._ranks.together(f"load {folder.name}"):
            return examine_one(folder, detect_topology(folder, self._ranks, must_write=False), self._ranks)

    def _named(self, name: str) -> Entry | None:
        """Return the remote's checkpoint `name`, or its `earlier-...` copy if a job was killed while replacing it."""
        displaced = [one for one in self.entries.values() if is_earlier_name_of(one.name, name) and one.has_weights]
        if name in self.entries or Naming.of(name):  # In a series, that one may be of another run.
            return self.entries.get(name)
        return max(displaced, key=lambda entry: entry.age_key, default=None)

    def _twin_of(self, entry: Entry) -> Entry | None:
        """Return the remote's entry for the same save, whatever its name is there."""
        if entry.save_id is None:
            return entry if self.entries.get(entry.name) is entry else None
        twins = [other for other in self.entries.values() if other.save_id == entry.save_id]
        return max(twins, key=_worth, default=None)

    def _improved(self, entry: Entry) -> Entry:
        """Return a local entry as it would be once the remote's files had been fetched."""
        twin = self._twin_of(entry)
        if twin and (entry.has_weights or entry.status is Status.CORRUPT) and _worth(twin) > _worth(entry):
            return dataclasses.replace(entry, status=twin.status, lost_optimizer=twin.lost_optimizer)
        return entry


def _worth(entry: Entry) -> tuple[bool, bool]:
    """Return a sort key that ranks a whole checkpoint above weights only, and those above anything else."""
    return entry.has_weights, entry.status is Status.WHOLE


def _without_remains(entries: Iterable[Entry], others: Iterable[Entry]) -> list[Entry]:
    """Leave out the folders without a valid manifest for whose names the other location has a checkpoint."""
    names = {other.name for other in others if other.save_id}
    return [entry for entry in entries if entry.save_id or entry.status not in _UNUSABLE or entry.name not in names]
