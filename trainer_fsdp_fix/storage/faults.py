"""Compares a file with its digest."""

import errno
import os
import stat
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.storage.checksum import Digest, block_checksum


class FaultKind(Enum):
    """The ways in which a file can fail to match its digest."""

    MISSING = auto()
    NOT_A_FILE = auto()
    """Something else, such as a folder, has its name."""
    CHANGED = auto()
    """It has another size or other content."""
    UNREADABLE = auto()
    """Reading it gave an error, so nothing is known about its content."""


class Fault(NamedTuple):
    """What is wrong with a file. `text` completes a sentence that begins with the file's name."""

    kind: FaultKind
    text: str
    error: OSError | None = None

    @property
    def is_absent(self) -> bool:
        """Whether there is no file of that name."""
        return self.kind in (FaultKind.MISSING, FaultKind.NOT_A_FILE)


def find_fault(path: Path, digest: Digest, blocks: Iterable[int] | None = None) -> Fault | None:
    """Check a file's size, and the checksums of `blocks` (by default, all). Returns `None` if nothing is wrong."""
    if blocks is None:
        blocks = range(len(digest.checksums))
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return Fault(FaultKind.NOT_A_FILE, "is missing")
        if status.st_size != digest.size:
            return Fault(FaultKind.CHANGED, f"has {status.st_size} bytes instead of {digest.size}")
        for block in blocks:
            if digest.size and block_checksum(path, block, digest.size) != digest.checksums[block]:
                return Fault(FaultKind.CHANGED, "does not match its checksum")
    except FileNotFoundError:
        return Fault(FaultKind.MISSING, "is missing")
    except OSError as error:
        if error.errno in (errno.ENOTDIR, errno.ELOOP):
            return Fault(FaultKind.NOT_A_FILE, "is missing", error)
        return Fault(FaultKind.UNREADABLE, f"cannot be read ({error.strerror})", error)
    return None
