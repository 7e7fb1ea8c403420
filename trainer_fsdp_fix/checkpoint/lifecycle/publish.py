"""Turns a finished temporary directory into its target folder, on one disk. `transaction` does so on all disks."""

import os
import shutil
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.lifecycle import amendment
from trainer_fsdp_fix.checkpoint.lifecycle.catalog import is_damaged, peek, refuse_newer
from trainer_fsdp_fix.checkpoint.lifecycle.stale_files import (
    Supersedes,
    hides_adapter,
    separate_model_from_adapter,
    stale_files,
)
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.filenames import ADAPTER_CONFIG, MANIFEST, MODEL_FILE, MODEL_INDEX
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage import files, folders
from trainer_fsdp_fix.storage.folders import Purpose

# The name of a temporary directory that lies inside its target. One that lies beside it has the target's name.
_IN_PLACE = "in-place"


class Mode(Enum):
    """What becomes of the files that the target folder holds already."""

    CREATE = auto()
    """There must be none. The temporary directory is renamed."""
    REPLACE = auto()
    """The temporary directory is renamed, and takes along those of them that are not stale."""
    MERGE = auto()
    """The new files move in beside them, and the stale ones are deleted."""
    ADD = auto()
    """The new files move in beside them, and none is deleted."""


class TempDir(NamedTuple):
    """A hidden directory in which the new files of `target` are written."""

    target: Path
    mode: Mode
    purpose: Purpose
    id: str

    @property
    def path(self) -> Path:
        """Where the directory is. It is on the target's filesystem, so that its files can be renamed into place."""
        if self.mode in (Mode.MERGE, Mode.ADD):
            return folders.hidden(self.target, self.purpose, self.id) / _IN_PLACE
        return folders.hidden(self.target.parent, self.purpose, self.id) / self.target.name

    def publish(self, record: Manifest | None) -> Path | None:
        """Put the files in place. If they are a checkpoint, `record` is the manifest that is among them.

        After a crash it can be called again. Returns the trash with the folder that was replaced, if there was one.
        """
        if self.mode is Mode.CREATE:
            folders.publish(self.path, self.target)
            return None
        if self.mode is Mode.ADD:
            folders.merge(self.path, self.target, last=[MANIFEST])
            return None
        refuse_newer(self.target)
        old = peek(self.target)
        if old and record and old.save_id == record.save_id and not self.path.exists():
            return None  # Another job has started in this folder, and its recovery has finished the commit.
        if self.mode is Mode.MERGE:
            self._merge(record, old)
            return None
        return self._replace_target(record, old)

    def discard(self) -> None:
        """Delete the directory, with whatever is left in it."""
        folders.discard(self.path)

    def _replace_target(self, record: Manifest | None, old: Manifest | None) -> Path | None:
        trash = None
        if os.path.lexists(self.target):
            if is_damaged(self.target, old):
                kept = folders.quarantine(self.target, record.save_id if record else self.id)
                logger.warning("%s is damaged. It is kept as %s.", self.target, kept)
            else:
                self._carry_over(old)
                trash = folders.move_to_trash(self.target)
        try:
            folders.publish(self.path, self.target)
        except OSError:
            if trash and not os.path.lexists(self.target):
                folders.publish(trash, self.target)
            raise
        return trash

    def _carry_over(self, old: Manifest | None) -> None:
        """Copy the target's other files. A callback may have put them there, and stock Trainer would leave them."""
        new = set(files.walk(self.path))
        stale = stale_files(self.target, new, Supersedes.ANY_CHECKPOINT, old)
        for path in files.walk(self.target):
            if path in stale or (self.path / path).exists():
                continue
            copy = self.path.with_name(folders.new_id())  # Renamed when it is whole, so that a crash leaves no half.
            shutil.copy2(self.target / path, copy)
            files.sync(copy)
            # Never create the temporary directory itself: if it is gone, another job has taken it.
            for parent in reversed(Path(path).parents[:-1]):
                (self.path / parent).mkdir(exist_ok=True)
            copy.rename(self.path / path)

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


def unfinished_saves(home: Path) -> list[TempDir]:
    """Return the temporary directories of checkpoints that lie in `home`: those of its subfolders, and its own."""
    found = []
    for save_id, parent in folders.hidden_in(home, Purpose.SAVE).items():
        for path in parent.glob("*"):
            if path.name == _IN_PLACE and path.is_dir():
                found.append(TempDir(home, Mode.MERGE, Purpose.SAVE, save_id))
            elif path.is_dir():
                found.append(TempDir(home / path.name, Mode.REPLACE, Purpose.SAVE, save_id))
    return found


def _refuse_to_hide_adapter(old: Manifest, new: set[str]) -> None:
    if ADAPTER_CONFIG in old.files and hides_adapter(new):
        raise CheckpointError(
            "it is an adapter's checkpoint, and from_pretrained would apply that adapter to the whole model. "
            "Nothing was written. Save the model to another folder."
        )
