"""Writes, reads and links single files, with checksums and `fsync`."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trainer_fsdp_fix.messages import readable_size
from trainer_fsdp_fix.storage.activity import working_on
from trainer_fsdp_fix.storage.checksum import Checksums, Digest, block_checksum, block_count
from trainer_fsdp_fix.storage.retry import retried

# Bytes in one write. It is large because a background thread waits up to 5 ms for the GIL after each one.
_STEP = 16 << 20
# The threads with which a rank reads a checkpoint. One does not keep an NVMe drive or a network filesystem busy.
READERS = 4


class Stamp(NamedTuple):
    """The parts of a file's status that change when it is written or replaced."""

    inode: int
    size: int
    modified: int


class FileWriter:
    """Writes a new file from front to back, and checksums it on the way.

    An old file at `path` is unlinked, not overwritten, since it may be a hard link into another checkpoint.
    `expected_size` only serves the message about a full disk. With an `offset`, it writes a part of a file that exists
    instead, and the digest is that part's.
    """

    def __init__(self, path: Path, expected_size: int, offset: int | None = None) -> None:
        with working_on("writing", path):
            if offset is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
            self._file = path.open("xb" if offset is None else "r+b", buffering=0)
            self._start = self._file.seek(offset or 0)
        self._path, self._expected_size = path, expected_size
        self._checksums, self._flushed = Checksums(), 0

    def write(self, data: memoryview | bytes) -> None:
        """Append `data` to the file."""
        data = memoryview(data)
        while data:
            try:
                with working_on("writing", self._path):
                    written = self._file.write(data[:_STEP])
            except OSError as error:
                raise self._with_details(error) from error
            self._checksums.update(data[:written])
            data = data[written:]
            if self._checksums.size - self._flushed >= _STEP:
                self._start_flush()

    def finish(self) -> Digest:
        """Flush the file to the disk, close it, and return its digest."""
        try:
            with working_on("syncing", self._path), self._file:
                os.fsync(self._file.fileno())
        except OSError as error:
            raise self._with_details(error) from error
        return self._checksums.digest()

    def close(self) -> None:
        """Close the file without flushing it. Does nothing after `finish`."""
        self._file.close()

    def _start_flush(self) -> None:
        """Have the kernel start writing to the disk now, and drop the pages that it has written from its cache."""
        self._flushed = self._checksums.size
        with working_on("writing", self._path), contextlib.suppress(OSError):
            os.posix_fadvise(self._file.fileno(), self._start, self._flushed, os.POSIX_FADV_DONTNEED)

    def _with_details(self, error: OSError) -> OSError:
        """Return `error` with the file's name in its text and, if the disk is full, the space needed and free."""
        detail = self._path.name
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            needed, free = self._expected_size - self._checksums.size, shutil.disk_usage(self._path.parent).free
            detail += f" needs {readable_size(needed)} more, {readable_size(free)} free"
        return OSError(error.errno, f"{error.strerror} ({detail})")


def write_file(path: Path, data: bytes) -> Digest:
    """Write a whole file, flush it to the disk, and return its digest."""
    with contextlib.closing(FileWriter(path, len(data))) as writer:
        writer.write(data)
        return writer.finish()


def read_into(path: Path, offset: int, buffer: memoryview) -> None:
    """Read the bytes from `offset` on into all of `buffer`. Raises `OSError` if the file is too short."""
    read_into_each(path, [(offset, buffer)])


@retried
def read_into_each(path: Path, parts: Sequence[tuple[int, memoryview]]) -> None:
    """Do what `read_into` does for several offsets and buffers."""
    with working_on("reading", path), path.open("rb", buffering=0) as file:
        for offset, buffer in parts:
            done = 0
            while done < len(buffer):
                count = os.preadv(file.fileno(), [buffer[done:]], offset + done)
                if not count:
                    raise OSError(errno.EIO, "the file ends too early", str(path))
                done += count


def chunks_of(file: Path | BinaryIO, start: int, stop: int) -> Iterator[bytes]:
    """Yield a range of a file's bytes, or as much of it as there is."""
    with file.open("rb") if isinstance(file, Path) else contextlib.nullcontext(file) as opened:
        opened.seek(start)
        while start < stop and (chunk := opened.read(min(_STEP, stop - start))):
            start += len(chunk)
            yield chunk


def sync_and_checksum(path: Path) -> Digest:
    """Flush a file that other code wrote to the disk, and return its digest."""
    sync(path)
    size = path.stat().st_size
    return Digest(size, tuple(block_checksum(path, index, size) for index in range(block_count(size))))


def link_if_intact(source: Path, target: Path, digest: Digest, trusted: Stamp | None = None) -> bool:
    """Hard-link `source` to `target` if it still matches `digest`, and return whether it did.

    On a filesystem without hard links, the file is copied. It is not read if its stamp is `trusted`.
    """
    try:
        if not (trusted and stamp(source) == trusted) and sync_and_checksum(source) != digest:
            return False
    except OSError:
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        with working_on("writing", target):
            shutil.copyfile(source, target)
        sync(target)
    return True


def stamp(path: Path) -> Stamp | None:
    """Return a file's stamp, or `None` if there is no such file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def sync(path: Path) -> None:
    """Flush a file or a folder's entries to the disk."""
    with working_on("syncing", path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network filesystems cannot sync a folder.
                raise
        finally:
            os.close(descriptor)


def walk(folder: Path, *, links: bool = False) -> Iterator[str]:
    """Yield the relative paths of the files under `folder`, sorted. Symbolic links are included only with `links`."""
    for path in sorted(folder.rglob("*")):
        is_included = links if path.is_symlink() else path.is_file()
        if is_included:
            yield path.relative_to(folder).as_posix()
