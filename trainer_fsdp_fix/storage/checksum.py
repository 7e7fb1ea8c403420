"""Checksums of files, one for each block."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import xxhash

from trainer_fsdp_fix.storage.activity import working_on

# One checksum for each block, so that several ranks can check one large file. Part of the format.
BLOCK = 64 << 20

# Small enough to stay in the processor's cache between the read and the checksum.
_READ_STEP = 1 << 20


class Digest(NamedTuple):
    """A file's size, and the XXH3-64 of each of its blocks."""

    size: int
    checksums: tuple[str, ...]


class Checksums:
    """Computes the digest of a stream of bytes that arrives in parts of any length."""

    def __init__(self) -> None:
        self.size = 0
        self._hash = xxhash.xxh3_64()
        self._whole_blocks: list[str] = []

    def update(self, data: memoryview | bytes) -> None:
        """Append `data` to the stream."""
        data = memoryview(data)
        while data:
            step = data[: BLOCK - self.size % BLOCK]
            self._hash.update(step)
            self.size += len(step)
            data = data[len(step) :]
            if self.size % BLOCK == 0:
                self._whole_blocks.append(self._hash.hexdigest())
                self._hash.reset()

    def digest(self) -> Digest:
        """Return the digest of the bytes so far."""
        checksums = list(self._whole_blocks)
        if self.size % BLOCK:
            checksums.append(self._hash.hexdigest())
        return Digest(self.size, tuple(checksums))


def digest_of(chunks: Iterable[bytes], advance: Callable[[int], object] = lambda _: None) -> Digest:
    """Return the digest of a stream. `advance` is told the length of each chunk."""
    checksums = Checksums()
    for chunk in chunks:
        checksums.update(chunk)
        advance(len(chunk))
    return checksums.digest()


def block_count(size: int) -> int:
    """Return how many blocks, and so how many checksums, a file of `size` bytes has."""
    return -(-size // BLOCK)


def block_checksum(path: Path, index: int, size: int) -> str:
    """Return the checksum of block `index` of a file of `size` bytes."""
    digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(_READ_STEP, size)))
    with working_on("reading", path), path.open("rb", buffering=0) as file:
        file.seek(index * BLOCK)
        left = min(BLOCK, size - index * BLOCK)
        while left and (count := file.readinto(buffer[:left])):
            digest.update(buffer[:count])
            left -= count
    return str(digest.hexdigest())
