"""Downloads what `export` needs of a checkpoint in a store, and no more."""

import re
from collections.abc import Collection
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.optimizer_files import is_optimizer_file, is_training_state
from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.tools import store_inspection
from trainer_fsdp_fix.tools.export_model import is_metadata
from trainer_fsdp_fix.tools.inspection import Found
from trainer_fsdp_fix.tools.store_discovery import StoredCandidate

# The files that `from_pretrained` reads. `Manifest.files_of` leaves out those with only rounded or converted weights.
_PUBLIC_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")


class ExportDownload:
    """Keeps the files of one checkpoint at a time under `scratch`."""

    def __init__(self, scratch: Path, *, resumable: bool) -> None:
        self._folder, self._resumable = scratch / "download", resumable
        self._last: Found | None = None

    def fetch(self, candidate: StoredCandidate) -> Found | None:
        """Download a checkpoint in place of the last one, and return what the checksums have shown."""
        folders.remove(self._folder)
        reading = store_inspection.Reading(folder=self._folder, wanted=self._wanted)
        self._last = store_inspection.examine(candidate, reading)
        return self._last

    def readable(self, found: Found, candidate: StoredCandidate) -> Found:
        """Return `found` if it is the last download, and otherwise what downloading it shows."""
        fetched = found if found is self._last else self.fetch(candidate)
        if fetched is None:
            raise NoCheckpointError(f"{found.name} has just been deleted. Try again.")
        return fetched

    def _wanted(self, record: Manifest) -> Collection[str]:
        wanted = {path for path in record.files_of(MODEL) if not is_optimizer_file(path)}
        wanted.update(path for path in record.files if is_metadata(path) or _PUBLIC_WEIGHTS.fullmatch(path))
        if self._resumable:
            wanted.update(filter(is_training_state, record.files))
        return wanted
