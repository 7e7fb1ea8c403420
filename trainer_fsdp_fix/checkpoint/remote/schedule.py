"""Decides which of the checkpoints that wait for their upload goes next, from their entries alone."""

from collections.abc import Collection, Iterable, Mapping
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
    """Those kept only because the limit has room for them. They are sent only when nothing else is waiting."""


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
        retention: The store's retention, or `None` if the checkpoints are not a numbered series and all are kept.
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
        # Send the best checkpoint first: later ones refer to it, and a resume from them looks for it.
        is_best = retention is not None and entry.number == retention.best
        return not is_best, (entry.save_id == newest.save_id) != newest_first, entry.age_key

    return Schedule(sorted(needed, key=urgency), sorted(spare, key=lambda entry: entry.age_key, reverse=True))


def left_unsent(
    local: Iterable[Entry], uploaded: Mapping[str, Entry], origin: Entry, retention: Retention
) -> list[Entry]:
    """Return the local checkpoints up to `origin` that the store lacks and would keep, from the oldest on."""
    unsent = [entry for entry in local if origin.continues(entry) and _is_unsent(entry, uploaded.get(entry.name))]
    needed, spare = schedule(unsent, uploaded.values(), origin, retention, newest_first=True)
    return sorted(needed + spare, key=lambda entry: entry.age_key)


def is_uploaded(entry: Entry, in_store: Entry | None) -> bool:
    """Return whether what a store has under a checkpoint's name is that checkpoint."""
    return in_store is not None and in_store.save_id == entry.save_id and in_store.has_weights


def _is_unsent(entry: Entry, in_store: Entry | None) -> bool:
    """Return whether a local checkpoint can be uploaded, and the store has neither it nor a later one of its name."""
    if not (entry.save_id and entry.has_weights) or entry.is_displaced or is_uploaded(entry, in_store):
        return False
    return in_store is None or in_store.age_key <= entry.age_key


def same_series(entries: Iterable[Entry], member: Entry) -> list[Entry]:
    """Return those of a store's entries that are numbered in the same way as `member`."""
    return [entry for entry in entries if Naming.of(entry.name) is Naming.of(member.name)]
