"""Saving: stage, let the caller write, take inventory, copy, commit. The last three may go on in the background."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.lifecycle import amendment, replication, transaction
from trainer_fsdp_fix.checkpoint.lifecycle.catalog import refuse_newer
from trainer_fsdp_fix.checkpoint.save import incremental
from trainer_fsdp_fix.checkpoint.save.async_executor import _in_background
from trainer_fsdp_fix.checkpoint.save.file_index import (
    SavedCheckpoint,
    index_files,
    merge_reports,
    recheck,
    require_files,
)
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.save.planner import Planner
from trainer_fsdp_fix.checkpoint.save.snapshot import SnapshotBuffers
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology, detect_topology
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.formats.manifest import FileRecord, Manifest, Placement
from trainer_fsdp_fix.messages import logger, readable_size
from trainer_fsdp_fix.storage import files, folders
from trainer_fsdp_fix.version import __version__

Then = Callable[[SavedCheckpoint, Ranks], None]


class Timing(NamedTuple):
    """How long a save held up its caller, and how long it took to be committed."""

    stall: float
    seconds: float
    size: int


class Saver:
    """Writes a run's checkpoints, one at a time, and keeps plans and buffers from one to the next."""

    def __init__(self, ranks: Ranks, copy_count: int, *, quiet: bool = False) -> None:
        self.ranks, self.copy_count, self._quiet = ranks, copy_count, quiet
        self.planner = Planner(ranks)
        self.last: SavedCheckpoint | None = None
        self.timing: Timing | None = None
        self._snapshots = SnapshotBuffers()
        self._future: Future[None] | None = None
        self._told_about_copies = False

    @contextlib.contextmanager
    def checkpoint(
        self,
        target: Path,
        *,
        model_everywhere: bool = False,
        in_place: bool = False,
        background: Ranks | None = None,
        then: Then | None = None,
    ) -> Iterator[Draft]:
        """A collective. Commits what the block writes if every rank leaves it cleanly; otherwise all raise.

        The result replaces `target`. With `in_place`, a `target` that exists keeps whatever else it holds. With a
        `background` connection, the block takes a snapshot and a thread does the rest. `then` follows the commit.
        """
        began, ranks, drafts = time.perf_counter(), self.ranks, list[Draft]()
        self.wait()
        with self._writing(target, ranks, drafts):
            topology, save_id = detect_topology(target, ranks), ranks.broadcast("save id", folders.new_id())
            if topology.is_first_on_disk:
                refuse_newer(target)
            temp_dir = transaction.staging_for(target, save_id, in_place=in_place and target.is_dir())
            snapshots = self._snapshots if background else None
            drafts.append(
                Draft(
                    temp_dir,
                    topology,
                    ranks,
                    self.planner,
                    Placement.ALL if model_everywhere else Placement.MAIN,
                    snapshots,
                    self.last,
                )
            )
            temp_dir.mkdir(parents=True, exist_ok=True)
            ranks.barrier("staged")
            with drafts[0].watched():
                yield drafts[0]

        def finish(ranks: Ranks, stall: float | None) -> None:
            with self._writing(target, ranks, drafts):
                drafts[0].flush(ranks)
                saved = self._commit(drafts[0], target, save_id)
            if saved:
                seconds = time.perf_counter() - began
                self.last, self.timing = saved, Timing(stall or seconds, seconds, saved.manifest.size)
                if ranks.is_main and not self._quiet:
                    beside = f", of which training waited {stall:.2f} s" if stall else ""
                    logger.info(
                        "Saved %s (%s) in %.2f s%s", target, readable_size(saved.manifest.size), seconds, beside
                    )
                if then:
                    then(saved, ranks)

        if background is None:
            finish(ranks, None)
            return
        # Python waits for an executor's threads before it exits.
        executor = ThreadPoolExecutor(1, "fsdp_safe")
        self._future = executor.submit(finish, background, time.perf_counter() - began)
        _in_background.add(self._future)
        self._future.add_done_callback(_in_background.discard)
        self._future.add_done_callback(self._log_failure)
        executor.shutdown(wait=False)

    @property
    def is_pending(self) -> bool:
        """The same on all ranks: it stays true until `wait` or `poll` has seen the end."""
        return self._future is not None

    def wait(self) -> None:
        """Wait for the save in the background, if there is one, and raise its failure."""
        if self._future:
            error, self._future = self._future.exception(), None
            if error:
                raise error

    def finish_quietly(self) -> None:
        """Wait for a save that an error or Ctrl-C has left in the background. A failure has been logged already."""
        with contextlib.suppress(CheckpointError):
            self.wait()

    def wait_locally(self) -> None:
        """Wait for the save in the background on this rank alone. Its outcome is left for `poll` or `wait`."""
        if self._future:
            self._future.exception()

    def poll(self) -> None:
        """A collective while a save is in flight. If that has failed, all ranks raise here."""
        if self._future:
            state = 0 if not self._future.done() else 2 if self._future.exception() else 1
            states = self.ranks.gather_counts("background save", state)
            if all(states) or 2 in states:
                self.wait()

    def accept_changes(self) -> None:
        """A collective: checksum the files of the last checkpoint that the script's own callbacks have rewritten."""
        saved, ranks = self.last, self.ranks
        if saved is None or self.is_pending:
            return
        with ranks.together(f"record the changes to {saved.folder.name}"):
            ranks.barrier("callbacks done")
            old = saved.manifest
            touched = [path for path, stamp in saved.stamps.items() if files.stamp(saved.folder / path) != stamp]
            if not (saved.folder / MANIFEST).exists():  # The script has moved the checkpoint elsewhere.
                touched = []
            mine = {
                path: recheck(saved.folder, path, old.files[path], old.tensors, saved.headers.get(path))
                for path in touched
            }
            reports = ranks.gather("changed files", mine)
            changed = {path for report in reports for path in report}
            if not changed:
                return
            rewritten = [
                (rank, {path: new for path, new in report.items() if new}) for rank, report in enumerate(reports)
            ]
            records, locations = merge_reports(rewritten, saved.topology.ranks_on)
            records = {**{path: record for path, record in old.files.items() if path not in changed}, **records}
            records, locations = self._spread(
                saved.folder, records, {**saved.locations, **locations}, saved.topology, ranks, None
            )
            new = amendment.amended(old, records)
            if saved.topology.is_first_on_disk:
                manifest.write(new, saved.folder)
            stamps = _stamps(saved.folder, saved.topology, {path: locations[path] for path in records})
            self.last = dataclasses.replace(saved, manifest=new, locations=locations, stamps=stamps)

    @contextlib.contextmanager
    def _writing(self, target: Path, ranks: Ranks, drafts: list[Draft]) -> Iterator[None]:
        try:
            with ranks.together(f"write {target.name}"):
                yield
        except Exception as error:
            for draft in drafts:
                # What stays is committed or cleared by the next run.
                if draft.topology.is_first_on_disk and not draft.voted:
                    folders.discard(draft.folder)
            if isinstance(error, CheckpointError) and self.last:
                error.args = (f"{error}\n{self.last.folder.name} is intact; you can resume from it.",)
            raise

    def _commit(self, draft: Draft, target: Path, save_id: str) -> SavedCheckpoint | None:
        ranks, topology = draft.ranks, draft.topology
        ranks.barrier("draft done")
        require_files(draft.folder, draft.staged)
        records, locations = index_files(draft.folder, draft.written, draft.tensors, draft.headers, topology, ranks)
        if not records:  # A subclass has chosen not to save this time.
            folders.discard(draft.folder)
            return None
        records, locations = self._spread(
            draft.folder, records, locations, topology, ranks, self.last if draft.frozen else None
        )
        info = {**draft.info, "ranks": ranks.size, "domains": len(topology.ranks_on), "owners": draft.items}
        info["writer"] = __version__
        record = Manifest(save_id, *ranks.broadcast("info", (time.time(), info)), records, draft.tensors)
        transaction.commit(draft, record, [path for path, found in locations.items() if topology.my_disk in found])
        digests = {path: written.record.digest for path, written in draft.written.items()}
        return SavedCheckpoint(
            target,
            record,
            topology,
            locations,
            _stamps(target, topology, locations),
            digests,
            draft.frozen,
            draft.headers,
        )

    def _spread(
        self,
        folder: Path,
        records: dict[str, FileRecord],
        locations: replication.FileLocations,
        topology: DiskTopology,
        ranks: Ranks,
        previous: SavedCheckpoint | None,
    ) -> tuple[dict[str, FileRecord], replication.FileLocations]:
        needed = replication.missing_copies(records, locations, topology.ranks_on, self.copy_count)
        to_send = (
            incremental.link_copies(needed, records, previous, folder, topology, ranks)
            if needed and previous
            else needed
        )
        replication.copy_files(to_send, records, folder, folder, topology, ranks)
        if needed and self.copy_count > 1 and ranks.is_main and not self._told_about_copies:
            self._told_about_copies = True
            logger.warning(
                "The ranks write to %d separate disks, so each file is kept on %d of them, which takes %s more for "
                "each checkpoint. Set copies=1 to do without.",
                len(topology.ranks_on),
                min(self.copy_count, len(topology.ranks_on)),
                readable_size(sum(records[copy.path].digest.size for copy in needed)),
            )
        locations = replication.with_copies(locations, needed)
        hosts = {path: tuple(topology.hosts[disk] for disk in locations[path]) for path in records}
        return {path: record._replace(hosts=hosts[path]) for path, record in records.items()}, locations

    def _log_failure(self, flight: Future[None]) -> None:
        """It is raised at the next step, but the script may be on its way out because of another error."""
        if (error := flight.exception()) and self.ranks.is_main:
            logger.error("%s", error)


def _stamps(folder: Path, topology: DiskTopology, locations: replication.FileLocations) -> dict[str, object]:
    return {path: files.stamp(folder / path) for path, found in locations.items() if topology.rank in found}
