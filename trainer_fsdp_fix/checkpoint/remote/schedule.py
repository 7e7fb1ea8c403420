"""Decides which of the checkpoints that wait for their upload goes next. It is a pure function of their entries."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.catalog.retention import Reason, Retention, decide

_ONLY_COUNTED = {Reason.WITHIN_LIMIT, Reason.NO_LIMIT}


class Schedule(NamedTuple):
    """Waiting checkpoints in the order in which to send them. Those in neither list would be pruned on arrival."""

    needed: list[Entry]
    """The newest, and those that a keep policy keeps."""
    spare: list[Entry]
    """Those that the limit has room for. They go only when nothing else is waiting."""


def schedule(
    waiting: Collection[Entry],
    uploaded: Iterable[Entry],
    newest: Entry,
    retention: Retention | None,
    *,
    newest_first: bool,
) -> Schedule:
    """Put the waiting checkpoints in order.

    Args:
        uploaded: What the store has.
        newest: The job's last save, whether it is waiting or not.
        retention: That of the store, or `None` if the checkpoints are no series and each is kept.
        newest_first: If false, milestones go before the newest. The caller alternates, so that neither starves.
    """
    if retention is None:
        needed, spare = list(waiting), []
    else:
        names = {entry.name for entry in waiting}
        others = [entry for entry in same_series(uploaded, newest) if entry.name not in names]
        kept = decide(History.of([*waiting, *others], newest), retention).kept
        wanted = [entry for entry in waiting if entry.name in kept]
        needed = [entry for entry in wanted if not _ONLY_COUNTED.issuperset(kept[entry.name])]
        spare = [entry for entry in wanted if _ONLY_COUNTED.issuperset(kept[entry.name])]

    def urgency(entry: Entry) -> tuple[bool, bool, object]:
        # The best goes before any that names it, since a resume from that one would look for it.
        is_best = retention is not None and entry.number == retention.best
        return not is_best, (entry.save_id == newest.save_id) != newest_first, entry.age_key

    return Schedule(sorted(needed, key=urgency), sorted(spare, key=lambda entry: entry.age_key, reverse=True))


def same_series(entries: Iterable[Entry], member: Entry) -> list[Entry]:
    """Return those of a store's entries that are numbered in the same way as `member`."""
    return [entry for entry in entries if Naming.of(entry.name) is Naming.of(member.name)]
