"""The one way in which new files get into a folder: written in a temporary directory, then published on every disk.

A checkpoint's manifest is written only after the commit barrier, at which all ranks agree that every file is durable.
So after a crash, a temporary directory with a manifest on any disk is a whole checkpoint that only lacks its name, and
one without a manifest anywhere can be deleted. `recovery` applies that rule.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.claim import Claim
from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode, TempDir, refresh_listing
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.storage import files, folders, owner
from trainer_fsdp_fix.storage.folders import Purpose


class Transaction:
    """New files for one folder. Every rank makes one, calls `begin`, writes into `folder` and calls `commit`.

    Args:
        target: This rank's path to the folder.
        mode: What becomes of the files that the folder holds already.
        purpose: Says what the next run does with a temporary directory that a crash has left. Only one with
            `Purpose.SAVE` can still be committed.
        topology: Which ranks see the same `target`.
        ranks: Agree on the transaction's id.
        on_this_disk: If false, this rank's disk is left as it is, and the rank only joins the barriers.
        claim: If given, nothing is published on this disk unless the claim is still held.
    """

    def __init__(
        self,
        target: Path,
        mode: Mode,
        purpose: Purpose,
        topology: DiskTopology,
        ranks: Ranks,
        *,
        on_this_disk: bool = True,
        claim: Claim | None = None,
    ) -> None:
        self.target, self.topology = target, topology
        self.id = ranks.broadcast("transaction id", folders.new_id())
        self._temp_dir = TempDir(target, mode, purpose, self.id)
        self._on_this_disk, self._claim = on_this_disk, claim
        self._is_publisher = on_this_disk and topology.is_first_on_disk
        self._may_be_committed = False

    @property
    def folder(self) -> Path:
        """The temporary directory."""
        return self._temp_dir.path

    def begin(self, ranks: Ranks) -> None:
        """Create the temporary directory. Every rank must call it."""
        if self._is_publisher:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            owner.mark(self.folder.parent)
            self.folder.mkdir()
        ranks.barrier("transaction begun")

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Raise after the block if the temporary directory was deleted meanwhile, even if a write recreated it."""
        descriptor = os.open(self.folder, os.O_RDONLY)  # While it is open, no new folder can get the same inode.
        try:
            yield
            if not (self.folder.is_dir() and os.path.samestat(os.fstat(descriptor), self.folder.stat())):
                raise CheckpointError("its hidden folder was deleted. Is another job using the same output folder?")
        finally:
            os.close(descriptor)

    def commit(self, ranks: Ranks, record: Manifest | None = None, sizes: Mapping[str, int] | None = None) -> None:
        """Publish the files, which must be durable, on every disk. Every rank must call it.

        Args:
            ranks: The connection to use, which for a background save is not the one that began it.
            record: The manifest, if the files are a checkpoint.
            sizes: The files that this disk should have. They are looked for before and after they are published.
        """
        if self._is_publisher:
            folders.sync_tree(self.folder.parent)
            files.sync(self.folder.parent.parent)
        self._pass_commit_barrier(ranks)
        if self._is_publisher and record:
            with self._unless_published_by_another():
                manifest.write(record, self.folder)
                self._require_right_to_publish(sizes or {})
        ranks.barrier("manifests written")  # No disk publishes until each can show that its files are whole.
        replaced = None
        if self._is_publisher:
            with self._unless_published_by_another():
                replaced = self._temp_dir.publish(record, self._claim.path if self._claim else None)
            require_files(self.target, sizes or {})
        ranks.barrier("published")  # Nothing old is deleted until the new folder has its name everywhere.
        if self._is_publisher:
            self._temp_dir.discard()
        elif self._on_this_disk:
            refresh_listing(self.target)
        if replaced:
            folders.remove(replaced)

    def abort(self) -> None:
        """Delete the temporary directory, unless it is a checkpoint whose commit the next run may have to finish."""
        if self.topology.is_first_on_disk and not self._may_be_committed:
            self._temp_dir.discard()

    def _require_right_to_publish(self, sizes: Mapping[str, int]) -> None:
        """Raise and discard the save if the claim or a file is lost.

        Call it after writing the manifest: a job that takes over after this check then finishes the commit.
        """
        try:
            if self._claim:
                self._claim.require()
            require_files(self.folder, sizes)
        except CheckpointError:
            self._temp_dir.discard()
            raise

    @contextlib.contextmanager
    def _unless_published_by_another(self) -> Iterator[None]:
        """Suppress a failure of the block if another job has presumed this one dead, and has finished its commit."""
        try:
            yield
        except (OSError, CheckpointError):
            is_seized = not (self.folder.parent / owner.MARKER).exists()
            if not (is_seized and self._temp_dir.is_published()):
                raise

    def _pass_commit_barrier(self, ranks: Ranks) -> None:
        is_recoverable = self._temp_dir.purpose is Purpose.SAVE
        self._may_be_committed = is_recoverable
        try:
            ranks.barrier("files durable")
        except CheckpointError:
            # A rank that loses contact here cannot tell whether another has passed the barrier and gone on.
            self._may_be_committed = is_recoverable and not ranks.in_contact
            raise


def require_files(folder: Path, sizes: Mapping[str, int]) -> None:
    """Raise if any of these files is absent, or shorter than its size."""
    lost = []
    for path, size in sizes.items():
        stamp = files.stamp(folder / path)
        if stamp is None:
            lost.append(f"{path} is gone")
        elif stamp.size < size:
            lost.append(f"{path} is cut short")
    if lost:
        raise CheckpointError(
            f"{listing(lost, 4)}, although this save wrote it. Something has deleted or changed the unfinished "
            "checkpoint: another job with the same output folder, a clean-up script, or the script itself."
        )
