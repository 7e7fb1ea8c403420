"""Where a job saves to: an output folder with a series of checkpoints, or a single folder that the script names.

Either way one job writes there at a time. Its first save takes the place over, and an older job's next save raises.
"""

import contextlib
import dataclasses
import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path

from typing_extensions import override

from trainer_fsdp_fix.checkpoint.catalog.catalog import Catalog, examine, examine_one
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status, require_all_readable
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.catalog.job import Job
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming, earlier_name
from trainer_fsdp_fix.checkpoint.catalog.retention import Decision, Retention, decide
from trainer_fsdp_fix.checkpoint.lifecycle import pruning, recovery
from trainer_fsdp_fix.checkpoint.lifecycle.claim import Claim, taken_over
from trainer_fsdp_fix.checkpoint.lifecycle.pins import Pins
from trainer_fsdp_fix.checkpoint.lifecycle.publish import unfinished_saves_of
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology, detect_topology
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.storage import folders, owner

# Pruning looks again at the newest checkpoints that a limit counts, up to this many, in case they have been changed.
_WATCHED = 8


class Destination(ABC):
    """A place to save to. Every rank must call each method that takes `ranks`.

    Attributes:
        root: The folder in which the checkpoints lie.
        claim: This job's claim, on the rank that keeps it for its disk.
    """

    def __init__(self, path: Path, root: Path, topology: DiskTopology) -> None:
        self.path, self.root, self.topology = path, root, topology
        self.claim: Claim | None = None

    @abstractmethod
    def prepare(self, job: Job, ranks: Ranks) -> None:
        """Get ready for a save. If it is the job's first here, take the place over."""

    @abstractmethod
    def confirm(self, job: Job, name: str, save_id: str | None, ranks: Ranks) -> Mapping[str, Entry]:
        """Return what is here just before a save is committed as `name`. Raises if another job has taken over."""

    @abstractmethod
    def seems_taken_over(self, job: Job) -> bool:
        """Return whether this rank by itself can see that another job has taken over. It explains a failed save."""

    @abstractmethod
    def must_keep(self, old: Entry, new: Entry, entries: Mapping[str, Entry], retention: Retention) -> bool:
        """Return whether `old` must be kept under another name when `new` replaces it. Raises if `new` may not."""

    def held(self) -> contextlib.AbstractContextManager[None]:
        """Keep the claim, once it is made, at least until the block ends. Leaving the block uses no collective."""
        return contextlib.nullcontext()


class OutputFolder(Destination):
    """A folder of numbered checkpoints, with their catalog.

    Attributes:
        is_taken: Whether `take_over` has been called, inside a `held` that has not ended.
    """

    def __init__(self, path: Path, naming: Naming, ranks: Ranks, copy_count: int = 1) -> None:
        super().__init__(path, path, detect_topology(path, ranks, must_write=False))
        self.catalog = Catalog.on_disks(path, naming, self.topology, copy_count)
        self._claim = Claim(path, ranks.broadcast("claim id", folders.new_id()))
        self.claim = self._claim if self.topology.is_first_on_disk else None
        self._holders: set[object] = set()
        self.is_taken = False
        self._has_revoked = self._must_leave_claim = False
        self._at_takeover = Job()  # Stands for a job that is still opening its checkpoint.

    def take_over(self, ranks: Ranks) -> None:
        """Claim the folder, and finish or remove what other jobs have left unfinished. Call it inside `held`."""
        is_used = any(ranks.gather("folder in use", bool(self.claim and folders.children(self.path))))
        if self.claim and is_used:
            self.claim.create()
            self._has_revoked = self.claim.revoke_others()
        elif self.claim:
            self.claim.reserve()
        ranks.barrier("claimed")
        recovery.recover_root(self.path, self.catalog, self.topology, ranks)
        self._at_takeover.enter(self.path, self.catalog.scan(ranks).values())
        self.is_taken = True

    def enter(self, job: Job, ranks: Ranks) -> None:
        """Let a job begin in the folder, which has been taken over."""
        entries = self.catalog.scan(ranks).values()
        require_all_readable(entries)
        job.enter(self.path, entries)
        # Set here and not in `take_over`, so that a job which fails to open its checkpoint lets an older one go on.
        self._must_leave_claim |= self._has_revoked

    @override
    def prepare(self, job: Job, ranks: Ranks) -> None:
        if not job.has_entered(self.path):
            self.take_over(ranks)
            self.enter(job, ranks)

    @override
    def confirm(self, job: Job, name: str, save_id: str | None, ranks: Ranks) -> Mapping[str, Entry]:
        self.require_claim(job, ranks)
        return self.catalog.scan(ranks, again=[name])

    def require_claim(self, job: Job, ranks: Ranks) -> None:
        """Raise `TakenOverError` unless the job holds its claim on every disk, or no other job has started since."""
        # A job has no claim in a folder that was or has been made empty, nor between the saves of a custom loop.
        if not all(ranks.gather("claim held", not self.claim or self.claim.is_held())):
            self._refuse_if_superseded(job, ranks)
            if self.claim:
                self.claim.create()
            self._refuse_if_superseded(job, ranks)  # Another job may have started meanwhile, and not seen the claim.

    @override
    def seems_taken_over(self, job: Job) -> bool:
        with contextlib.suppress(OSError, CheckpointError):
            if not self._claim.is_held():
                job = job if job.has_entered(self.path) else self._at_takeover
                entries = Catalog({"here": self.path}, self.catalog.naming).scan(Ranks())
                return self._claim.has_rival() or job.is_superseded(self.path, entries.values())
        return False

    @override
    def must_keep(self, old: Entry, new: Entry, entries: Mapping[str, Entry], retention: Retention) -> bool:
        if not old.has_weights:
            return old.status in (Status.AMBIGUOUS, Status.CORRUPT)
        displaced = dataclasses.replace(old, name=earlier_name(old.name, "0" * 8), is_protected=False)
        afterwards = {**entries, new.name: new, displaced.name: displaced}
        return displaced.name in decide(History.of(afterwards.values(), new), retention).kept

    def prune(self, newest: str, save_id: str, retention: Retention, pins: Pins, ranks: Ranks) -> None:
        """Apply `retention` to the line that ends at the checkpoint `newest`, this job's save `save_id`."""
        self._has_revoked = self._must_leave_claim = False
        with ranks.together("delete old checkpoints"):
            entries = self.catalog.refresh([newest, earlier_name(newest, save_id)], ranks)
            if retention.keeps_all and not any(entry.is_displaced for entry in entries.values()):
                return
            with pins.of_all_ranks(ranks) as pinned:
                decision = self._decide(entries, newest, retention, ranks).sparing(pinned)
                trash = self._carry_out(decision)
                # After a crash, one disk's trash tells the others to finish this pruning.
                ranks.barrier("in the trash")
            for path in trash:
                folders.remove(path)
            if decision.thin:
                self.catalog.refresh([entry.name for entry in decision.thin], ranks)
        if ranks.is_main and decision.delete:
            logger.info("Deleted %s", listing(entry.name for entry in decision.delete))
        if ranks.is_main and decision.thin:
            logger.info("Deleted the optimizer's state in %s", listing(entry.name for entry in decision.thin))

    def _carry_out(self, decision: Decision) -> list[Path]:
        if not (self.claim and (decision.delete or decision.thin or decision.corrupt)):
            return []
        self.claim.require()
        try:
            return pruning.carry_out(decision, self.path, self.claim.path)
        except FileNotFoundError:
            self.claim.require()
            raise

    def _decide(self, entries: Mapping[str, Entry], newest: str, retention: Retention, ranks: Ranks) -> Decision:
        def decide_now(entries: Mapping[str, Entry]) -> Decision:
            if newest not in entries or not entries[newest].lineage:  # The script has taken it away.
                return Decision({}, [], [], [])
            return decide(History.of(entries.values(), entries[newest]), retention)

        counted = max(retention.limit or 0, retention.keep_resumable or 0)
        watched = heapq.nlargest(min(counted, _WATCHED), entries.values(), key=lambda entry: entry.age_key)
        return pruning.decide_on_proof(self.catalog, ranks, decide_now, {entry.name for entry in watched})

    @override
    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        holder = object()
        self._holders.add(holder)
        try:
            yield
        finally:
            self._holders.discard(holder)
            if not self._holders:
                self.is_taken = False
                # An older job that may be alive must find either this one's claim or a checkpoint of it.
                if self.claim and not self._must_leave_claim:
                    self.claim.remove()

    def _refuse_if_superseded(self, job: Job, ranks: Ranks) -> None:
        has_rival = any(ranks.gather("other claims", bool(self.claim and self.claim.has_rival())))
        if has_rival or job.is_superseded(self.path, self.catalog.scan(ranks).values()):
            raise taken_over(ranks.broadcast("root", self.path))


class SingleFolder(Destination):
    """A folder that holds one checkpoint, which each save replaces. It has no claim, since it may be the user's own.

    Args:
        neighbours: If it is named like one of a series, the catalog of the folder around it. That is only read.
    """

    def __init__(self, path: Path, topology: DiskTopology, neighbours: Catalog | None = None) -> None:
        super().__init__(path, path.parent, topology)
        self._neighbours = neighbours

    @override
    def prepare(self, job: Job, ranks: Ranks) -> None:
        if job.has_entered(self.path):
            self.confirm(job, self.path.name, None, ranks)
        recovery.recover_folder(self.path, self.topology, ranks)
        if not job.has_entered(self.path):
            job.enter(self.path, self._entries(ranks).values())

    @override
    def confirm(self, job: Job, name: str, save_id: str | None, ranks: Ranks) -> Mapping[str, Entry]:
        unfinished = unfinished_saves_of(self.path) if self.topology.is_first_on_disk else []
        others = [temp_dir.path.parent for temp_dir in unfinished if temp_dir.save_id != save_id]
        has_rival = any(ranks.gather("other saves", any(owner.is_in_use(path) is not False for path in others)))
        entries = self._entries(ranks)
        if has_rival or job.is_superseded(self.path, entries.values()):
            raise taken_over(ranks.broadcast("root", self.path))
        return {**self._neighbours.scan(ranks), **entries} if self._neighbours else entries

    @override
    def seems_taken_over(self, job: Job) -> bool:
        return job.is_superseded(self.path, examine({self.path.name: {"here": self.path}}, Ranks()).values())

    @override
    def must_keep(self, old: Entry, new: Entry, entries: Mapping[str, Entry], retention: Retention) -> bool:
        if old.has_weights and old.finite and not new.finite:
            raise CheckpointError(
                "the weights or the optimizer's state are not finite, and would replace a checkpoint in which they "
                "are. That one is untouched. To keep this state too, save it to another folder."
            )
        return False

    def _entries(self, ranks: Ranks) -> dict[str, Entry]:
        entry = examine_one(self.path, self.topology, ranks)
        return {entry.name: entry} if entry else {}
