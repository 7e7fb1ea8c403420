"""Durable, checksummed files."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.messages import readable_size
from trainer_fsdp_fix.storage.checksum import BLOCK, Checksums, Digest, block_checksum

# Each step takes the GIL again, which costs a background thread up to 5 ms while training runs Python code.
_STEP = 16 << 20


class Stamp(NamedTuple):
    """Changes when a file is written or replaced."""

    inode: int
    size: int
    modified: int


class FileWriter:
    """Writes a new file from front to back, and checksums it on the way."""

    def __init__(self, path: Path, expected_size: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        self._path, self._expected_size = path, expected_size
        self._file = path.open("xb", buffering=0)
        self._checksums, self._flushed = Checksums(), 0

    def write(self, data: memoryview | bytes) -> None:
        data = memoryview(data)
        while data:
            try:
                written = self._file.write(data[:_STEP])
            except OSError as error:
                raise self._explained(error) from error
            self._checksums.update(data[:written])
            data = data[written:]
            if self._checksums.size - self._flushed >= _STEP:
                self._start_flush()

    def finish(self) -> Digest:
        """Make the file durable and close it."""
        try:
            with self._file:
                os.fsync(self._file.fileno())
        except OSError as error:
            raise self._explained(error) from error
        return self._checksums.digest()

    def close(self) -> None:
        self._file.close()

    def _start_flush(self) -> None:
        """Let the disk work while more is being written. Pages that it has finished with leave the cache."""
        self._flushed = self._checksums.size
        with contextlib.suppress(OSError):
            os.posix_fadvise(self._file.fileno(), 0, self._flushed, os.POSIX_FADV_DONTNEED)

    def _explained(self, error: OSError) -> OSError:
        detail = self._path.name
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            needed, free = self._expected_size - self._checksums.size, shutil.disk_usage(self._path.parent).free
            detail += f" needs {readable_size(needed)} more, {readable_size(free)} free"
        return OSError(error.errno, f"{error.strerror} ({detail})")


def write_file(path: Path, data: bytes) -> Digest:
    writer = FileWriter(path, len(data))
    try:
        writer.write(data)
        return writer.finish()
    finally:
        writer.close()


def read_into(path: Path, offset: int, buffer: memoryview) -> None:
    """Fill `buffer` from `offset` on."""
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while buffer:
            count = file.readinto(buffer)
            if not count:
                raise OSError(errno.EIO, "the file ends too early", str(path))
            buffer = buffer[count:]


def sync_and_checksum(path: Path) -> Digest:
    """Checksum a file that other code wrote, and make it durable."""
    sync(path)
    size = path.stat().st_size
    return Digest(size, tuple(block_checksum(path, index, size) for index in range(-(-size // BLOCK))))


def link_if_intact(source: Path, target: Path, digest: Digest) -> bool:
    """Give a file a second name, or copy it where that is not possible. Damage is not handed on."""
    try:
        if sync_and_checksum(source) != digest:
            return False
    except OSError:
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)
    return True


def stamp(path: Path) -> Stamp | None:
    """`None` if the file is absent."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def sync(path: Path) -> None:
    """Flush a file or a folder's entries to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network filesystems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def walk(folder: Path, *, links: bool = False) -> Iterator[str]:
    """The relative paths of the files under `folder`, in a fixed order."""
    for path in sorted(folder.rglob("*")):
        if links if path.is_symlink() else path.is_file():
            yield path.relative_to(folder).as_posix()
