"""`Job`: gives each of a job's saves its lineage."""

import dataclasses
from collections.abc import Collection, Iterable
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.lineage import Lineage
from trainer_fsdp_fix.storage.folders import new_id

# A lineage names the jobs and runs that have checkpoints in the folder. It names this many recent ones besides, for a
# node that was away or a backup that is put back. So it does not grow with the number of restarts.
_REMEMBERED = 32

# A script may well save to one folder through several trainers or accelerators. They are no rivals.
_jobs_of_this_process: set[str] = set()


class Job:
    """The training between one start or resume and the next.

    Args:
        origin: The checkpoint that it continues. Without one, it begins a new run.
        origin_root: The folder that holds that checkpoint.
    """

    def __init__(self, origin: Entry | None = None, origin_root: Path | None = None) -> None:
        self.origin, self._origin_root = origin, origin_root and origin_root.resolve()
        self._last: Lineage | None = None
        self._parent = origin.save_id if origin else None
        self._generation_in: dict[Path, int] = {}

    def has_entered(self, folder: Path) -> bool:
        """Return whether it has taken a folder over."""
        return folder in self._generation_in

    def enter(self, folder: Path, entries: Iterable[Entry]) -> None:
        """Note what a folder holds as it is taken over."""
        self._generation_in[folder] = _next_generation(entries)

    def is_superseded(self, folder: Path, entries: Iterable[Entry]) -> bool:
        """Return whether a job that entered the folder later has saved there."""
        others = (e for e in entries if e.lineage and e.lineage.job not in _jobs_of_this_process)
        return _next_generation(others) > self._generation_in[folder]

    def next_lineage(self, folder: Path, entries: Collection[Entry], ranks: Ranks) -> Lineage:
        """Return the lineage for a save to `folder`, which holds `entries`. Every rank must call it."""
        last = self._last or self._first(folder, entries)
        lineages = [entry.lineage for entry in entries if entry.lineage]
        runs = {run for entry in entries for run in entry.runs}
        # What the newest checkpoint has superseded, this one has too.
        inherited = max(lineages, key=lambda lineage: lineage.order).seen_runs if lineages else ()
        known_runs = [run for run in dict.fromkeys((*last.seen_runs, *inherited, *sorted(runs))) if run != last.run]
        jobs = _present_or_recent(last.earlier_jobs, {lineage.job for lineage in lineages})
        untracked = [entry.number for entry in entries if not entry.lineage and entry.status is not Status.INCOMPLETE]
        of_other_jobs = (entry for entry in entries if entry.lineage and entry.lineage.job != last.job)
        lineage = dataclasses.replace(
            last,
            generation=max(last.generation, _next_generation(of_other_jobs)),
            count=last.count + 1,
            parent=self._parent,
            earlier_jobs={job: last.earlier_jobs[job] for job in jobs},
            seen_runs=tuple(_present_or_recent(known_runs, runs)),
            seen_untracked=max(untracked, default=None),
        )
        self._last = lineage = ranks.broadcast("lineage", lineage)
        self._generation_in[folder] = lineage.generation
        _jobs_of_this_process.add(lineage.job)
        return lineage

    def note_commit(self, save_id: str) -> None:
        """Make a save the parent of the next."""
        self._parent = save_id

    def _first(self, folder: Path, entries: Iterable[Entry]) -> Lineage:
        """Return where the line stands before this job's first save."""
        origin, is_same_folder = self.origin, folder.resolve() == self._origin_root
        if origin and origin.lineage:
            before = origin.lineage
            return dataclasses.replace(
                before,
                job=new_id(),
                generation=before.generation + 1,
                earlier_jobs={**before.earlier_jobs, before.job: before.count},
                base=before.base if is_same_folder else None,
            )
        if origin and is_same_folder:  # A folder's untracked checkpoints count as one run, however often it is resumed.
            runs = (e.lineage.run for e in entries if e.lineage and e.lineage.base is not None)
            return Lineage(next(runs, new_id()), new_id(), count=origin.progress, base=origin.number)
        return Lineage(new_id(), new_id())


def _next_generation(entries: Iterable[Entry]) -> int:
    return 1 + max((entry.lineage.generation for entry in entries if entry.lineage), default=0)


def _present_or_recent(oldest_first: Iterable[str], present: Collection[str]) -> list[str]:
    ids = list(oldest_first)
    return [one for index, one in enumerate(ids) if one in present or index >= len(ids) - _REMEMBERED]
