"""`RemoteClaim`: says which job may upload to a store and prune there. The one that has started last does."""

import contextlib
import os
import re
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.lifecycle.claim import taken_over
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.storage.folders import HIDDEN_PREFIX, Purpose, new_id
from trainer_fsdp_fix.storage.stores.base import Store

_PATH = f"{HIDDEN_PREFIX}{Purpose.CLAIM.value}"
# A script may well upload through several trainers or accelerators. All of them share one claim.
_THIS_PROGRAM = new_id()


class _Holder(NamedTuple):
    name: bytes | None
    generation: int


class RemoteClaim:
    """One job's claim. Its name is in an object that each new job overwrites. Every rank must make it.

    The object also has the generation of that job's lineage. So a later job is ordered after its saves, even after
    those that were never uploaded and lie on nodes that come back one day.

    Attributes:
        generation: On rank 0, the minimum generation for the lineage of this job's saves.
    """

    def __init__(self, store: Store, ranks: Ranks) -> None:
        self._store = store
        self._name = ranks.broadcast("claim", f"{_THIS_PROGRAM}-{os.getpid()}".encode())
        self._predecessor: bytes | None = None
        self.generation, self.is_taken = 0, False

    def note_predecessor(self) -> None:
        """Record who holds the claim as this job starts. Any other holder that appears afterwards is a later job."""
        holder = self._holder()
        self._predecessor, self.generation = holder.name, holder.generation + 1

    def take(self, generation: int = 0) -> None:
        """Take the store over for saves up to `generation`. Raises `TakenOverError` if a later job has it."""
        holder, generation = self._holder(), max(generation, self.generation)
        if holder.name not in (self._name, self._predecessor, None):
            raise taken_over(self._store.location)
        if holder.name != self._name or holder.generation < generation:
            self._store.replace(_PATH, b"%d %s" % (max(generation, holder.generation), self._name))
        self._predecessor, self.is_taken = None, True

    def require(self) -> None:
        """Raise `TakenOverError` if another job has taken the store over since `take`."""
        if self._holder().name not in (self._name, None):
            raise taken_over(self._store.location)

    def _holder(self) -> _Holder:
        with contextlib.suppress(FileNotFoundError):
            text = self._store.read(_PATH)
            match = re.fullmatch(rb"(\d{1,12}) (.+)", text)
            return _Holder(match[2], int(match[1])) if match else _Holder(text, 0)
        return _Holder(None, 0)
