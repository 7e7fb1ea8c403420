"""Saving: stage, let the caller write, take inventory, copy, commit."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainer_fsdp_fix.checkpoint import commit, copies
from trainer_fsdp_fix.checkpoint.draft import Draft
from trainer_fsdp_fix.checkpoint.inventory import merge_reports, recheck, take_inventory
from trainer_fsdp_fix.checkpoint.plan import Planner
from trainer_fsdp_fix.cluster.domains import Domains, probe
from trainer_fsdp_fix.cluster.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.report import logger, readable_size
from trainer_fsdp_fix.storage import files, folders, manifest
from trainer_fsdp_fix.storage.manifest import FileRecord, Manifest


@dataclasses.dataclass(frozen=True)
class Saved:
    """A committed checkpoint. `stamps` describe this domain's files at that moment, on its leader."""

    folder: Path
    manifest: Manifest
    domains: Domains
    holders: copies.Holders
    stamps: Mapping[str, object]


class Saver:
    """Writes a run's checkpoints, and keeps the plans from one to the next."""

    def __init__(self, ranks: Ranks, copy_count: int) -> None:
        self.ranks, self.copy_count = ranks, copy_count
        self.planner = Planner(ranks)
        self.last: Saved | None = None
        self._told_about_copies = False

    @contextlib.contextmanager
    def checkpoint(
        self, target: Path, *, model_everywhere: bool = False, in_place: bool = False, quiet: bool = False
    ) -> Iterator[Draft]:
        """A collective. Commits what the block writes if every rank leaves it cleanly; otherwise all raise.

        The result replaces `target`. With `in_place`, a `target` that exists keeps whatever else it holds.
        """
        ranks, began, draft, saved = self.ranks, time.perf_counter(), None, None
        try:
            with ranks.together(f"write {target.name}"):
                domains, save_id = probe(target, ranks), ranks.broadcast("save id", folders.new_id())
                staging = commit.staging_for(target, save_id, in_place=in_place and target.is_dir())
                draft = Draft(staging, domains, ranks, self.planner, "all" if model_everywhere else "main")
                staging.mkdir(parents=True, exist_ok=True)
                ranks.barrier("staged")
                yield draft
                saved = self._finish(draft, target, save_id)
        except Exception as error:
            # After the vote, another domain may have renamed already; the next run finishes the commit.
            if draft and draft.domains.is_leader and not draft.voted:
                folders.discard(draft.folder)
            if isinstance(error, CheckpointError) and self.last:
                error.args = (f"{error}\n{self.last.folder.name} is intact; you can resume from it.",)
            raise
        self.last = saved or self.last
        if saved and ranks.is_main and not quiet:
            logger.info(
                "Saved %s (%s) in %.2f s", target, readable_size(saved.manifest.size), time.perf_counter() - began
            )

    def accept_changes(self) -> None:
        """A collective: checksum the files of the last checkpoint that the script's own callbacks have rewritten."""
        saved, ranks = self.last, self.ranks
        if saved is None:
            return
        with ranks.together(f"record the changes to {saved.folder.name}"):
            ranks.barrier("callbacks done")
            old = saved.manifest
            touched = [path for path, stamp in saved.stamps.items() if files.stamp(saved.folder / path) != stamp]
            if not (saved.folder / manifest.NAME).exists():  # The script has moved the checkpoint elsewhere.
                touched = []
            mine = {path: recheck(saved.folder, path, old.files[path], old.tensors) for path in touched}
            reports = ranks.gather("changed files", mine)
            changed = {path for report in reports for path in report}
            if not changed:
                return
            rewritten = [
                (rank, {path: new for path, new in report.items() if new}) for rank, report in enumerate(reports)
            ]
            records, holders = merge_reports(rewritten, saved.domains.members)
            records = {**{path: record for path, record in old.files.items() if path not in changed}, **records}
            records, holders = self._spread(saved.folder, records, {**saved.holders, **holders}, saved.domains)
            new = dataclasses.replace(old, created=old.created + 1e-3, files=records)
            if saved.domains.is_leader:
                manifest.write(new, saved.folder)
            self.last = _saved(saved.folder, new, saved.domains, holders)

    def _finish(self, draft: Draft, target: Path, save_id: str) -> Saved | None:
        ranks, domains = self.ranks, draft.domains
        ranks.barrier("draft done")
        records, holders = take_inventory(draft.folder, draft.written, draft.tensors, domains, ranks)
        if not records:  # A subclass has chosen not to save this time.
            folders.discard(draft.folder)
            return None
        records, holders = self._spread(draft.folder, records, holders, domains)
        created, info = ranks.broadcast("info", (time.time(), {**draft.info, "domains": len(domains.members)}))
        record = Manifest(save_id, created, info, records, draft.tensors)
        commit.commit(draft, record)
        return _saved(target, record, domains, holders)

    def _spread(
        self, folder: Path, records: dict[str, FileRecord], holders: copies.Holders, domains: Domains
    ) -> tuple[dict[str, FileRecord], copies.Holders]:
        needed = copies.missing_copies(records, holders, domains.members, self.copy_count)
        copies.copy_files(needed, records, folder, folder, domains, self.ranks)
        if needed and self.copy_count > 1 and self.ranks.is_main and not self._told_about_copies:
            self._told_about_copies = True
            logger.warning(
                "The ranks write to %d separate disks, so each file is kept on %d of them, which takes %s more for "
                "each checkpoint. Set copies=1 to do without.",
                len(domains.members),
                min(self.copy_count, len(domains.members)),
                readable_size(sum(records[copy.path].digest.size for copy in needed)),
            )
        holders = copies.with_copies(holders, needed)
        hosts = {path: tuple(domains.hosts[domain] for domain in holders[path]) for path in records}
        return {path: record._replace(hosts=hosts[path]) for path, record in records.items()}, holders


def _saved(folder: Path, record: Manifest, domains: Domains, holders: copies.Holders) -> Saved:
    mine = [path for path in record.files if domains.is_leader and domains.mine in holders[path]]
    return Saved(folder, record, domains, holders, {path: files.stamp(folder / path) for path in mine})
