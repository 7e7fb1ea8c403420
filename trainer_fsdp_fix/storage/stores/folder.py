"""`FolderStore`: a folder as a store, such as one on Lustre or NFS. obstore's own would not sync what it writes."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from typing_extensions import override

from trainer_fsdp_fix.errors import RemoteError
from trainer_fsdp_fix.storage import files, folders
from trainer_fsdp_fix.storage.stores.base import TEMPORARY, UPLOADS, Store, StoredObject


class FolderStore(Store):
    """Writes each file under a temporary name, syncs it, and only then gives it its own."""

    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self._root = root

    @override
    def prepare(self) -> None:
        with self._reporting("create", ""):
            nearest = next(folder for folder in (self._root, *self._root.parents) if folder.exists())
            is_bare = nearest == nearest.parent or not folders.children(nearest)
            if nearest not in (self._root, self._root.parent) and is_bare:
                raise RemoteError(
                    f"there is no folder {self._root.parent}, and {nearest} looks as if a filesystem is not mounted "
                    "there. Mount it, or create that folder."
                )
            self._root.mkdir(parents=True, exist_ok=True)
            files.sync(self._root.parent)

    @override
    def is_protected(self, folder: str) -> bool:
        with self._using("read", folder):
            return folders.is_protected(self._root / folder)

    @override
    def folders(self) -> set[str]:
        with self._using("list", ""):
            return {child.name for child in folders.children(self._root) if child.is_dir()}

    @override
    def objects(self, folder: str) -> dict[str, StoredObject]:
        with self._using("list", folder):
            return dict(_objects_in(self._root / folder))

    @override
    def stream(self, path: str, start: int, stop: int) -> Iterator[bytes]:
        with self._using("read", path):
            yield from files.chunks_of(self._root / path, start, stop)

    @override
    def read(self, path: str) -> bytes:
        with self._using("read", path):
            return (self._root / path).read_bytes()

    @override
    def replace(self, path: str, data: bytes) -> None:
        with self._written(path, iter([data]), len(data)) as temporary, self._using("write", path):
            os.replace(temporary, self._with_parents(path))
            files.sync((self._root / path).parent)

    @override
    def create(self, path: str, chunks: Iterator[bytes], size: int) -> str | None:
        with self._written(path, chunks, size) as temporary, self._using("write", path):
            target = self._with_parents(path)
            if os.path.lexists(target):
                return None
            try:
                os.link(temporary, target)  # Unlike a rename, it cannot overwrite.
            except FileExistsError:
                return None
            except OSError:  # The filesystem has no hard links.
                os.rename(temporary, target)
            files.sync(target.parent)
            return _describe(target.stat()).tag

    @override
    def create_exclusively(self, path: str, data: bytes) -> bool:
        return self.create(path, iter([data]), len(data)) is not None

    @override
    def copy(self, source: str, target: str, size: int) -> str | None:
        with self._using("write", target):
            link = self._with_parents(target)
            try:
                os.link(self._root / source, link)
            except OSError:
                return None
            files.sync(link.parent)
            return _describe(link.stat()).tag

    @override
    def delete(self, paths: Collection[str]) -> None:
        for path in paths:
            with self._using("delete", path):
                (self._root / path).unlink(missing_ok=True)
        parents = {parent for path in paths for parent in Path(path).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            with self._using("delete", str(parent)), contextlib.suppress(FileNotFoundError):
                files.sync(self._root / parent)
            if parent.name != UPLOADS:  # Another rank may be about to write there.
                with contextlib.suppress(OSError):
                    (self._root / parent).rmdir()

    @contextlib.contextmanager
    def _written(self, path: str, chunks: Iterator[bytes], size: int) -> Iterator[Path]:
        """Yield a temporary file with the bytes for `path`. An error from `chunks` is raised unchanged."""
        with self._using("write", path):
            temporary = self._with_parents(f"{UPLOADS}/{folders.new_id()}{TEMPORARY}")
            writer = files.FileWriter(temporary, size)
        try:
            for chunk in chunks:
                with self._reporting("write", path):
                    writer.write(chunk)
            with self._reporting("write", path):
                writer.finish()
            yield temporary
        finally:
            writer.close()
            folders.remove(temporary)

    def _with_parents(self, path: str) -> Path:
        """Make the folders between the root and an object, durably, and return the object's path."""
        for parent in reversed(Path(path).parents[:-1]):
            with contextlib.suppress(FileExistsError):
                (self._root / parent).mkdir()
                files.sync((self._root / parent).parent)
        return self._root / path

    @contextlib.contextmanager
    def _using(self, verb: str, path: str) -> Iterator[None]:
        """Do as `_reporting`, but first check that the root exists, so that an unmounted folder does not look empty."""
        with self._reporting(verb, path):
            if not self._root.is_dir():
                raise RemoteError(f"there is no folder {self._root}. Check the path, and that it is mounted.")
            yield

    @contextlib.contextmanager
    def _reporting(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if verb == "read" and isinstance(error, FileNotFoundError):
                raise
            raise RemoteError(f"cannot {verb} {self._root / path}: {error.strerror}.") from error


def _objects_in(folder: Path, prefix: str = "") -> Iterator[tuple[str, StoredObject]]:
    for child in folders.children(folder):
        if child.is_dir(follow_symlinks=False):
            yield from _objects_in(Path(child), f"{prefix}{child.name}/")
        else:
            with contextlib.suppress(FileNotFoundError):
                yield prefix + child.name, _describe(child.stat())


def _describe(status: os.stat_result) -> StoredObject:
    return StoredObject(status.st_size, str(status.st_mtime_ns))
