"""Applies retention to a store. The decision is the same as for a local folder. One process calls these functions."""

from collections.abc import Collection, Iterable, Mapping

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.catalog.naming import is_earlier_name_of
from trainer_fsdp_fix.checkpoint.catalog.retention import Decision, Retention, decide
from trainer_fsdp_fix.checkpoint.lifecycle.pruning import decide_on_proof
from trainer_fsdp_fix.checkpoint.remote import removal
from trainer_fsdp_fix.checkpoint.remote.catalog import RemoteCatalog
from trainer_fsdp_fix.checkpoint.remote.claim import RemoteClaim
from trainer_fsdp_fix.checkpoint.remote.schedule import same_series
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.messages import listing, logger


def prune(catalog: RemoteCatalog, claim: RemoteClaim, newest: Entry, retention: Retention | None) -> None:
    """Delete and thin what the store's checkpoint `newest` makes needless. A damaged checkpoint stays where it is.

    Without `retention`, only earlier saves that had its name are deleted.
    """

    def decide_now(entries: Mapping[str, Entry]) -> Decision:
        tip = entries.get(newest.name)
        if tip is None or tip.save_id != newest.save_id or not tip.has_weights:
            return Decision({}, [], [], [])
        if retention is None:
            return Decision({}, _superseded_by(tip, entries.values()), [], [])
        committed = [entry for entry in entries.values() if entry.status is not Status.INCOMPLETE]
        return decide(History.of(same_series(committed, tip), tip), retention)

    decision = decide_on_proof(catalog, Ranks(), decide_now, {newest.name})
    for entries, change in ((decision.delete, removal.delete), (decision.thin, removal.thin)):
        for entry in entries:
            claim.require()
            catalog.untidy.add(entry.name)  # So the next scan looks at it, also if this fails half way.
            change(catalog.store, entry)
    if decision.delete:
        logger.info("Deleted %s in %s", listing(entry.name for entry in decision.delete), catalog.store.location)


def sweep(catalog: RemoteCatalog, claim: RemoteClaim, sparing: Collection[str]) -> None:
    """Delete what unfinished uploads and deletions have left, except under some names. No upload may be under way."""
    catalog.scan(Ranks())
    for name in sorted(catalog.untidy.difference(sparing)):
        claim.require()
        removal.sweep(catalog.store, name)
    claim.require()
    removal.sweep_temporary_objects(catalog.store)
    catalog.refresh(set(catalog.untidy), Ranks())


def _superseded_by(tip: Entry, entries: Iterable[Entry]) -> list[Entry]:
    """Return the earlier saves of a folder that stands alone, apart from the furthest if `tip` has not caught up.

    A script that looks for the folder on its own disk starts anew on new nodes, and that must not cost the run.
    """
    earlier = [one for one in entries if is_earlier_name_of(one.name, tip.name) and one.has_weights]
    ahead = [one for one in earlier if one.finite and not tip.continues(one) and _saves(one) >= _saves(tip)]
    furthest = max(ahead, key=_saves, default=None)
    return [one for one in earlier if one is not furthest and (tip.finite or not one.finite)]


def _saves(entry: Entry) -> int:
    return entry.lineage.count if entry.lineage else 0
