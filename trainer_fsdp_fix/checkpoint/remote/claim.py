"""`RemoteClaim`: says which job may upload to a store and prune there. The one that has started last does."""

import contextlib
import os

from trainer_fsdp_fix.checkpoint.lifecycle.claim import taken_over
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.storage.folders import HIDDEN_PREFIX, Purpose, new_id
from trainer_fsdp_fix.storage.stores.base import Store

_PATH = f"{HIDDEN_PREFIX}{Purpose.CLAIM.value}"
# A script may well upload through several trainers or accelerators. They are no rivals.
_THIS_PROGRAM = new_id()


class RemoteClaim:
    """One job's claim. Its name is in an object that each new job overwrites. Every rank must make it."""

    def __init__(self, store: Store, ranks: Ranks) -> None:
        self._store = store
        self._name = ranks.broadcast("claim", f"{_THIS_PROGRAM}-{os.getpid()}".encode())
        self._predecessor: bytes | None = None
        self.is_taken = False

    def note_predecessor(self) -> None:
        """Read the claim as the job starts. Any other than that one is a later job's."""
        self._predecessor = self._holder()

    def take(self) -> None:
        """Take the store over, unless this job has. Raises `TakenOverError` if a later job has."""
        holder = self._holder()
        if holder not in (self._name, self._predecessor, None):
            raise taken_over(self._store.location)
        if holder != self._name:
            self._store.replace(_PATH, self._name)
        self._predecessor, self.is_taken = None, True

    def require(self) -> None:
        """Raise `TakenOverError` if another job has taken the store over since `take`."""
        if self._holder() not in (self._name, None):
            raise taken_over(self._store.location)

    def _holder(self) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self._store.read(_PATH)
        return None
