"""Compares a file with its digest."""

import os
import stat
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.storage.checksum import Digest, block_checksum
from trainer_fsdp_fix.storage.retry import retried


class FaultKind(Enum):
    """The ways in which a file can fail to match its digest."""

    MISSING = auto()
    NOT_A_FILE = auto()
    """Something else, such as a folder, has its name."""
    CHANGED = auto()
    """It has another size or other content."""
    UNREADABLE = auto()
    """Every attempt to read it gave an error, so nothing is known about its content."""


class Fault(NamedTuple):
    """What is wrong with a file. `text` completes a sentence that begins with the file's name."""

    kind: FaultKind
    text: str

    @property
    def is_absent(self) -> bool:
        """Whether there is no file of that name."""
        return self.kind in (FaultKind.MISSING, FaultKind.NOT_A_FILE)


def find_fault(path: Path, digest: Digest, blocks: Collection[int] | None = None) -> Fault | None:
    """Check a file's size, and the checksums of `blocks` (by default, all). Returns `None` if nothing is wrong."""
    try:
        return _compare(path, digest, range(len(digest.checksums)) if blocks is None else blocks)
    except FileNotFoundError:
        return Fault(FaultKind.MISSING, "is missing")
    except NotADirectoryError:
        return Fault(FaultKind.NOT_A_FILE, "is missing")
    except OSError as error:
        return Fault(FaultKind.UNREADABLE, f"cannot be read ({error.strerror})")


@retried
def _compare(path: Path, digest: Digest, blocks: Collection[int]) -> Fault | None:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return Fault(FaultKind.NOT_A_FILE, "is missing")
    if status.st_size != digest.size:
        return Fault(FaultKind.CHANGED, f"has {status.st_size} bytes instead of {digest.size}")
    for block in blocks:
        if digest.size and block_checksum(path, block, digest.size) != digest.checksums[block]:
            return Fault(FaultKind.CHANGED, "does not match its checksum")
    return None
