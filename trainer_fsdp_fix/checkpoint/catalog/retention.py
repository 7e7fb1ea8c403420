"""Decides which checkpoints to keep, to thin and to delete. It is a pure function of their entries and the settings."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.enums import StrEnum


class Reason(StrEnum):
    """Why a checkpoint is kept. The values are what `inspect` and `prune` print."""

    NEWEST = "newest"
    WITHIN_LIMIT = "within the limit"
    NO_LIMIT = "no limit"
    BEST = "best"
    KEEP_BEST = "keep_best"
    KEEP_EVERY = "keep_every"
    LAST_FINITE = "last finite"
    LAST_RESUMABLE = "last resumable"
    FURTHEST_OF_RUN = "furthest of an earlier run"
    FURTHEST_OF_BRANCH = "furthest of another branch"
    BEST_OF_FURTHEST = "best of an earlier run or branch"
    PROTECTED = "read-only or a link"
    IN_USE = "in use"
    NOT_PRUNABLE = "not known to be whole"
    NOT_COVERED = "no whole checkpoint follows it"


@dataclass(frozen=True)
class Retention:
    """What to keep. By default, everything. docs/retention.md explains the settings."""

    limit: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    keep_resumable: int | None = None
    remote_limit: int | None = None
    """What takes the place of `limit` in the run's remote."""
    best: int | None = None
    """The step of the trainer's best checkpoint, which is kept."""
    counts_best: bool = True
    """Whether that one counts towards the limit."""
    metric: str | None = None
    greater_is_better: bool = False
    scores: Mapping[int, float] = field(default_factory=dict)
    """The values of `metric` by step, on the line that was trained last."""
    is_finished: bool = False
    """Whether training has ended. The newest checkpoint then need not be kept beside the best."""

    @property
    def keeps_all(self) -> bool:
        return self.limit is None and self.keep_resumable is None

    def for_remote(self) -> "Retention":
        """Return what the run's remote keeps."""
        return dataclasses.replace(self, limit=self.remote_limit or self.limit, counts_best=False)

    def recorded(self) -> dict[str, Any]:
        """Return what a manifest records of these settings, for `inspect` and `prune` to go by."""
        return {name: getattr(self, name) for name in _RECORDED if getattr(self, name)}

    @classmethod
    def from_recorded(cls, recorded: Mapping[str, Any]) -> "Retention":
        """Return the settings that `recorded` has described, without scores."""
        return cls(**{name: recorded[name] for name in _RECORDED if recorded.get(name)})


_NOT_RECORDED = ("counts_best", "scores", "is_finished")
_RECORDED = [one.name for one in dataclasses.fields(Retention) if one.name not in _NOT_RECORDED]
# These keep a checkpoint without using up a place of the limit, and keep its optimizer.
_KEPT_FOR_A_RESUME = {Reason.FURTHEST_OF_RUN, Reason.FURTHEST_OF_BRANCH, Reason.PROTECTED}


class Decision(NamedTuple):
    """What becomes of each checkpoint. Each is either in `kept` or in `delete`."""

    kept: dict[str, list[Reason]]
    delete: list[Entry]
    thin: list[Entry]
    """Those that are kept as weights, without their optimizer's state."""
    corrupt: list[Entry]
    """Those that are kept under another name."""

    @property
    def rests_on(self) -> set[str]:
        """The checkpoints to examine again first: those that it changes, and those that it relies on being whole."""
        changed = {entry.name for entry in (*self.delete, *self.thin, *self.corrupt)}
        unimportant = {Reason.WITHIN_LIMIT, Reason.NO_LIMIT, Reason.KEEP_EVERY, Reason.PROTECTED, Reason.NOT_PRUNABLE}
        return changed | {name for name, reasons in self.kept.items() if not unimportant.issuperset(reasons)}

    def sparing(self, names: Collection[str]) -> "Decision":
        """Return the same decision, but without any change to some checkpoints."""
        delete, thin, corrupt = (
            [entry for entry in entries if entry.name not in names]
            for entries in (self.delete, self.thin, self.corrupt)
        )
        spared = {entry.name: [Reason.IN_USE] for entry in self.delete if entry.name in names}
        return Decision(self.kept | spared, delete, thin, corrupt)


def decide(history: History, retention: Retention) -> Decision:
    """Apply `retention` to the checkpoints of a folder."""
    line = [entry for entry in history.line if entry.has_weights]
    if not line:
        return Decision({entry.name: [Reason.NOT_COVERED] for entry in history.entries}, [], [], [])
    kept: dict[str, list[Reason]] = defaultdict(list)
    for entry, reason in (*_beside_the_limit(history, retention), *_unfinished_work(history)):
        kept[entry.name].append(reason)
    counted = [entry for entry in history.entries if entry.name not in kept and not entry.is_displaced]
    for entry, reason in _always(history, line, retention):
        kept[entry.name].append(reason)
    if not retention.counts_best:
        counted = [entry for entry in counted if Reason.BEST not in kept.get(entry.name, ())]
    # Only the newest and the best reserve a place in the limit. The last finite and last resumable may exceed it.
    pinned = [entry for entry in counted if {Reason.NEWEST, Reason.BEST}.intersection(kept.get(entry.name, ()))]
    others = [entry for entry in counted if not any(entry is other for other in pinned)]
    if retention.limit is not None:
        others = others[: max(0, retention.limit - len(pinned))]
    for entry in others:
        kept[entry.name].append(Reason.NO_LIMIT if retention.limit is None else Reason.WITHIN_LIMIT)
    delete = [entry for entry in history.entries if entry.name not in kept]
    reasons = {name: list(dict.fromkeys(found)) for name, found in kept.items()}
    return Decision(reasons, delete, _to_thin(history, kept, retention), _to_set_aside(history, retention))


def _beside_the_limit(history: History, retention: Retention) -> Iterator[tuple[Entry, Reason]]:
    """Yield the checkpoints kept outside the limit: by a setting, as read-only, or as not known to be whole."""
    for entry in history.entries:
        if not entry.has_weights:
            yield entry, Reason.NOT_PRUNABLE
        elif entry.is_protected:
            yield entry, Reason.PROTECTED
        if _is_milestone(entry, retention):
            yield entry, Reason.KEEP_EVERY
    if retention.keep_best:
        by_step = {e.number: e for e in reversed(history.line) if e.has_weights and e.number in retention.scores}
        sign = -1 if retention.greater_is_better else 1
        for step in sorted(by_step, key=lambda step: (sign * retention.scores[step], step))[: retention.keep_best]:
            yield by_step[step], Reason.KEEP_BEST


def _unfinished_work(history: History) -> Iterator[tuple[Entry, Reason]]:
    """Yield the furthest checkpoints of other runs and branches, until the line has caught up with them.

    Of all other runs only two count, so that their number is bounded: the one that came furthest, and the one that was
    trained last, with the checkpoint that a resume would have taken.
    """
    reached = max((entry.progress for entry in _sound(history.line)), default=-1)
    branches, others = _sound(history.branches), _sound(history.other_runs)
    last_line = [entry for entry in others if others[0].continues(entry)]
    for entries, reason, least in (
        (branches, Reason.FURTHEST_OF_BRANCH, reached + 1),
        (others, Reason.FURTHEST_OF_RUN, reached),
        (last_line, Reason.FURTHEST_OF_RUN, reached),
    ):
        ahead = [entry for entry in entries if entry.progress >= least]
        for candidates in (ahead, [entry for entry in ahead if entry.status is Status.WHOLE]):
            if furthest := max(candidates, key=lambda entry: entry.progress, default=None):
                yield furthest, reason
                step = furthest.retention.get("best")
                if best := next((e for e in history.entries if e.number == step and furthest.continues(e)), None):
                    yield best, Reason.BEST_OF_FURTHEST


def _always(history: History, line: Sequence[Entry], retention: Retention) -> Iterator[tuple[Entry, Reason]]:
    """Yield what a resume and `load_best_model_at_end` need, whatever the limit is."""
    # Off the line, only an untracked checkpoint can be the best: nothing records how it is related.
    candidates = (*line, *(entry for entry in history.entries if entry.lineage is None and entry.has_weights))
    best = next((entry for entry in candidates if entry.number == retention.best), None)
    if best:
        yield best, Reason.BEST
    # Beside another line, the newest checkpoint is what shows that this one was trained last.
    is_only_line = not any(entry.has_weights for entry in (*history.branches, *history.other_runs))
    if retention.is_finished and is_only_line and best and best.finite and not best.lost_optimizer:
        return
    yield line[0], Reason.NEWEST
    finite = _sound(line)
    if finite and finite[0] is not line[0]:
        yield finite[0], Reason.LAST_FINITE
    resumable = [entry for entry in finite or line if entry.status is Status.WHOLE]
    if resumable and resumable[0] is not line[0]:
        yield resumable[0], Reason.LAST_RESUMABLE


def _to_thin(history: History, kept: Mapping[str, list[Reason]], retention: Retention) -> list[Entry]:
    covers = [entry for entry in _sound(history.line) if entry.status is Status.WHOLE and entry.name in kept]
    if retention.keep_resumable is None or not covers:
        return []
    remaining = [entry for entry in history.entries if entry.name in kept and entry.has_weights]
    resumable = [entry for entry in remaining if entry.status is Status.WHOLE]
    spared = {entry.name for entry in (covers[0], *resumable[: retention.keep_resumable])}
    return [
        entry
        for entry in remaining
        if entry.can_be_thinned and entry.name not in spared and _KEPT_FOR_A_RESUME.isdisjoint(kept[entry.name])
    ]


def _to_set_aside(history: History, retention: Retention) -> list[Entry]:
    """Return the corrupt checkpoints, except those that people look for by name: their weights may still be good."""
    if retention.limit is None:
        return []
    return [
        entry
        for entry in history.entries
        if entry.status is Status.CORRUPT
        and not (entry.is_protected or entry.number == retention.best or _is_milestone(entry, retention))
    ]


def _is_milestone(entry: Entry, retention: Retention) -> bool:
    return retention.keep_every is not None and entry.number % retention.keep_every == 0 and not entry.is_displaced


def _sound(entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries whose weights can be loaded and are finite."""
    return [entry for entry in entries if entry.has_weights and entry.finite]
