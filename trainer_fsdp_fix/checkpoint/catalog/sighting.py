"""Looks at a checkpoint on one disk, and makes one `Entry` of what all disks have seen."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog import optimizer_files, remote_folders
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.errors import DamagedCheckpointError, NewerFormatError, UnreadableCheckpointError
from trainer_fsdp_fix.formats import manifest, trainer_state
from trainer_fsdp_fix.formats.filenames import MANIFEST, RNG_STATE, TRAINER_STATE, for_rank, optimizer_metadata
from trainer_fsdp_fix.formats.manifest import Summary
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import OPTIMIZER
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.faults import FaultKind, find_fault
from trainer_fsdp_fix.storage.retry import retried

FILES_ONLY_WE_WRITE = (MANIFEST, for_rank(RNG_STATE, 0), optimizer_metadata(OPTIMIZER))
# Name prefixes in stock checkpoints: of the files that Trainer and accelerate write last, and of their optimizer state.
_WRITTEN_LAST = (TRAINER_STATE, "random_states_")
_EXTERNAL_OPTIMIZER = ("optimizer", "global_step")


@dataclass(frozen=True)
class Sighting:
    """What one disk has under a checkpoint's name. `place` names that disk in messages."""

    place: str
    status: Status | None = None
    """It is `None` if there is a manifest, since the status then depends on the other disks' files too."""
    problem: str = ""
    summary: Summary | None = None
    """The manifest's summary with `files` emptied. Their paths are sorted into `good`, `changed` and `missing`."""
    good: frozenset[str] = frozenset()
    changed: frozenset[str] = frozenset()
    missing: frozenset[str] = frozenset()
    is_protected: bool = False
    best: int | None = None
    """The step of its run's best checkpoint, if no manifest records that."""

    @property
    def is_corrupt(self) -> bool:
        """Whether this disk by itself proves damage. A file that it lacks may be on another."""
        if self.summary is None:
            return self.status is Status.CORRUPT
        lost = self.changed | self.missing if self.summary.info.get("domains", 1) == 1 else self.changed
        return bool(lost) and not optimizer_files.was_removed(
            self.summary, self.listed, lost, [self.good | self.changed]
        )

    @property
    def listed(self) -> frozenset[str]:
        return self.good | self.changed | self.missing


def look_at(folder: Path, place: str = "", *, checksums: bool = False) -> Sighting | None:
    """Return what a folder holds, or `None` if it is absent or empty. Without `checksums`, only sizes are compared."""
    place = place or str(folder)
    try:
        sighting = _look_at(folder, place, checksums)
        if sighting is None:
            return None
        best = _untracked_best(folder, sighting)
        return dataclasses.replace(sighting, is_protected=folders.is_protected(folder), best=best)
    except NewerFormatError as error:
        return Sighting(place, Status.NEWER, str(error))
    except DamagedCheckpointError as error:
        return Sighting(place, Status.CORRUPT, str(error))
    except UnreadableCheckpointError as error:
        return Sighting(place, Status.UNREADABLE, str(error))
    except OSError as error:
        return Sighting(place, Status.UNREADABLE, f"{folder} cannot be read ({error.strerror})")


def looks_ours(folder: Path) -> bool:
    """Return whether this package wrote a folder, even if its manifest is lost."""
    return any((folder / path).exists() for path in FILES_ONLY_WE_WRITE)


def number_in(name: str) -> int:
    """Return the number in a checkpoint's name, or 0 if it has none."""
    naming = Naming.of(name)
    return (naming.number_of(name) or 0) if naming else 0


def _look_at(folder: Path, place: str, checksums: bool) -> Sighting | None:
    summary = manifest.read_summary(folder)
    if summary is None:
        return _look_at_untracked(folder, place)
    if checksums:
        manifest.read(folder)  # Raises if its table of tensors is damaged.
    good, changed, missing = set(), set(), set()
    for path, record in summary.files.items():
        fault = find_fault(folder / path, record.digest, None if checksums else ())
        if fault is None:
            good.add(path)
        elif fault.kind is FaultKind.UNREADABLE:
            raise UnreadableCheckpointError(f"{folder / path} {fault.text}")
        elif fault.is_absent:
            missing.add(path)
        else:
            changed.add(path)
    brief = dataclasses.replace(summary, files={})
    return Sighting(place, None, "", brief, frozenset(good), frozenset(changed), frozenset(missing))


def _look_at_untracked(folder: Path, place: str) -> Sighting | None:
    names = [child.name for child in folders.children(folder) if not child.name.startswith(folders.HIDDEN_PREFIX)]
    if not names:
        return None
    if remote_folders.is_upload(folder):
        return Sighting(place, Status.INCOMPLETE, f"{folder.name} is an unfinished upload: it has no {MANIFEST}")
    if retried(looks_ours)(folder):
        return Sighting(place, Status.CORRUPT, f"{folder / MANIFEST} is missing")
    if not any(name.startswith(_WRITTEN_LAST) for name in names):
        return Sighting(place, Status.INCOMPLETE, f"{folder.name} is a half-written save: it has no {TRAINER_STATE}")
    has_optimizer = any(name.startswith(_EXTERNAL_OPTIMIZER) for name in names) or "pytorch_model" in names
    return Sighting(place, Status.WHOLE if has_optimizer else Status.WEIGHTS_ONLY)


def _untracked_best(folder: Path, sighting: Sighting) -> int | None:
    if sighting.summary and sighting.summary.lineage:
        return None
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        return trainer_state.best_step(folder / TRAINER_STATE)
    return None


def latest_of(sightings: Sequence[Sighting]) -> Sighting | None:
    """Return the sighting of the latest save among those with a manifest, in its latest revision."""

    def lateness(sighting: Sighting) -> tuple[tuple[int, int], tuple[int, float]]:
        assert sighting.summary
        lineage = sighting.summary.lineage
        return lineage.order if lineage else (0, 0), sighting.summary.version

    return max((sighting for sighting in sightings if sighting.summary), key=lateness, default=None)


def merge(name: str, sightings: Sequence[Sighting], copy_count: int = 1) -> Entry:
    """Return the entry for a name that at least one disk has. Each file should be on `copy_count` disks."""
    number = number_in(name)
    is_protected = any(sighting.is_protected for sighting in sightings)
    best = next((sighting.best for sighting in sightings if sighting.best), None)
    entry = Entry(name, number, Status.WHOLE, is_protected=is_protected, retention={"best": best})
    latest = latest_of(sightings)
    decisive = [Status.NEWER, Status.UNREADABLE]
    if latest is None:
        decisive += [Status.CORRUPT, Status.WHOLE, Status.WEIGHTS_ONLY, Status.INCOMPLETE]
    for status in decisive:
        if found := next((sighting for sighting in sightings if sighting.status is status), None):
            return dataclasses.replace(entry, status=status, problem=found.problem)
    assert latest and latest.summary
    summary, summaries = latest.summary, [sighting.summary for sighting in sightings if sighting.summary]
    entry = dataclasses.replace(
        entry,
        save_id=summary.save_id,
        lineage=summary.lineage,
        finite=summary.finite is not False,
        runs=frozenset(other.lineage.run for other in summaries if other.lineage),
        starting_point=summary.info.get("starting_point"),
        retention=summary.info.get("retention", entry.retention),
    )
    if rivals := [sighting.place for sighting in sightings if _is_rival(sighting, summary, number)]:
        problem = (
            f"{name} on {latest.place} and {name} on {listing(rivals, 3)} come from different runs. Move the "
            "checkpoints of the run that you do not want out of the output folder on its nodes."
        )
        return dataclasses.replace(entry, status=Status.AMBIGUOUS, problem=problem)
    parts = [sighting for sighting in sightings if sighting.summary and sighting.summary.save_id == summary.save_id]
    return _judge_files(entry, latest, parts, copy_count)


def _is_rival(sighting: Sighting, latest: Summary, number: int) -> bool:
    """Return whether a disk has another checkpoint, which `latest` is not known to have superseded."""
    if sighting.summary is None and sighting.status not in (Status.WHOLE, Status.WEIGHTS_ONLY):
        return False
    if sighting.summary and sighting.summary.save_id == latest.save_id:
        return False
    other = sighting.summary.lineage if sighting.summary else None
    return not (latest.lineage and latest.lineage.follows(other, number))


def _judge_files(entry: Entry, latest: Sighting, parts: Sequence[Sighting], copy_count: int) -> Entry:
    assert latest.summary
    listed, copies = latest.listed, Counter(path for part in parts for path in part.good)
    lost = {path for path in listed if not copies[path]}
    on_each_disk = [part.good | part.changed for part in parts]
    was_removed = optimizer_files.was_removed(latest.summary, listed, lost, on_each_disk)
    if lost and not was_removed:
        problem = f"{listing(sorted(lost), 4)} in {entry.name} is missing or changed"
        return dataclasses.replace(entry, status=Status.CORRUPT, problem=problem)
    has_optimizer = not was_removed and any(map(optimizer_files.is_optimizer_file, listed))
    needed = [path for path in listed - lost if has_optimizer or not optimizer_files.is_optimizer_file(path)]
    return dataclasses.replace(
        entry,
        status=Status.WHOLE if has_optimizer else Status.WEIGHTS_ONLY,
        lost_optimizer=was_removed or bool(latest.summary.info.get(optimizer_files.THINNED)),
        can_be_thinned=any(optimizer_files.is_optimizer_file(path) for part in parts for path in part.listed),
        lacks_copies=any(copies[path] < copy_count for path in needed),
    )
