"""`Contents`: what a store has under one checkpoint's name, and which of those objects are ours."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.sighting import Sighting, merge, number_in
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, NewerFormatError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.formats.manifest import Manifest, Summary
from trainer_fsdp_fix.formats.receipt import Receipt, checkpoint_of
from trainer_fsdp_fix.storage.checksum import Digest, digest_of
from trainer_fsdp_fix.storage.stores.base import UPLOADS, Store, StoredObject


@dataclass(frozen=True)
class Contents:
    """What one folder of a store held when it was listed.

    Attributes:
        location: The store's URL or path.
        objects: All objects in the folder, by their paths in it.
        receipts: The receipts of the uploads to this name whose objects may still be there.
        text: The manifest's bytes, if there is one.
        summary: The manifest's summary, if it is valid.
        refusal: The error from reading the manifest, if it is not valid.
    """

    location: str
    name: str
    objects: Mapping[str, StoredObject]
    receipts: Sequence[Receipt] = ()
    text: bytes | None = None
    summary: Summary | None = None
    refusal: CheckpointError | None = None
    is_protected: bool = False

    @classmethod
    def of(cls, store: Store, name: str, uploads: Mapping[str, StoredObject] | None = None) -> "Contents":
        """Look at a folder. `uploads` is a listing of the store's receipts, if the caller has just made one."""
        objects = store.objects(name)
        receipts = _read_receipts(store, name, store.objects(UPLOADS) if uploads is None else uploads)
        contents = cls(store.location, name, objects, receipts, is_protected=bool(objects) and store.is_protected(name))
        if MANIFEST not in objects:
            return contents
        text = None
        try:
            manifest.refuse_oversized(objects[MANIFEST].size)
            text = store.read(f"{name}/{MANIFEST}")
            return dataclasses.replace(contents, text=text, summary=manifest.decode_summary(text))
        except FileNotFoundError:  # It is being deleted.
            return contents
        except (DamagedCheckpointError, NewerFormatError) as error:
            return dataclasses.replace(contents, text=text, refusal=contents._about_manifest(error))

    @property
    def url(self) -> str:
        """The folder's URL or path."""
        return f"{self.location}/{self.name}"

    @property
    def has_manifest(self) -> bool:
        """Whether an upload has been committed here, even if its manifest is no longer valid."""
        return bool(self.summary or self.refusal)

    @property
    def receipt(self) -> Receipt | None:
        """The receipt of the save whose manifest is here."""
        return next((one for one in self.receipts if self.summary and one.save_id == self.summary.save_id), None)

    def manifest(self) -> Manifest:
        """Parse all of the manifest, which must be there."""
        if self.refusal:
            raise self.refusal
        assert self.text is not None
        try:
            return manifest.decode(self.text)
        except DamagedCheckpointError as error:
            raise self._about_manifest(error) from None

    def entry(self) -> Entry | None:
        """Return what the catalog is to say, or `None` if nothing of ours is here. No file is read for it.

        A file that has been overwritten since the upload counts as changed, so a mixture never passes for whole.
        """
        if self.refusal:
            status = Status.NEWER if isinstance(self.refusal, NewerFormatError) else Status.CORRUPT
            return merge(self.name, [Sighting(self.url, status, str(self.refusal), is_protected=self.is_protected)])
        if self.summary is None:
            problem = f"{self.url} is an unfinished upload or deletion: it has no {MANIFEST}"
            return Entry(self.name, number_in(self.name), Status.INCOMPLETE, problem) if self.receipts else None
        listed = frozenset(self.summary.files)
        good, missing = frozenset(filter(self.is_as_uploaded, listed)), listed.difference(self.objects)
        brief = dataclasses.replace(self.summary, files={})
        sighting = Sighting(self.url, None, "", brief, good, listed - good - missing, missing, self.is_protected)
        return merge(self.name, [sighting])

    def is_as_uploaded(self, path: str) -> bool:
        """Return whether a file of the manifest has its size, and its tag if there is a receipt."""
        assert self.summary
        found, receipt = self.objects.get(path), self.receipt
        if found is None or found.size != self.summary.files[path].digest.size:
            return False
        return receipt is None or receipt.describes(path, found, self.location)

    def matches(self, store: Store, path: str, digest: Digest) -> bool:
        """Return whether an object is here and has these checksums, by reading it."""
        if path in self.objects and self.objects[path].size == digest.size:
            with contextlib.suppress(FileNotFoundError):
                return digest_of(store.stream(f"{self.name}/{path}", 0, digest.size)) == digest
        return False

    def ours(self) -> dict[str, StoredObject]:
        """Return the objects that the manifest or a receipt shows to be ours, apart from the manifest itself."""
        listed = self.summary.files if self.summary else {}
        return {
            path: found
            for path, found in self.objects.items()
            if path in listed or any(receipt.describes(path, found, self.location) for receipt in self.receipts)
        }

    @property
    def needs_sweep(self) -> bool:
        """Whether something of ours can be deleted here.

        The receipt of an interrupted upload has sizes but no tags. If the folder has foreign objects too, a matching
        size does not prove that an object is ours, so nothing is deleted.
        """
        is_unproven = any(not found.tag for receipt in self.receipts for found in receipt.objects.values())
        if is_unproven and self.summary is None and len(self.ours()) < len(self.objects):
            return False
        return bool(self.leftovers() or self.stale_receipts())

    def leftovers(self) -> list[str]:
        """Return the objects of ours that are known to belong to no checkpoint."""
        if self.refusal or self.is_protected:
            return []
        return [path for path in self.ours() if not (self.summary and path in self.summary.files)]

    def stale_receipts(self) -> list[Receipt]:
        """Return the receipts that are needed no more once the leftovers are gone."""
        if self.refusal or self.is_protected:
            return []
        return [receipt for receipt in self.receipts if receipt is not self.receipt]

    def _about_manifest(self, error: CheckpointError) -> CheckpointError:
        return type(error)(f"{self.url}/{MANIFEST} is refused: {error}")


def _read_receipts(store: Store, name: str, uploads: Mapping[str, StoredObject]) -> list[Receipt]:
    receipts = []
    for filename, found in uploads.items():
        if checkpoint_of(filename) == name and found.size <= manifest.MAX_BYTES:
            with contextlib.suppress(FileNotFoundError):
                receipts.append(Receipt.decode(filename, store.read(f"{UPLOADS}/{filename}")))
    return [receipt for receipt in receipts if receipt]
