"""Picks the checkpoint that `export` or `copy` takes from a run's folder."""

import dataclasses
from collections.abc import Callable, Iterable

from trainer_fsdp_fix.checkpoint.catalog.entry import Status
from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.tools.discovery import AnyCandidate, Discovery
from trainer_fsdp_fix.tools.inspection import Found


def newest_first(discovery: Discovery) -> list[AnyCandidate]:
    """Return the line that was trained last, or all checkpoints if the user named them instead of their folder."""
    history = discovery.history
    entries = history.line if discovery.catalog else history.entries
    return [discovery.candidates[entry.name] for entry in entries] or list(discovery.candidates.values())


def first_usable(
    examined: Iterable[Found | None], objection_to: Callable[[Found], str | None]
) -> tuple[Found, list[str]]:
    """Return the first checkpoint that is finite and meets no objection, and what is wrong with those before it.

    If there is none, it returns the first with readable but non-finite weights. Failing that, it returns the last one,
    which the caller must refuse.
    """
    unusable: list[tuple[Found, str]] = []
    for found in examined:
        if found is None or found.status is Status.BEING_WRITTEN:
            continue
        dataclasses.replace(found.entry, status=found.status, problem=" ".join(found.problems)).require_known()
        if objection := objection_to(found):
            unusable.append((found, objection))
        elif not found.entry.finite:
            unusable.append((found, f"{found.name} has values that are not finite."))
        else:
            return found, [problem for _, problem in unusable]
    if not unusable:
        raise NoCheckpointError("there is no finished checkpoint yet.")
    not_finite = (n for n, (found, _) in enumerate(unusable) if found.can_read(MODEL) and not found.entry.finite)
    index = next(not_finite, len(unusable) - 1)
    return unusable[index][0], [problem for _, problem in unusable[:index]]
