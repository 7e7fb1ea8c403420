"""Distinguishes a damaged checkpoint in a store from one whose objects have new tags but the same content.

`touch`, which users run against a scratch filesystem's purge, changes a tag. So does encrypting a bucket anew.
"""

from collections.abc import Iterable

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.remote.catalog import RemoteCatalog
from trainer_fsdp_fix.checkpoint.remote.claim import RemoteClaim
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.receipt import Receipt


class Renewal:
    """Reads back objects whose tags have changed, and records the tags if the checksums match. One process uses it."""

    def __init__(self, catalog: RemoteCatalog, claim: RemoteClaim) -> None:
        self._catalog, self._claim = catalog, claim
        self._damaged: set[str] = set()  # By save id. They are not read again.

    def renew(self, entries: Iterable[Entry]) -> bool:
        """Give a new receipt to those of some entries that only seem damaged. Returns whether there were any."""
        has_renewed = False
        for entry in list(entries):
            if entry.status is Status.CORRUPT and entry.save_id and entry.save_id not in self._damaged:
                if self._renew(Contents.of(self._catalog.store, entry.name)):
                    self._catalog.refresh([entry.name], Ranks())
                    has_renewed = True
                else:
                    self._damaged.add(entry.save_id)
        return has_renewed

    def _renew(self, contents: Contents) -> bool:
        store, summary = self._catalog.store, contents.summary
        if summary is None or not summary.files.keys() <= contents.objects.keys():
            return False
        changed = [path for path in summary.files if not contents.is_as_uploaded(path)]
        if not (changed and all(contents.matches(store, path, summary.files[path].digest) for path in changed)):
            return False
        objects = {path: contents.objects[path] for path in summary.files}
        receipt = Receipt(contents.name, summary.save_id, store.location, objects)
        self._claim.require()
        store.replace(receipt.path, receipt.encode())
        return True
