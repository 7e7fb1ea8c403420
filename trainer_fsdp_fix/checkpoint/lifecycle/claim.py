"""`Claim`: a hidden directory by which one job holds an output folder on one disk. It needs no file lock.

A job that starts renames all other claims away, whether their jobs are alive or not. A job deletes a checkpoint by
first moving it into its claim, which fails once the claim has been renamed. So an older job cannot delete anything,
however long it was suspended between deciding to and doing it.
"""

import contextlib
import os
from pathlib import Path

from trainer_fsdp_fix.errors import TakenOverError
from trainer_fsdp_fix.storage import folders, owner
from trainer_fsdp_fix.storage.folders import Purpose
from trainer_fsdp_fix.storage.retry import retried

_ATTRIBUTE = "user.fsdp_safe.writer"


class Claim:
    """One job's claim to `root`. It does not exist on the disk until `create` is called."""

    def __init__(self, root: Path, claim_id: str) -> None:
        self.root = root
        self.path = folders.hidden(root, Purpose.CLAIM, claim_id)
        self._is_reserved = False

    def create(self) -> None:
        """Put the claim on the disk."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f"{error.strerror}: checkpoints need a writable output_dir"
            raise OSError(error.errno, message, str(self.root)) from error
        owner.mark(self.path)

    def reserve(self) -> None:
        """Claim an empty folder by an extended attribute instead of a directory, if the filesystem supports that.

        Many scripts refuse to start in a folder that has files and no checkpoint. `create` would leave such a folder
        behind, if the job were killed before its first save.
        """
        with contextlib.suppress(OSError, AttributeError):
            self.root.mkdir(parents=True, exist_ok=True)
            os.setxattr(self.root, _ATTRIBUTE, self.path.name.encode())
            self._is_reserved = True

    def has_rival(self) -> bool:
        """Return whether another job has a claim here, or has reserved the folder after this one did."""
        with contextlib.suppress(OSError):
            if self._is_reserved and os.getxattr(self.root, _ATTRIBUTE) != self.path.name.encode():
                return True
        return bool(self._others())

    def _others(self) -> list[Path]:
        """Return the claims of other jobs, dead or alive."""
        return [path for path in folders.hidden_in(self.root, Purpose.CLAIM).values() if path != self.path]

    def revoke_others(self) -> bool:
        """Turn the other claims into trash, for recovery to delete. Returns whether there were any."""
        others = self._others()
        for path in others:
            with contextlib.suppress(FileNotFoundError):
                os.rename(path, folders.hidden(self.root, Purpose.TRASH, folders.new_id()))
        return bool(others)

    @retried
    def is_held(self) -> bool:
        """Return whether the claim is on the disk. Opening a file makes an NFS client ask its server."""
        try:
            (self.path / owner.MARKER).read_bytes()
        except FileNotFoundError:
            return False
        return True

    def require(self) -> None:
        """Raise unless the claim is still held."""
        if not self.is_held():
            raise taken_over(self.root)

    def remove(self) -> None:
        """Give the claim up."""
        folders.remove(self.path)


def taken_over(folder: Path | str) -> TakenOverError:
    """Return the error for a job that has lost `folder` to a later one."""
    return TakenOverError(
        f"another job has started in {folder} and taken it over, so this one may no longer save or prune there. "
        "Let that job go on, or give each job a folder of its own."
    )
