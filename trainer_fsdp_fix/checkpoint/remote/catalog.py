"""`RemoteCatalog`: the catalog of the checkpoints in a store."""

import threading
from collections.abc import Collection, Mapping

from typing_extensions import override

from trainer_fsdp_fix.checkpoint.catalog.catalog import Catalog
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.receipt import checkpoint_of
from trainer_fsdp_fix.storage.stores.base import UPLOADS, Store
from trainer_fsdp_fix.storage.threads import for_each

_LOOKS_AT_ONCE = 8


class RemoteCatalog(Catalog):
    """Lists the folders that have a numbered name or a receipt. One process uses it, and gives it `Ranks()`.

    If the store cannot be read, each method raises `RemoteError`. Threads may share the catalog.

    Attributes:
        known: The entries as of the last scan or refresh. Reading them never waits for the store.
        untidy: The names that had leftovers of an unfinished upload or deletion when they were last examined.
        foreign: The numbered folders in which nothing was ours.
    """

    def __init__(self, store: Store) -> None:
        super().__init__({}, Naming.STEPS)
        self.store = store
        self.known: Mapping[str, Entry] = {}
        self.untidy: set[str] = set()
        self.foreign: set[str] = set()
        self._lock = threading.RLock()

    @override
    def scan(self, ranks: Ranks, again: Collection[str] = ()) -> dict[str, Entry]:
        with self._lock:
            return super().scan(ranks, {*again, *self.untidy})

    @override
    def refresh(self, names: Collection[str], ranks: Ranks) -> dict[str, Entry]:
        with self._lock:
            self.known = super().refresh(names, ranks)
            return dict(self.known)

    @override
    def note_corrupt(self, name: str, problem: str) -> None:
        with self._lock:
            if name in self._entries:
                super().note_corrupt(name, problem)
                self.known = dict(self._entries)

    @override
    def _list(self) -> set[tuple[str, str, int]]:
        """Each upload rewrites its receipt, so a receipt's tag shows that a folder has been replaced."""
        listed = {("", name, 0) for name in self.store.folders() if Naming.of(name)}
        for filename, found in self.store.objects(UPLOADS).items():
            if name := checkpoint_of(filename):
                listed.add((filename, name, hash(found)))
        return listed

    @override
    def _examine(self, names: Collection[str], ranks: Ranks) -> dict[str, Entry]:
        uploads, entries = self.store.objects(UPLOADS), {}

        def examine(name: str) -> None:
            contents = Contents.of(self.store, name, uploads)
            self.untidy.discard(name)
            self.foreign.discard(name)
            if contents.needs_sweep:
                self.untidy.add(name)
            if entry := contents.entry():
                entries[name] = entry
            elif contents.objects:
                self.foreign.add(name)

        for_each(names, examine, _LOOKS_AT_ONCE)
        return entries
