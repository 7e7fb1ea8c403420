"""`Upload`: puts one checkpoint into a store, so that a kill at any moment leaves nothing that passes for whole.

1. `begin`: an existing checkpoint of that name is copied aside, and then deleted, manifest first. The new receipt is
   written.
2. `send`, for each file: its checksums are computed on the way, and it is completed only if they match.
3. `commit`: a listing shows that each object is still the one that was sent. Their tags go into the receipt. The
   manifest is written last, and only if there is none.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.naming import damaged_name, earlier_name
from trainer_fsdp_fix.checkpoint.catalog.sighting import FILES_ONLY_WE_WRITE
from trainer_fsdp_fix.checkpoint.remote import removal
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, RemoteError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.filenames import ADAPTER_CONFIG, MANIFEST, MODEL_ENTRY_FILES
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.formats.receipt import Receipt
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.storage.checksum import Checksums
from trainer_fsdp_fix.storage.folders import new_id
from trainer_fsdp_fix.storage.stores.base import Store, StoredObject
from trainer_fsdp_fix.storage.threads import for_each

FILES_AT_ONCE = 2
"""How many files a process sends at a time. With the parts of each that are under way, this bounds its memory."""

Tags = Mapping[str, str | None]
"""The tag of each file that has been sent, or `None` if the store has not told it."""


class Upload:
    """The upload of the checkpoint `record` to the folder `name`. One process begins and commits it; any may send.

    Args:
        require_claim: Raises if this job may no longer change the store. It is asked just before each change.
    """

    def __init__(
        self, store: Store, name: str, record: Manifest, require_claim: Callable[[], None] = lambda: None
    ) -> None:
        self._store, self._name, self._record, self._require_claim = store, name, record, require_claim

    def begin(self, sent: Tags | None = None, old: Entry | None = None) -> Tags:
        """Clear the folder and write the receipt. Returns the files `sent` in earlier attempts that are still there.

        `old` is the catalog's entry for the name, which may know of damage that a listing does not show.

        Raises:
            CheckpointError: If files that are not ours are in the way, or the folder may not be replaced.
        """
        contents = Contents.of(self._store, self._name)
        if unknown := self._unknown_files_in_the_way(contents):
            self._set_aside(contents, unknown)
        if contents.has_manifest:
            self._displace(contents, old)
            contents = Contents.of(self._store, self._name)
        kept = {
            path: found.tag
            for path, found in contents.objects.items()
            if path in self._record.files and found.tag and found.tag == (sent or {}).get(path)
        }
        self._require_claim()
        removal.delete_in(self._store, self._name, [path for path in contents.leftovers() if path not in kept])
        self._write_receipt({path: StoredObject(one.digest.size, "") for path, one in self._record.files.items()})
        return kept

    def unchanged_in(self, earlier: str) -> list[str]:
        """Return the files of tensors that the store has already, in the checkpoint `earlier`. They can be copied."""
        contents = Contents.of(self._store, earlier)
        if contents.summary is None or contents.receipt is None or contents.receipt.location != self._store.location:
            return []
        theirs = contents.summary.files
        return [
            path
            for path, (digest, _, _) in self._record.files.items()
            if path.endswith(".safetensors") and path in theirs and theirs[path].digest == digest
            if contents.is_as_uploaded(path)
        ]

    def copy(self, path: str, earlier: str) -> str | None:
        """Have the store copy a file from the checkpoint `earlier`. Returns its tag, or `None` if it has to be sent."""
        self._require_claim()
        return self._store.copy(f"{earlier}/{path}", f"{self._name}/{path}", self._record.files[path].digest.size)

    def send(self, path: str, chunks: Iterator[bytes], advance: Callable[[int], object]) -> str | None:
        """Write one file, and return its tag. Raises `DamagedCheckpointError` if `chunks` are not that file."""
        digest = self._record.files[path].digest

        def checked() -> Iterator[bytes]:
            checksums = Checksums()
            for chunk in chunks:
                checksums.update(chunk)
                yield chunk
                advance(len(chunk))
            if checksums.digest() != digest:
                raise DamagedCheckpointError(f"{path} does not match its checksum")
            self._require_claim()

        return self._store.create(f"{self._name}/{path}", checked(), digest.size)

    def commit(self, sent: Tags) -> None:
        """Write the final receipt and the manifest. Files whose tags differ from `sent` are first read and verified."""
        contents = Contents(self._store.location, self._name, self._store.objects(self._name))
        found = contents.objects
        doubtful = [path for path in self._record.files if path not in found or found[path].tag != sent.get(path)]

        def read_back(path: str) -> None:
            if not contents.matches(self._store, path, self._record.files[path].digest):
                raise RemoteError(
                    f"{self._store.location_of(self._name)}/{path} is not what was sent. Is another program writing "
                    "there?"
                )

        for_each(doubtful, read_back, FILES_AT_ONCE)
        self._require_claim()
        self._write_receipt({path: found[path] for path in self._record.files})
        _write_manifest(self._store, self._name, manifest.encode(self._record))

    def _write_receipt(self, objects: Mapping[str, StoredObject]) -> None:
        receipt = Receipt(self._name, self._record.save_id, self._store.location, objects)
        self._store.replace(receipt.path, receipt.encode())

    def _unknown_files_in_the_way(self, contents: Contents) -> list[str]:
        """Return the remains of a checkpoint of ours that no receipt lists. Raises if the folder may not be changed."""
        if contents.is_protected:
            raise CheckpointError(f"{contents.url} is read-only or a link, and is not overwritten. Move it.")
        # `from_pretrained` would take another model's files instead of ours, or apply another adapter.
        in_the_way = {*self._record.files, *MODEL_ENTRY_FILES, ADAPTER_CONFIG}
        if entry := contents.entry():
            entry.require_known()
        unknown = sorted(in_the_way.intersection(contents.objects).difference(contents.ours()))
        if unknown and (contents.summary or contents.objects.keys().isdisjoint(FILES_ONLY_WE_WRITE)):
            raise CheckpointError(
                f"{contents.url} holds {listing(unknown, 3)}, which this package is not known to have put there, and "
                "so does not overwrite. Move that folder, or give the run a remote of its own."
            )
        return unknown

    def _set_aside(self, contents: Contents, paths: Collection[str]) -> None:
        aside = damaged_name(self._name, new_id())
        _copy_objects(self._store, self._name, aside, {path: contents.objects[path] for path in paths})
        self._require_claim()
        removal.delete_in(self._store, self._name, paths)
        logger.warning("%s has no valid manifest. The files that were in the way are kept in %s.", contents.url, aside)

    def _displace(self, contents: Contents, old: Entry | None) -> None:
        """Copy the existing checkpoint to another name, as it may be the store's only one, and delete its manifest."""
        entry = contents.entry()
        assert entry
        is_damaged = entry.status is Status.CORRUPT
        is_damaged |= old is not None and old.save_id == entry.save_id and old.status is Status.CORRUPT
        aside = (damaged_name if is_damaged else earlier_name)(self._name, entry.save_id or new_id())
        self._require_claim()
        if not Contents.of(self._store, aside).has_manifest:  # An earlier attempt may have made it.
            _duplicate(self._store, contents, aside, with_receipt=not is_damaged)
        if is_damaged:
            logger.warning("%s is damaged. It is kept as %s.", contents.url, aside)
        self._require_claim()
        removal.uncommit(self._store, contents)


def _duplicate(store: Store, contents: Contents, name: str, *, with_receipt: bool) -> None:
    """Copy our objects in a folder to another. Without a receipt, no catalog lists the copy and nothing deletes it."""

    def write_receipt(objects: Mapping[str, StoredObject]) -> None:
        if with_receipt and contents.summary:
            receipt = Receipt(name, contents.summary.save_id, store.location, objects)
            store.replace(receipt.path, receipt.encode())

    write_receipt({path: StoredObject(found.size, "") for path, found in contents.ours().items()})
    write_receipt(_copy_objects(store, contents.name, name, contents.ours()))
    if contents.text is not None:
        _write_manifest(store, name, contents.text)


def _copy_objects(
    store: Store, source: str, target: str, objects: Mapping[str, StoredObject]
) -> dict[str, StoredObject]:
    """Copy some objects from one folder to another, and describe the copies."""
    copies = {}

    def copy(path: str) -> None:
        old, new, size = f"{source}/{path}", f"{target}/{path}", objects[path].size
        tag = store.copy(old, new, size) or store.create(new, store.stream(old, 0, size), size)
        copies[path] = StoredObject(size, tag or "")

    for_each(objects, copy, FILES_AT_ONCE)
    return copies


def _write_manifest(store: Store, name: str, text: bytes) -> None:
    path = f"{name}/{MANIFEST}"
    if store.create_exclusively(path, text):
        return
    with contextlib.suppress(FileNotFoundError):
        if store.read(path) == text:  # The request was repeated, because its answer was lost.
            return
    raise RemoteError(f"another program has written {store.location_of(path)} during the upload.")
