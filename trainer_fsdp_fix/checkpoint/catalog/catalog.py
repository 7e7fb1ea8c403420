"""`Catalog`: the checkpoints in one output folder, on every disk that has that folder."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.catalog.sighting import Sighting, look_at, merge
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.errors import UnreadableCheckpointError
from trainer_fsdp_fix.storage import folders

Locations = Mapping[str, Path]
"""The copies of a folder that one process looks into, by the name that messages use for each."""


class Catalog:
    """Lists checkpoints and remembers them, so that each scan opens only those that are new.

    Every rank must call each method that takes `ranks`, and all get the same entries.

    Args:
        locations: Where this process looks. On each disk, one rank does.
        naming: Which names are checkpoints.
        copy_count: On how many locations each file should be.
    """

    def __init__(self, locations: Locations, naming: Naming, copy_count: int = 1) -> None:
        self._locations, self.naming, self._copy_count = locations, naming, copy_count
        self._entries: dict[str, Entry] = {}
        self._listed: set[tuple[str, str, int]] = set()
        self._found_corrupt: dict[tuple[str, str | None], str] = {}

    @classmethod
    def on_disks(cls, root: Path, naming: Naming, topology: DiskTopology, copy_count: int = 1) -> "Catalog":
        """Return the catalog of a job, whose ranks may each see another `root`."""
        return cls(own_location(root, topology), naming, min(copy_count, len(topology.ranks_on)))

    def scan(self, ranks: Ranks, again: Collection[str] = ()) -> dict[str, Entry]:
        """List the folder, examine what has come or gone and what is named in `again`, and return all entries."""
        listed = self._list()
        changed = {name for _, name, _ in listed ^ self._listed}
        unreadable = [name for name, entry in self._entries.items() if entry.status is Status.UNREADABLE]
        entries = self.refresh(set().union(again, unreadable, *ranks.gather("new names", changed)), ranks)
        self._listed = listed
        return entries

    def refresh(self, names: Collection[str], ranks: Ranks) -> dict[str, Entry]:
        """Examine some checkpoints anew, since their files may have changed, and return all entries by name."""
        found = self._examine(names, ranks) if names else {}
        for name in names:
            self._entries.pop(name, None)
        for entry in found.values():
            self._store(entry)
        return dict(self._entries)

    def note_corrupt(self, name: str, problem: str) -> None:
        """Remember that a checkpoint has failed its checksums, which a scan cannot see since it only compares sizes."""
        entry = self._entries[name]
        self._found_corrupt[name, entry.save_id] = problem
        self._store(entry)

    def _store(self, entry: Entry) -> None:
        if entry.has_weights and (problem := self._found_corrupt.get((entry.name, entry.save_id))):
            entry = dataclasses.replace(entry, status=Status.CORRUPT, problem=problem)
        self._entries[entry.name] = entry

    def _examine(self, names: Collection[str], ranks: Ranks) -> dict[str, Entry]:
        paths = {name: {place: root / name for place, root in self._locations.items()} for name in sorted(names)}
        return examine(paths, ranks, self._copy_count)

    def _list(self) -> set[tuple[str, str, int]]:
        """Return the place, name and inode of each checkpoint. The inode shows that a folder has been replaced."""
        listed = set()
        for place, root in self._locations.items():
            try:
                children = folders.children(root)
            except OSError as error:
                raise UnreadableCheckpointError(f"{root} cannot be listed ({error.strerror}).") from error
            listed |= {(place, c.name, c.inode()) for c in children if self.naming.number_of(c.name) is not None}
        return listed


def own_location(folder: Path, topology: DiskTopology) -> Locations:
    """Return `folder` on the first rank of each disk, and nothing on the others."""
    if not topology.is_first_on_disk:
        return {}
    return {f"{topology.hosts[topology.rank]} (rank {topology.rank})": folder}


def examine(checkpoints: Mapping[str, Locations], ranks: Ranks, copy_count: int = 1) -> dict[str, Entry]:
    """Return the entry for each of some checkpoints that any location has. Every rank must call it."""
    mine = [
        (name, sighting)
        for name, locations in checkpoints.items()
        for place, folder in locations.items()
        if (sighting := look_at(folder, place))
    ]
    by_name: dict[str, list[Sighting]] = defaultdict(list)
    reports: Mapping[int, Sequence[tuple[str, Sighting]]] = ranks.exchange("sightings", {0: mine})
    for rank in sorted(reports):
        for name, sighting in reports[rank]:
            by_name[name].append(sighting)
    return ranks.broadcast("entries", {name: merge(name, seen, copy_count) for name, seen in by_name.items()})


def examine_one(folder: Path, topology: DiskTopology, ranks: Ranks) -> Entry | None:
    """Return the entry for one checkpoint, whatever its name is on each disk. Every rank must call it."""
    name = ranks.broadcast("name", folder.name)
    return examine({name: own_location(folder, topology)}, ranks).get(name)
