"""What the `prune` command does: applies to an output folder the policies that a run applies after each save."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainer_fsdp_fix.checkpoint.catalog import remote_folders
from trainer_fsdp_fix.checkpoint.catalog.catalog import Catalog
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.catalog.retention import Decision, Reason, Retention, decide
from trainer_fsdp_fix.checkpoint.lifecycle import pruning
from trainer_fsdp_fix.checkpoint.remote import removal
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, NoCheckpointError
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.storage import folders, owner
from trainer_fsdp_fix.storage.stores.folder import FolderStore
from trainer_fsdp_fix.tools.config_shapes import examine
from trainer_fsdp_fix.tools.discovery import Discovery

# Deleting is safe only if the checkpoints that are kept for these reasons are good, so all their bytes are read first.
_COVERS = {Reason.NEWEST, Reason.LAST_FINITE, Reason.LAST_RESUMABLE, Reason.FURTHEST_OF_RUN, Reason.FURTHEST_OF_BRANCH}


class Outcome(NamedTuple):
    """What `prune` does with one checkpoint. The fields are the keys of `--json`."""

    checkpoint: str
    action: str
    """`keep`, `thin` or `delete`."""
    state: Status
    kept: list[Reason]


def prune(paths: Sequence[Path], settings: Mapping[str, Any], *, dry_run: bool, force: bool) -> list[Outcome]:
    """Delete and thin what the run's own retention, changed by `settings`, does not keep. Damaged folders stay.

    Raises:
        CheckpointError: If the settings would keep everything, or a job may be running in the folder.
    """
    discovery = Discovery(paths)
    if discovery.catalog is None:
        raise NoCheckpointError(f"{paths[0]} holds no numbered checkpoints. Name the output folder around them.")
    _require_one_run(paths, discovery.catalog.naming)
    discovery.history.require_certain()
    retention = discovery.retention(**settings)
    _require_usable(retention)
    judge = _Judge(discovery, retention)
    decision = pruning.decide_on_proof(discovery.catalog, Ranks(), judge.decide, set())._replace(corrupt=[])
    if not dry_run:
        if not force:
            for root in paths:
                _refuse_if_in_use(root)
        for trash in [path for root in paths for path in pruning.carry_out(decision, root, root)]:
            folders.remove(trash)
        for root in filter(remote_folders.is_remote, paths):
            for entry in decision.delete:  # A receipt that stayed would look like an unfinished upload.
                removal.sweep(FolderStore(root), entry.name)
    actions = {entry.name: "thin" for entry in decision.thin} | {entry.name: "delete" for entry in decision.delete}
    return [
        Outcome(entry.name, actions.get(entry.name, "keep"), entry.status, decision.kept.get(entry.name, []))
        for entry in sorted(judge.entries, key=lambda entry: (entry.number, entry.name))
    ]


class _Judge:
    """Decides, reads the checkpoints that the decision relies on, and decides again if one of them is bad."""

    def __init__(self, discovery: Discovery, retention: Retention) -> None:
        self._discovery, self._retention = discovery, retention
        self._corrections: dict[str, dict[str, Any]] = {}
        self.entries: list[Entry] = []

    def decide(self, entries: Mapping[str, Entry]) -> Decision:
        while True:
            self.entries = [dataclasses.replace(e, **self._corrections.get(e.name, {})) for e in entries.values()]
            decision = decide(History.of(self.entries), self._retention)
            covers = {name for name, reasons in decision.kept.items() if _COVERS.intersection(reasons)}
            unchecked = covers - self._corrections.keys()
            if not (unchecked and (decision.delete or decision.thin)):
                return decision
            self._corrections |= {name: self._check(entries[name]) for name in unchecked}

    def _check(self, entry: Entry) -> dict[str, Any]:
        """Return the fields of an entry that reading its files shows to be wrong."""
        candidate = self._discovery.candidates.get(entry.name)
        found = candidate and examine(candidate, checksums=True, values=entry.lineage is None)
        if not found:
            raise CheckpointError(f"{entry.name} came or went just now. Nothing was deleted. Is a job running there?")
        dataclasses.replace(entry, status=found.status, problem=" ".join(found.problems)).require_readable()
        return {"status": found.status, "finite": entry.finite and not found.not_finite}


def _require_one_run(roots: Sequence[Path], naming: Naming) -> None:
    """Raise unless several folders are known to be one output folder's, from different nodes."""
    saves = {}
    for root in roots:
        entries = Catalog({str(root): root}, naming).scan(Ranks()).values()
        if any(entry.status is not Status.INCOMPLETE for entry in entries):  # Stock finishes only the main node's.
            saves[root] = {entry.save_id for entry in entries} - {None}
    if len(saves) > 1 and not set.intersection(*saves.values()):
        raise CheckpointError(
            f"{listing(saves, 3)} have no save in common, so they may be different runs. Several folders must be those "
            "of one run's nodes. Nothing was deleted. Prune them one at a time."
        )


def _require_usable(retention: Retention) -> None:
    if retention.keeps_all:
        raise CheckpointError(
            "the run had no limit, so all would be kept. Give --save-total-limit or --keep-resumable."
        )
    if retention.keep_best and not retention.scores:
        wanted = f"has no evaluations of {retention.metric}" if retention.metric else "does not say which metric counts"
        raise CheckpointError(f"the newest checkpoint {wanted}, so the best cannot be kept. Name one with --metric.")


def _refuse_if_in_use(root: Path) -> None:
    """Raise if a job may be training in `root`, since it could be about to resume from any of the checkpoints."""
    in_use = {owner.is_in_use(claim) for claim in folders.hidden_in(root, folders.Purpose.CLAIM).values()}
    if True in in_use:
        raise CheckpointError(
            f"a job is training in {root}, and prunes it by its own settings. Wait until it has ended."
        )
    if None in in_use:
        raise CheckpointError(f"a job on another machine may be training in {root}. If it has ended, add --force.")
