"""Works out what a URL on a command line is: one checkpoint, or a run's folder."""

from typing import Any, NamedTuple

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry
from trainer_fsdp_fix.checkpoint.remote.catalog import RemoteCatalog
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.formats import trainer_state
from trainer_fsdp_fix.formats.filenames import MANIFEST, TRAINER_STATE
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.storage.stores.base import Store
from trainer_fsdp_fix.storage.stores.opening import open_store
from trainer_fsdp_fix.tools.stored_files import StoredFiles, temporary_folder

ONLY_OURS = "Another program's checkpoint is read only from a folder, so download it first."


class StoredCandidate(NamedTuple):
    """What may be a checkpoint: one folder of a store."""

    name: str
    store: Store

    def look_up(self) -> Entry | None:
        """Return the catalog's entry for it as it is now, or `None` if it is gone."""
        return Contents.of(self.store, self.name).entry()

    def trainer_state(self) -> dict[str, Any] | None:
        """Return the content of its `trainer_state.json`, if it has one. Raises if that is damaged."""
        contents = Contents.of(self.store, self.name)
        if contents.summary is None or TRAINER_STATE not in contents.summary.files:
            return None
        with temporary_folder() as folder:
            fault = StoredFiles(self.store, contents, contents.summary).fetch(TRAINER_STATE, folder)
            return None if fault else trainer_state.read(folder / TRAINER_STATE)


class AtUrl(NamedTuple):
    """The checkpoints that a URL leads to. `catalog` is set only if the URL names a run's folder."""

    store: Store
    entries: dict[str, Entry]
    catalog: RemoteCatalog | None = None


def look_at_url(url: str) -> AtUrl:
    """List a URL as a run's folder and, if that finds nothing, as one checkpoint.

    It is done in this order because credentials for a run's folder may not allow a look at the folder around it.

    Raises:
        NoCheckpointError: If the store has answered that nothing of ours is there.
        RemoteError: If it cannot be read.
    """
    catalog = RemoteCatalog(open_store(url))
    if entries := catalog.scan(Ranks()):
        return AtUrl(catalog.store, entries, catalog)
    if catalog.foreign:
        raise NoCheckpointError(f"{url} holds {listing(sorted(catalog.foreign), 3)}, without {MANIFEST}. {ONLY_OURS}")
    parent, name = urls.split(url)
    if name:
        store = open_store(parent)
        contents = Contents.of(store, name)
        if entry := contents.entry():
            return AtUrl(store, {name: entry})
        if contents.objects:
            raise NoCheckpointError(f"{url} has no {MANIFEST}, and no checkpoint directly under it. {ONLY_OURS}")
    raise NoCheckpointError(f"there is no checkpoint at {url}.")
