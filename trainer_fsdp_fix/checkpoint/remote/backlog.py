"""`Backlog`: the checkpoints that wait for their upload, and the sending of the next one."""

import dataclasses
import time

from trainer_fsdp_fix.checkpoint.lifecycle.pins import Pins
from trainer_fsdp_fix.checkpoint.remote import pruning
from trainer_fsdp_fix.checkpoint.remote.catalog import RemoteCatalog
from trainer_fsdp_fix.checkpoint.remote.claim import RemoteClaim
from trainer_fsdp_fix.checkpoint.remote.lag import Lag
from trainer_fsdp_fix.checkpoint.remote.local_checkpoint import LocalCheckpoint
from trainer_fsdp_fix.checkpoint.remote.renewal import Renewal
from trainer_fsdp_fix.checkpoint.remote.schedule import Schedule, is_uploaded, schedule
from trainer_fsdp_fix.checkpoint.save.log import SaveLog
from trainer_fsdp_fix.distributed.long_work import Meter, run_on_main
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, RemoteError, TakenOverError
from trainer_fsdp_fix.messages import listing, logger, readable_size

# After this many failed attempts to upload one checkpoint, the others are tried first.
_ATTEMPTS_IN_A_TURN = 3


@dataclasses.dataclass
class Sending:
    """An upload that is under way."""

    checkpoint: LocalCheckpoint
    meter: Meter


class Backlog:
    """The queue of checkpoints to upload, which is the same on every rank.

    Every rank must call each method, from its upload thread. Only rank 0 lists the store.

    Attributes:
        sending: The upload that is under way. Other threads may read it.
        failure: Why a checkpoint that the store needs cannot be uploaded, although the store works.
    """

    def __init__(self, catalog: RemoteCatalog, claim: RemoteClaim, lag: Lag, pins: Pins, ranks: Ranks) -> None:
        self.sending: Sending | None = None
        self.failure: CheckpointError | None = None
        self.log = SaveLog()
        self._catalog, self._claim, self._lag, self._pins, self._ranks = catalog, claim, lag, pins, ranks
        self._renewal = Renewal(catalog, claim)
        self._waiting: dict[str, LocalCheckpoint] = {}
        self._failed: dict[str, CheckpointError] = {}
        self._newest: LocalCheckpoint | None = None
        self._newest_uploaded: LocalCheckpoint | None = None
        self._has_just_sent_newest = self._is_untidy = False

    def add(self, checkpoint: LocalCheckpoint) -> None:
        """Queue a checkpoint that is newer than all before it. It replaces a queued one with the same name."""
        self._newest = self._waiting[checkpoint.entry.name] = checkpoint
        self._failed.pop(checkpoint.entry.name, None)

    def forget_failures(self) -> None:
        """Give the checkpoints that could not be uploaded another try."""
        self._failed.clear()

    def send_next(self, *, is_awaited: bool, is_stopping: bool) -> bool:
        """Deal with the most urgent checkpoint, and return whether there was one. Raises if the store fails.

        Args:
            is_awaited: Whether training has ended, so that the newest goes before any milestone.
            is_stopping: Whether the job stops early. Checkpoints that only the limit would keep are then skipped.
        """
        self.failure = None
        if not self._waiting:
            return False
        with self._ranks.together(f"upload to {self._catalog.store.location}"):
            arrived, order = run_on_main(self._ranks, lambda: self._plan(is_awaited or not self._has_just_sent_newest))
        if arrived:  # An earlier attempt was committed, but the store's response was lost.
            self._note_arrival(self._waiting[arrived[0]], 0.0)
            return True
        if is_stopping and order.spare and self._ranks.is_main:
            left_out = listing(entry.name for entry in order.spare)
            logger.warning("The job is stopping, so %s stay on its disks only. A later checkpoint goes.", left_out)
        names = [entry.name for entry in (order.needed if is_stopping else order.needed + order.spare)]
        self._waiting = {name: self._waiting[name] for name in names}
        self._failed = {name: error for name, error in self._failed.items() if name in names}
        if candidates := [self._waiting[name] for name in names if name not in self._failed]:
            checkpoint = min(candidates, key=lambda one: one.refusals // _ATTEMPTS_IN_A_TURN)
            if self._ranks.broadcast("leftovers", bool(self._catalog.untidy.difference(names))):
                self._tidy(self._newest_uploaded)  # If the store is full, deleting the leftovers may make room.
            with self._pins.holding(checkpoint.entry.name):
                self._send(checkpoint)
            return True
        self.failure = next((self._failed[entry.name] for entry in order.needed), None)
        return False

    def tidy_if_needed(self) -> None:
        """Prune and sweep, if that has failed before or an earlier job has left something."""
        is_untidy = self._is_untidy or (self._claim.is_taken and bool(self._catalog.untidy))
        if self._ranks.broadcast("untidy", is_untidy):
            self._tidy(self._newest_uploaded)

    def _plan(self, newest_first: bool) -> tuple[list[str], Schedule]:
        """Return the waiting checkpoints that the store has already, and the order of all."""
        assert self._newest
        waiting = [checkpoint.entry for checkpoint in self._waiting.values()]
        self._claim.take(max(entry.lineage.generation if entry.lineage else 0 for entry in waiting))
        uploaded = self._catalog.scan(Ranks(), again=[name for name, one in self._waiting.items() if one.sent])
        self._renewal.renew(entry for entry in uploaded.values() if entry.name in self._waiting)
        uploaded = dict(self._catalog.known)
        arrived = [entry.name for entry in waiting if is_uploaded(entry, uploaded.get(entry.name))]
        newest, retention = self._newest.entry, self._newest.retention
        return arrived, schedule(waiting, uploaded.values(), newest, retention, newest_first=newest_first)

    def _send(self, checkpoint: LocalCheckpoint) -> None:
        name, began, ranks = checkpoint.entry.name, time.perf_counter(), self._ranks
        is_newest = checkpoint is self._newest
        try:
            with ranks.together(f"upload {name}"):
                if checkpoint.is_gone(ranks):
                    if is_newest:
                        raise CheckpointError(f"{checkpoint.folder} has been deleted or replaced.")
                    del self._waiting[name]
                    return
            self.sending = Sending(checkpoint, Meter())
            checkpoint.upload(self._catalog, self._claim, self.sending.meter, ranks)
        except (RemoteError, TakenOverError):
            checkpoint.refusals += 1
            raise
        except CheckpointError as error:
            if not ranks.in_contact:
                raise
            self._failed[name] = error
            if not checkpoint.is_gone(ranks) and ranks.is_main:  # Otherwise a later save has come in between.
                logger.error("%s", error)
            return
        finally:
            self.sending = None
        self._has_just_sent_newest = is_newest
        self._note_arrival(checkpoint, time.perf_counter() - began)

    def _note_arrival(self, checkpoint: LocalCheckpoint, seconds: float) -> None:
        entry, before = checkpoint.entry, self._newest_uploaded
        del self._waiting[entry.name]
        behind = self._lag.note_upload(entry, seconds)
        if self._ranks.is_main:
            line = f"Uploaded {self._catalog.store.location_of(entry.name)} ({readable_size(checkpoint.size)})"
            lag = f"; later saves that are not there yet: {behind}" if behind else ""
            self.log.add_line(f"{line} in {seconds:.2f} s{lag}", "uploads")
        # A job that has rolled back prunes nothing before a save of its own has arrived.
        if checkpoint.is_own and (before is None or before.entry.age_key < entry.age_key):
            self._newest_uploaded = checkpoint
        self._tidy(checkpoint if checkpoint.retention is None else self._newest_uploaded)

    def _tidy(self, newest: LocalCheckpoint | None) -> None:
        def tidy() -> None:
            self._catalog.scan(Ranks())
            if newest:
                pruning.prune(self._catalog, self._claim, newest.entry, newest.retention)
                if self._renewal.renew(self._catalog.known.values()):  # Changed tags show only once pruning has looked.
                    pruning.prune(self._catalog, self._claim, newest.entry, newest.retention)
            pruning.sweep(self._catalog, self._claim, sparing=self._waiting.keys() - self._failed.keys())

        try:
            with self._ranks.together(f"delete old checkpoints in {self._catalog.store.location}"):
                run_on_main(self._ranks, tidy)
            self._is_untidy = False
        except TakenOverError:
            raise
        except CheckpointError as error:
            if not self._ranks.in_contact:
                raise
            if self._ranks.is_main and not self._is_untidy:
                logger.warning("%s Nothing is lost, and it is tried again after each upload.", error)
            self._is_untidy = True
