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
    MISSING = auto()
    NOT_A_FILE = auto()
    """Something else, such as a folder, has its name."""
    CHANGED = auto()
    UNREADABLE = auto()
    """Reading it gave an error, so nothing is known about its content."""


class Fault(NamedTuple):
    """What is wrong with a file. `text` says so in words that follow the file's name."""

    kind: FaultKind
    text: str
    error: OSError | None = None

    @property
    def is_absent(self) -> bool:
        return self.kind in (FaultKind.MISSING, FaultKind.NOT_A_FILE)


def find_fault(path: Path, digest: Digest, blocks: Iterable[int] | None = None) -> Fault | None:
    """Check a file's size, and the checksums of `blocks` (by default, all). Returns `None` if nothing is wrong."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return Fault(FaultKind.NOT_A_FILE, "is missing")
        if status.st_size != digest.size:
            return Fault(FaultKind.CHANGED, f"has {status.st_size} bytes instead of {digest.size}")
        for block in range(len(digest.checksums)) if blocks is None else blocks:
            if digest.size and block_checksum(path, block, digest.size) != digest.checksums[block]:
                return Fault(FaultKind.CHANGED, "does not match its checksum")
    except FileNotFoundError:
        return Fault(FaultKind.MISSING, "is missing")
    except OSError as error:
        if error.errno in (errno.ENOTDIR, errno.ELOOP):
            return Fault(FaultKind.NOT_A_FILE, "is missing")
        return Fault(FaultKind.UNREADABLE, f"cannot be read ({error.strerror})", error)
    return None
