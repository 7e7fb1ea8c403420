"""Works out the folder that `copy` is to make from its TARGET, and whether that folder is free."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.checkpoint.catalog import remote_folders
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming, step_of
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.stores.base import UPLOADS, Store
from trainer_fsdp_fix.storage.stores.opening import open_store
from trainer_fsdp_fix.tools.copy_source import CopySource


class CopyTarget(NamedTuple):
    """The copy's folder: `name` in a bucket's or a filesystem's folder `store`."""

    store: Store
    name: str

    @classmethod
    def of(cls, target: str, source: CopySource) -> "CopyTarget":
        """Work out from TARGET, as it was typed, whether it names the copy's folder or the folder around it."""
        location = urls.location_of(target)
        if not urls.is_url(location):
            location = os.path.realpath(location)
        if _is_parent_folder(location, ends_in_slash=os.path.basename(target.strip()) in ("", ".", "..")):
            chosen = cls(open_store(location), source.name_in_a_run)
        else:
            parent, name = urls.split(location)
            chosen = cls(open_store(parent), name)
        chosen._require_suitable(source)
        return chosen

    @property
    def location(self) -> str:
        """The folder's URL or absolute path."""
        return self.store.location_of(self.name)

    @property
    def takes_uploads(self) -> bool:
        """Whether it is in a bucket or in a run's remote. Any other folder gets its name by a rename."""
        return urls.is_url(self.location) or remote_folders.is_remote(Path(self.store.location))

    def look(self) -> Contents:
        """Return what is there now. Raises if that is neither a checkpoint, nor an unfinished upload, nor nothing."""
        if not urls.is_url(self.location):
            folder = Path(self.location)
            if not os.path.lexists(folder):
                return Contents(self.store.location, self.name, {})
            if not folder.is_dir():
                raise self._in_the_way("is a file")
            # Refused before a listing of all that is under it, which for a home folder would take long.
            names = sorted(child.name for child in folders.children(folder))
            if names and MANIFEST not in names and not remote_folders.is_upload(folder):
                raise self._in_the_way(f"holds {listing(names, 3)}")
        contents = Contents.of(self.store, self.name)
        if not contents.has_manifest and (foreign := sorted(contents.objects.keys() - contents.ours())):
            raise self._in_the_way(f"holds {listing(foreign, 3)}")
        return contents

    def _in_the_way(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self.location} {what}, and copy overwrites nothing. Name a new folder. To put the checkpoint inside a "
            "folder, end its name with a slash."
        )

    def _require_suitable(self, source: CopySource) -> None:
        originals = [str(folder.resolve()) for folder in source.found.folders] or [source.location]
        if any(self.location.startswith(f"{original}/") for original in originals):
            raise CheckpointError(f"{self.location} lies inside the checkpoint. Name a folder beside it.")
        if self.name.startswith(folders.HIDDEN_PREFIX):
            raise CheckpointError(f"names that begin with {folders.HIDDEN_PREFIX} are reserved. Choose another.")
        step, named = source.record.info.get("step"), step_of(self.name)
        if None not in (step, named) and step != named and self.name != source.found.name:
            raise CheckpointError(
                f"{source.found.name} is of step {step}, and a run would take {self.name} for step {named}. Keep the "
                "number, or choose a name without one."
            )


def _is_parent_folder(location: str, *, ends_in_slash: bool) -> bool:
    """Return whether the copy is to go inside a location. It never goes inside a checkpoint.

    Args:
        ends_in_slash: Whether it was typed so. That alone does not decide, since a shell's completion adds a slash.
    """
    name, store = urls.split(location)[1], open_store(location)
    if not name:
        return True
    if Naming.of(name):
        return False
    if not (urls.is_url(location) or os.path.isdir(location)):
        return ends_in_slash
    with contextlib.suppress(FileNotFoundError):
        list(store.stream(MANIFEST, 0, 1))
        return False
    return ends_in_slash or any(child == UPLOADS or Naming.of(child) for child in store.folders())
