"""`Job`: gives each of a job's saves its lineage."""

import dataclasses
from collections.abc import Collection, Iterable
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.lineage import Lineage
from trainer_fsdp_fix.storage.folders import new_id

# A lineage lists the jobs and runs that have checkpoints in the folder, and also this many recent ones, in case a node
# returns or a backup is restored. Older ones are dropped, so that it does not grow with the number of restarts.
_REMEMBERED = 32

# The jobs whose checkpoints this process has put on the disk. A script may well save to one folder through several
# trainers or accelerators, or download a checkpoint into it. That does not count as another job taking over.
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

    def next_lineage(
        self, folder: Path, root: Path, entries: Collection[Entry], ranks: Ranks, least_generation: int = 0
    ) -> Lineage:
        """Return the lineage for a save. Every rank must call it.

        Args:
            folder: What the job has entered.
            root: The folder that the new checkpoint will be in.
            entries: The checkpoints that it is to be ordered after.
            least_generation: Orders it after jobs whose checkpoints cannot be seen.
        """
        last = self._last or self._first(root, entries)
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
            generation=max(last.generation, _next_generation(of_other_jobs), least_generation),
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

    def _first(self, root: Path, entries: Collection[Entry]) -> Lineage:
        """Return the lineage from which this job's first save is derived."""
        origin, is_same_folder = self.origin, root.resolve() == self._origin_root
        if origin and origin.lineage:
            before = origin.lineage
            if is_same_folder:
                return _continuing(before)
            if any(before.run in entry.runs for entry in entries):
                return dataclasses.replace(_continuing(before), base=None)
            # Several experiments may start from one checkpoint, each in its own folder. They are different runs.
            seen_runs = (*before.seen_runs, before.run)
            return dataclasses.replace(_continuing(before), run=new_id(), base=None, seen_runs=seen_runs)
        if not (origin and is_same_folder):
            return Lineage(new_id(), new_id())
        tip = History.of(entries).tip
        if tip and tip.lineage and tip.was_continued_by(origin):
            return dataclasses.replace(_continuing(tip.lineage), base=origin.number)
        # A folder's untracked checkpoints count as one run, however often it is resumed.
        runs = (entry.lineage.run for entry in entries if entry.lineage and entry.lineage.base is not None)
        return Lineage(next(runs, new_id()), new_id(), count=origin.progress, base=origin.number)


def note_download(lineage: Lineage) -> None:
    """Record that this process is downloading a checkpoint, so that it is not mistaken for a later job's save."""
    _jobs_of_this_process.add(lineage.job)


def _continuing(before: Lineage) -> Lineage:
    """Return the lineage of a new job that goes on from a save."""
    earlier_jobs = {**before.earlier_jobs, before.job: before.count}
    return dataclasses.replace(before, job=new_id(), generation=before.generation + 1, earlier_jobs=earlier_jobs)


def _next_generation(entries: Iterable[Entry]) -> int:
    return 1 + max((entry.lineage.generation for entry in entries if entry.lineage), default=0)


def _present_or_recent(oldest_first: Iterable[str], present: Collection[str]) -> list[str]:
    ids = list(oldest_first)
    return [one for index, one in enumerate(ids) if one in present or index >= len(ids) - _REMEMBERED]
