"""Turns a finished temporary directory into its target folder, on one disk. `transaction` does so on all disks."""

import contextlib
import errno
import os
import shutil
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.catalog.entry import Status
from trainer_fsdp_fix.checkpoint.catalog.naming import earlier_name
from trainer_fsdp_fix.checkpoint.catalog.sighting import Sighting, look_at, merge, number_in
from trainer_fsdp_fix.checkpoint.lifecycle import amendment
from trainer_fsdp_fix.checkpoint.lifecycle.pruning import set_aside_as_damaged
from trainer_fsdp_fix.checkpoint.lifecycle.stale_files import (
    Supersedes,
    hides_adapter,
    separate_model_from_adapter,
    stale_files,
)
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, NewerFormatError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.filenames import ADAPTER_CONFIG, MANIFEST, MODEL_FILE, MODEL_INDEX, TRAINER_STATE
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage import files, folders, owner
from trainer_fsdp_fix.storage.folders import Purpose

# The name of a temporary directory that lies inside its target. One that lies beside it has the target's name.
_IN_PLACE = "in-place"

DISPLACES = "displaces"
"""The key in a manifest's `info` for the status of the checkpoint that had its name, if that is to be kept."""


class Mode(Enum):
    """What becomes of the files that the target folder holds already."""

    CREATE = auto()
    """The target must have no files. The temporary directory is renamed to it."""
    REPLACE = auto()
    """The temporary directory replaces the target. Existing files that are not stale are carried over."""
    MERGE = auto()
    """The new files are moved into the target, and its stale files are deleted."""
    ADD = auto()
    """The new files are moved into the target, and nothing is deleted."""


class TempDir(NamedTuple):
    """A hidden directory in which the new files of `target` are written."""

    target: Path
    mode: Mode
    purpose: Purpose
    id: str

    @property
    def save_id(self) -> str:
        """The id of the save: `id` without the suffix that `seize` adds."""
        return self.id.partition("-")[0]

    @property
    def path(self) -> Path:
        """Where the directory is. It is on the target's filesystem, so that its files can be renamed into place."""
        if self.mode in (Mode.MERGE, Mode.ADD):
            return folders.hidden(self.target, self.purpose, self.id) / _IN_PLACE
        return folders.hidden(self.target.parent, self.purpose, self.id) / self.target.name

    def publish(self, record: Manifest | None, trash_home: Path | None = None) -> Path | None:
        """Put the files in place. If they are a checkpoint, `record` is the manifest that is among them.

        After a crash it can be called again. If it replaces a folder, it returns the trash with that folder, which is
        in `trash_home` or else beside the target.
        """
        if self.mode is Mode.CREATE:
            folders.publish(self.path, self.target)
            return None
        if self.mode is Mode.ADD:
            folders.merge(self.path, self.target, last=[MANIFEST])
            return None
        require_replaceable(self.target)
        old = amendment.read_if_valid(self.target)
        if old and record and old.save_id == record.save_id:
            return None
        if self.mode is Mode.MERGE:
            self._merge(record, old)
            return None
        if not os.path.lexists(self.target) and self._take_free_name():
            return None
        return self._replace_target(record, old, trash_home or self.target.parent)

    def is_published(self) -> bool:
        """Return whether the target has this save's manifest."""
        record = amendment.read_if_valid(self.target)
        return record is not None and record.save_id == self.save_id

    def seize(self) -> "TempDir | None":
        """Rename the directory, so that no other job can go on with it. Returns `None` if one has been quicker."""
        seized = self._replace(id=f"{self.save_id}-{folders.new_id()}")
        seized.path.parent.mkdir()
        owner.mark(seized.path.parent)
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.path, seized.path)
            files.sync(seized.path.parent)
            folders.remove_if_unused(self.path.parent)
            return seized
        folders.remove_if_unused(seized.path.parent)
        return None

    def discard(self) -> None:
        """Delete the directory, with whatever is left in it."""
        folders.discard(self.path)

    def _take_free_name(self) -> bool:
        """Rename the directory to the target. Returns false if the script has just put a file there."""
        try:
            folders.publish(self.path, self.target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        return True

    def _replace_target(self, record: Manifest | None, old: Manifest | None, trash_home: Path) -> Path | None:
        seen = look_at(self.target, checksums=True)
        if seen:
            merge(self.target.name, [seen]).require_known()
        stale = stale_files(self.target, set(files.walk(self.path)), Supersedes.ANY_CHECKPOINT, old)
        is_checkpoint = seen is not None and seen.status is not Status.INCOMPLETE
        if self.target.is_dir() and not is_checkpoint and not stale:
            self._link_in()
            return None
        self.path.stat()  # Raises if another job has taken the directory. The target may then be that job's.
        moved = trash = None
        if seen and (seen.is_corrupt or (record and record.info.get(DISPLACES) == Status.CORRUPT)):
            set_aside_as_damaged(self.target, self.save_id)
        else:
            self._carry_over(stale)
            if not self.target.is_dir() or (seen and is_checkpoint and _must_be_kept(seen, record, self.target.name)):
                moved = folders.rename(self.target, earlier_name(self.target.name, self.save_id))
                logger.warning("A new save takes the name %s. What was there is kept as %s.", self.target, moved.name)
            else:
                moved = trash = folders.move_to_trash(self.target, trash_home)
        try:
            folders.publish(self.path, self.target)
        except OSError:
            if moved and not os.path.lexists(self.target):
                folders.publish(moved, self.target)
            raise
        return trash

    def _link_in(self) -> None:
        """Hard-link the new files into a target that holds only the script's own, which it may still be writing.

        The temporary directory stays whole and the manifest is linked last, so recovery can start over.
        """
        paths = sorted(files.walk(self.path, links=True), key=lambda path: (path == MANIFEST, path == TRAINER_STATE))
        for path in paths:
            if path == MANIFEST:
                folders.sync_tree(self.target)
            (self.target / path).parent.mkdir(parents=True, exist_ok=True)
            self._link(self.path / path, self.target / path)
        files.sync(self.target)

    def _carry_over(self, stale: set[str]) -> None:
        """Link the target's other files. A callback may have put them there, and stock Trainer would leave them."""
        for path in files.walk(self.target):
            if path in stale or (self.path / path).exists():
                continue
            # Never create the temporary directory itself: if it is gone, another job has taken it.
            for parent in reversed(Path(path).parents[:-1]):
                (self.path / parent).mkdir(exist_ok=True)
            self._link(self.target / path, self.path / path)

    def _link(self, source: Path, target: Path) -> None:
        """Hard-link `source` as `target`, atomically. Writes through an open handle then reach both names."""
        link = self.path.with_name(folders.new_id())
        try:
            os.link(source, link, follow_symlinks=False)
        except OSError:  # The filesystem has no hard links.
            shutil.copy2(source, link)
            files.sync(link)
        os.replace(link, target)
        link.unlink(missing_ok=True)  # The rename does nothing if both were one file already.

    def _merge(self, record: Manifest | None, old: Manifest | None) -> None:
        """Move the files in, in an order by which a crash never leaves a mixture of two models that would load."""
        arriving = set(files.walk(self.path)) - {MANIFEST}
        new = set(record.files) if record else arriving
        stale = stale_files(self.target, new, Supersedes.OUR_CHECKPOINT if record else Supersedes.WEIGHTS, old)
        edits: amendment.Edits = {}
        if record:
            stale |= self._rewritten_on_other_disks(record, arriving)
        elif old:  # A model is being saved into a checkpoint, which must stay resumable.
            _refuse_to_hide_adapter(old, new)
            edits = amendment.check_edits(self.path, old, new | stale)
        # Recovery finishes a checkpoint's merge, so its stale files can go first, in case one has a new folder's name.
        # Nothing finishes a model's, so the earlier model stays until the new one is whole.
        first, afterwards = (stale, set()) if record else (set(), stale)
        obsolete = first | (arriving & {MODEL_INDEX})
        folders.merge(self.path, self.target, last=[MODEL_INDEX, MODEL_FILE], obsolete=obsolete, leave=[MANIFEST])
        for path in afterwards:
            (self.target / path).unlink(missing_ok=True)
        separate_model_from_adapter(self.target, new)
        if record:
            manifest.write(record, self.target)
        elif old:
            amendment.amend(self.target, old, edits)

    def _rewritten_on_other_disks(self, record: Manifest, arriving: set[str]) -> set[str]:
        """Return the target's files of which the new checkpoint has another version, but not on this disk."""
        present = [path for path in record.files.keys() - arriving if (self.target / path).is_file()]
        return {path for path in present if files.sync_and_checksum(self.target / path) != record.files[path].digest}


def require_replaceable(target: Path) -> None:
    """Raise if `target` is read-only, cannot be read, or is a checkpoint that a later release wrote."""
    try:
        with contextlib.suppress(DamagedCheckpointError):
            manifest.read_summary(target)
    except NewerFormatError:
        raise NewerFormatError(
            f"{target} is a checkpoint in a newer format than this release reads, and is not overwritten. "
            "Upgrade trainer_fsdp_fix, or save to another folder."
        ) from None
    if target.is_dir() and folders.is_read_only(target):
        raise CheckpointError(
            f"{target} is read-only, and is not overwritten. Move it, make it writable, or save to another folder."
        )


def refresh_listing(folder: Path) -> None:
    """Make this node see a folder, and the files in it, that another node has just renamed into place.

    An NFS client that has looked for a name in vain may go on answering "no such file" for a minute. It asks the server
    again when the parent is listed. One entry is enough for that, however many checkpoints there are.
    """
    for listed in (folder.parent, folder):
        with contextlib.suppress(OSError), os.scandir(listed) as entries:
            next(entries, None)


def unfinished_saves(home: Path) -> list[TempDir]:
    """Return the temporary directories of checkpoints that lie in `home`: those of its subfolders, and its own."""
    found = []
    for save_id, parent in folders.hidden_in(home, Purpose.SAVE).items():
        for child in folders.children(parent):
            if child.name == _IN_PLACE and child.is_dir():
                found.append(TempDir(home, Mode.MERGE, Purpose.SAVE, save_id))
            elif child.is_dir():
                found.append(TempDir(home / child.name, Mode.REPLACE, Purpose.SAVE, save_id))
    return found


def unfinished_saves_of(folder: Path) -> list[TempDir]:
    """Return the temporary directories of the one checkpoint `folder`."""
    nearby = unfinished_saves(folder)
    with contextlib.suppress(PermissionError):  # A folder can be usable inside one that cannot be listed.
        nearby += unfinished_saves(folder.parent)
    return [temp_dir for temp_dir in nearby if temp_dir.target == folder]


def _must_be_kept(seen: Sighting, record: Manifest | None, name: str) -> bool:
    """Return whether the checkpoint that a save replaces must be kept under another name.

    It must if the save's manifest says so, or if the save did not know of it, as with a backup that was restored since.
    """
    if record is None or record.lineage is None:
        return False
    lineage = seen.summary.lineage if seen.summary else None
    return bool(record.info.get(DISPLACES)) or not record.lineage.follows(lineage, number_in(name))


def _refuse_to_hide_adapter(old: Manifest, new: set[str]) -> None:
    if ADAPTER_CONFIG in old.files and hides_adapter(new):
        raise CheckpointError(
            "it is an adapter's checkpoint, and from_pretrained would apply that adapter to the whole model. "
            "Nothing was written. Save the model to another folder."
        )
