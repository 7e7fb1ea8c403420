"""Finds the checkpoint that a URL names."""

from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming, is_earlier_name_of
from trainer_fsdp_fix.checkpoint.catalog.sighting import number_in
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.checkpoint.remote.download import fetch
from trainer_fsdp_fix.distributed.long_work import run_on_main
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.storage.stores.base import Store
from trainer_fsdp_fix.storage.stores.opening import open_store


class CheckpointAtUrl(NamedTuple):
    """A checkpoint in any store, and its step if it has one."""

    store: Store
    entry: Entry
    step: int

    @classmethod
    def find(cls, url: str, ranks: Ranks) -> "CheckpointAtUrl":
        """Look a URL up, or raise `NoCheckpointError`. Every rank must call it, and rank 0's URL counts."""
        with ranks.together("find the checkpoint"):
            location = urls.location_of(ranks.broadcast("URL", url))
            parent, name = urls.split(location)
            store = open_store(parent, ranks.timeout)
            return cls(store, *run_on_main(ranks, lambda: _look_up(store, name, location, ranks.timeout)))

    def fetch_into(self, root: Path, ranks: Ranks, copy_count: int) -> Path:
        """Download it as one of the checkpoints in `root`, and return its folder. Every rank must call it."""
        name = self.entry.name
        folder = root / (name if Naming.of(name) else f"{Naming.STEPS.value}{self.step}")
        fetch(self.store, self.entry, folder, ranks, copy_count)
        return folder


def _look_up(store: Store, name: str, location: str, timeout: float) -> tuple[Entry, int]:
    contents = Contents.of(store, name) if name else None
    if contents and contents.has_manifest and (entry := contents.entry()):
        return entry, contents.summary.info.get("step", 0) if contents.summary else 0
    advice = "Check the URL."
    if inside := sorted(filter(Naming.of, open_store(location, timeout).folders()), key=number_in, reverse=True):
        advice = f"It holds {listing(inside, 3)}. Name one of those, or give this URL as the setting remote."
    elif displaced := [other for other in store.folders() if is_earlier_name_of(other, name)]:
        advice = f"A job has begun to replace it. What was there is now {store.location_of(displaced[0])}."
    raise NoCheckpointError(f"there is no checkpoint at {location}: it has no {MANIFEST}. {advice}")
