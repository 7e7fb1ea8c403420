"""`StoredFiles`: compares the objects of a checkpoint in a store with its manifest, and downloads them."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.checkpoint.remote.download import download
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats.manifest import Summary
from trainer_fsdp_fix.messages import readable_size
from trainer_fsdp_fix.storage.checksum import digest_of
from trainer_fsdp_fix.storage.stores.base import Store

Advance = Callable[[int], object]
"""A progress callback. It takes the number of bytes that have been moved since the last call."""


class StoredFiles:
    """The files that `record` lists, in the folder that `contents` has looked at.

    Each method returns a sentence on what is wrong with a file, or `None`. It raises `RemoteError` if the store cannot
    be read, for that says nothing about the file.
    """

    def __init__(self, store: Store, contents: Contents, record: Summary) -> None:
        self._store, self._contents, self._record = store, contents, record

    def look_at(self, path: str) -> str | None:
        """Judge a file by the listing alone."""
        if fault := self._check_size(path):
            return fault
        if not self._contents.is_as_uploaded(path):
            return f"{self._url_of(path)} has been overwritten since its upload."
        return None

    def read(self, path: str, advance: Advance) -> str | None:
        """Judge a file by its checksums, and keep none of it."""
        if fault := self._check_size(path):
            return fault
        digest = self._record.files[path].digest
        try:
            found = digest_of(self._store.stream(f"{self._contents.name}/{path}", 0, digest.size), advance)
        except FileNotFoundError:
            return f"{self._url_of(path)} is missing."
        return None if found == digest else f"{self._url_of(path)} does not match its checksum."

    def fetch(self, path: str, folder: Path, advance: Advance = lambda _: None) -> str | None:
        """Judge a file by its checksums, and leave it in `folder` if it is good."""
        if fault := self._check_size(path):
            return fault
        digest = self._record.files[path].digest
        try:
            download(self._store, self._contents.name, {path: digest}, folder, advance)
        except DamagedCheckpointError as error:
            (folder / path).unlink()
            return str(error)
        except OSError as error:
            raise CheckpointError(
                f"cannot write {folder / path} ({readable_size(digest.size)}): {error.strerror}."
            ) from error
        return None

    def _check_size(self, path: str) -> str | None:
        found, size = self._contents.objects.get(path), self._record.files[path].digest.size
        if found is None:
            return f"{self._url_of(path)} is missing."
        if found.size != size:
            return f"{self._url_of(path)} has {found.size} bytes instead of {size}."
        return None

    def _url_of(self, path: str) -> str:
        return f"{self._contents.url}/{path}"


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a folder under `TMPDIR` for downloads. After Ctrl-C, threads may still be writing as it is deleted."""
    with tempfile.TemporaryDirectory(prefix="fsdp_safe-", ignore_cleanup_errors=True) as name:
        yield Path(name)
