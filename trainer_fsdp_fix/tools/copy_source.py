"""`CopySource`: the checkpoint that `copy` takes, and the bytes of its files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.entry import Status
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.load.native import NativeSource
from trainer_fsdp_fix.checkpoint.remote.download import download
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, UnreadableCheckpointError
from trainer_fsdp_fix.formats.filenames import MANIFEST, TRAINER_STATE
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.tools import inspection, store_inspection
from trainer_fsdp_fix.tools.discovery import AnyCandidate, Discovery, Place
from trainer_fsdp_fix.tools.inspection import Found, Kind
from trainer_fsdp_fix.tools.newest import first_usable, newest_first
from trainer_fsdp_fix.tools.store_discovery import StoredCandidate
from trainer_fsdp_fix.tools.stored_files import Advance


class CopySource:
    """The newest checkpoint in some places that is whole and finite. It is only ever read.

    Attributes:
        record: The manifest for the copy.
        location: The checkpoint's URL, or its folder. Of several nodes' folders it is the first.
        skipped: What is wrong with each newer checkpoint.

    Raises:
        DamagedCheckpointError: If none is whole.
        CheckpointError: If another program wrote it.
    """

    def __init__(self, places: Sequence[Place]) -> None:
        self.discovery = Discovery(places)
        self.discovery.history.require_certain()
        self.found, self.skipped = first_usable(map(_examine, newest_first(self.discovery)), _objection_to)
        _require_whole(self.found)
        assert isinstance(self.found.source, NativeSource)
        self.record, self._files = self.found.source.manifest, self.found.source.files
        candidate = self.discovery.candidates[self.found.name]
        self._store = candidate.store if isinstance(candidate, StoredCandidate) else None
        self.location = self._store.location_of(candidate.name) if self._store else str(self.found.folders[0])

    @property
    def name_in_a_run(self) -> str:
        """The name under which a resume finds the copy. A folder that was collected from a node may have any."""
        entry, step = self.found.entry, self.record.info.get("step")
        has_usual_name = Naming.of(entry.name) is not None and not entry.is_displaced
        if not has_usual_name and step is not None and TRAINER_STATE in self.record.files:
            return f"{Naming.STEPS.value}{step}"
        return Path(self.location).resolve().name if self.found.folders else entry.name

    def chunks(self, path: str) -> Iterator[bytes]:
        """Yield the bytes of a file. The caller has to check them."""
        size = self.record.files[path].digest.size
        try:
            if self._store:
                yield from self._store.stream(f"{self.found.name}/{path}", 0, size)
            else:
                yield from files.chunks_of(self._files.path_of(path), 0, size)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{path} is missing") from None
        except OSError as error:
            raise UnreadableCheckpointError(
                f"{self._files.path_of(path)} cannot be read ({error.strerror})."
            ) from error

    def write_into(self, folder: Path, advance: Advance) -> None:
        """Write all files into a folder. Raises `DamagedCheckpointError` if one does not match its checksums."""
        digests = {path: one.digest for path, one in self.record.files.items()}
        if self._store:
            download(self._store, self.found.name, digests, folder, advance)
            return
        for path, digest in digests.items():
            writer = files.FileWriter(folder / path, digest.size)
            try:
                for chunk in self.chunks(path):
                    writer.write(chunk)
                    advance(len(chunk))
                if writer.finish() != digest:
                    raise DamagedCheckpointError(f"{path} does not match its checksum")
            finally:
                writer.close()


def _examine(candidate: AnyCandidate) -> Found | None:
    """Examine a candidate. The copy verifies checksums, so they are read here only if they decide what is copied."""
    if not isinstance(candidate, StoredCandidate):
        return inspection.examine(candidate, checksums=len(candidate.folders) > 1)
    found = store_inspection.examine(candidate, store_inspection.Reading())
    if found and found.contents and found.bad_files and found.bad_files <= found.contents.objects.keys():
        # A file that has been overwritten may have the same content.
        return store_inspection.examine(candidate, store_inspection.Reading(checksums=True))
    return found


def _objection_to(found: Found) -> str | None:
    if found.entry.save_id is None and found.entry.has_weights:
        return f"{found.name} is another program's."
    if found.bad_files or not isinstance(found.source, NativeSource):
        return f"{found.name} is not whole."
    return None


def _require_whole(found: Found) -> None:
    if _objection_to(found) is None:
        return
    if found.kind is not Kind.OURS and found.status is not Status.CORRUPT:
        raise CheckpointError(
            f"{found.name} has no {MANIFEST}, so a copy could not be verified. copy takes only checkpoints of this "
            "package. trainer-fsdp-fix export writes the model of any other to a new folder."
        )
    raise DamagedCheckpointError(
        f"{found.name} is not whole, so it is not copied: {listing(found.problems, 4, ' ')} Add the folders of any "
        "other nodes, name an earlier checkpoint, or rescue the weights with trainer-fsdp-fix export."
    )
