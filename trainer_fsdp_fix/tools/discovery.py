"""Works out what the folders on a command line are: a checkpoint or an output folder, from one node or several."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainer_fsdp_fix.checkpoint.catalog import remote_folders
from trainer_fsdp_fix.checkpoint.catalog.catalog import Catalog, Locations, examine
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming, step_of
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.catalog.sighting import number_in
from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode, unfinished_saves
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.formats import trainer_state
from trainer_fsdp_fix.formats.filenames import MANIFEST, TRAINER_STATE
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.storage import folders, owner
from trainer_fsdp_fix.tools.store_discovery import ONLY_OURS, StoredCandidate, look_at_url

Place = Path | str
"""A folder, or a URL as `urls.location_of` returns it."""


class Candidate(NamedTuple):
    """What may be a checkpoint: one folder, or the parts of it that were collected from several nodes."""

    name: str
    folders: list[Path]
    is_unpublished: bool = False
    """Whether the folders are the temporary directories of a save."""

    def look_up(self) -> Entry | None:
        """Return the catalog's entry for it as it is now, or `None` if it is gone or empty."""
        own_name = self.folders[0].name if self.is_unpublished else self.name
        entry = examine({own_name: _locations(self.folders)}, Ranks()).get(own_name)
        if self.is_unpublished:
            if any(owner.is_in_use(folder.parent) is not False for folder in self.folders):
                return Entry(self.name, number_in(own_name), Status.BEING_WRITTEN)
            if not any(folder.is_dir() for folder in self.folders):
                return None
            if entry is None or (entry.save_id is None and entry.status not in (Status.NEWER, Status.UNREADABLE)):
                problem = "a half-written save that never got its name. The next run in this folder removes it."
                return Entry(self.name, number_in(own_name), Status.INCOMPLETE, problem)
        return entry and dataclasses.replace(entry, name=self.name)

    def trainer_state(self) -> dict[str, Any] | None:
        """Return the content of the first `trainer_state.json` that can be read in its folders."""
        for folder in self.folders:
            with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
                return trainer_state.read(folder / TRAINER_STATE)
        return None


AnyCandidate = Candidate | StoredCandidate


class Discovery:
    """The checkpoints that some folders, or one URL, lead to.

    Attributes:
        catalog: The output folder's catalog, or `None` if the places are checkpoints themselves.
        candidates: By name, lowest step first.
        history: Those of them that have been committed, by their lineage.
        is_remote: Whether the places are a run's remote, which keeps checkpoints by rules of its own.
        notes: Warnings about folders that were left out of `candidates`.

    Raises:
        NoCheckpointError: If a path is not a folder, or a URL has no checkpoint.
        RemoteError: If a store cannot be read.
    """

    def __init__(self, places: Sequence[Place]) -> None:
        self.catalog: Catalog | None = None
        self.candidates: Mapping[str, AnyCandidate] = {}
        self.is_remote = False
        self.notes: list[str] = []
        if isinstance(places[0], str):
            entries = self._look_in_store(places[0])
        else:
            entries = self._look_in_folders([Path(place) for place in places])
        self.history = History.of(entry for entry in entries if entry.name in self.candidates)

    def newest_trainer_state(self) -> dict[str, Any]:
        """Return the newest `trainer_state.json` that can be read on the line that was trained last, or nothing."""
        for entry in self.history.line:
            with contextlib.suppress(DamagedCheckpointError):
                if state := self.candidates[entry.name].trainer_state():
                    return state
        return {}

    def retention(self, **changes: Any) -> Retention:
        """Return the settings that the newest checkpoint was saved with, its best step and scores, and some changes."""
        tip, state = self.history.tip, self.newest_trainer_state()
        recorded = Retention.from_recorded(tip.retention if tip else {})
        retention = dataclasses.replace(recorded.for_remote() if self.is_remote else recorded, **changes)
        return dataclasses.replace(
            retention,
            best=step_of(Path(state.get("best_model_checkpoint") or "").name) or retention.best,
            scores=trainer_state.scores(state.get("log_history") or (), retention.metric) if retention.metric else {},
        )

    def _look_in_store(self, url: str) -> list[Entry]:
        store, entries, catalog = look_at_url(url)
        self.catalog, self.is_remote = catalog, True
        names = sorted(entries, key=lambda name: (number_in(name), name))
        self.candidates = {name: StoredCandidate(name, store) for name in names}
        if catalog and catalog.foreign:
            self.notes.append(f"Left out for lack of {MANIFEST}: {listing(sorted(catalog.foreign))}. {ONLY_OURS}")
        return _first_series(entries.values())

    def _look_in_folders(self, paths: Sequence[Path]) -> list[Entry]:
        for path in paths:
            if not path.is_dir():
                raise NoCheckpointError(f"there is no folder {path}.")
        self.is_remote = all(map(remote_folders.is_remote, paths))
        # Listed first, so that a save which is committed meanwhile is seen under one name or the other.
        others = _unpublished_saves(paths)
        self.catalog, entries = _catalog_of(paths)
        candidates = [_in_each(paths, name) for name in entries]
        if self.is_remote and not entries:  # A custom loop's uploads need not have numbers in their names.
            names = set().union(*map(remote_folders.uploaded_names, paths))
            others += [candidate for name in sorted(names) if (candidate := _in_each(paths, name)).folders]
        is_claimed = any(folders.hidden_in(path, folders.Purpose.CLAIM) for path in paths)
        if not (entries or others or is_claimed):
            self.catalog, others = None, _as_checkpoints(paths)
        for candidate in others:
            entry = candidate.look_up()
            if entry and (entry.save_id or not candidate.is_unpublished):
                entries[entry.name] = entry
        found = [candidate for candidate in (*candidates, *others) if candidate.folders]
        self.candidates = {one.name: one for one in sorted(found, key=lambda one: number_in(one.folders[0].name))}
        return list(entries.values())


def _first_series(entries: Collection[Entry]) -> list[Entry]:
    """Return the entries under the first scheme of names that any of them uses, or all if none has a number."""
    for naming in Naming:
        if series := [entry for entry in entries if Naming.of(entry.name) is naming]:
            return series
    return list(entries)


def _in_each(roots: Sequence[Path], name: str) -> Candidate:
    return Candidate(name, [root / name for root in roots if (root / name).is_dir()])


def _locations(paths: Sequence[Path]) -> Locations:
    return {str(path): path for path in paths}


def _catalog_of(roots: Sequence[Path]) -> tuple[Catalog, dict[str, Entry]]:
    """Return the catalog under the first scheme of names that the folders use, and its entries."""
    for naming in Naming:
        catalog = Catalog(_locations(roots), naming)
        if entries := catalog.scan(Ranks()):
            break
    return catalog, entries


def _unpublished_saves(roots: Sequence[Path]) -> list[Candidate]:
    by_name = defaultdict(list)
    for temp_dir in (temp_dir for root in roots for temp_dir in unfinished_saves(root)):
        if temp_dir.mode is Mode.REPLACE:
            by_name[f"{temp_dir.target.name} (staged)"].append(temp_dir.path)
    return [Candidate(name, paths, is_unpublished=True) for name, paths in by_name.items()]


def _as_checkpoints(paths: Sequence[Path]) -> list[Candidate]:
    """Treat the paths as the parts of one checkpoint, unless their names have different steps."""
    if len({step_of(path.name) for path in paths} - {None}) <= 1:
        return [Candidate(paths[0].resolve().name, list(paths))]
    names = dict.fromkeys(path.name for path in paths)
    return [Candidate(name, [path for path in paths if path.name == name]) for name in names]
