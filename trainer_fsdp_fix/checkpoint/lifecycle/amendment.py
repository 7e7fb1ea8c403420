"""Records intended changes to a checkpoint's files in its manifest, so that they do not count as damage.

No change is accepted that would alter a tensor which a resume reads: it would no longer go with the optimizer's state.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.catalog import peek
from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import manifest, safetensors_file
from trainer_fsdp_fix.formats.filenames import TRAINER_STATE
from trainer_fsdp_fix.formats.manifest import FileRecord, Manifest, Placement
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.checksum import Checksums, Digest

Edits = Mapping[str, FileRecord | None]
"""The new record of each file that was rewritten, and `None` for each that was deleted."""

Header = Mapping[str, TensorSpec]
"""The tensors that a save wrote into a safetensors file, in their order."""

# An amended manifest counts as this much newer. It then wins over the old one on a node that was away, and the
# checkpoint keeps its place among the others.
_SECONDS_NEWER = 1e-3


def amend(folder: Path, record: Manifest, edits: Edits) -> Manifest:
    """Give the checkpoint in `folder` a manifest that includes `edits`, and return that manifest."""
    kept = {path: entry for path, entry in {**record.files, **edits}.items() if entry}
    amended = dataclasses.replace(record, created=record.created + _SECONDS_NEWER, files=kept)
    manifest.write(amended, folder)
    return amended


def accept_edits(folder: Path) -> list[str]:
    """Amend a checkpoint so that its small files without training state count as they are now. Returns the changed."""
    record = peek(folder)
    if record is None:
        return []
    edited = [path for path, entry in record.files.items() if _was_edited_by_hand(folder, path, entry)]
    if edited:
        amend(folder, record, check_edits(folder, record, edited))
    return edited


def check_edits(folder: Path, record: Manifest, paths: Iterable[str]) -> Edits:
    """Return the edits by which those of `paths` that a manifest lists become as they are in `folder`."""
    listed = [path for path in paths if path in record.files]
    return {path: check_edit(folder, path, record.files[path], record.tensors) for path in listed}


def check_edit(
    folder: Path,
    path: str,
    record: FileRecord,
    tensors: Mapping[TensorKey, StoredTensor],
    header: Header | None = None,
) -> FileRecord | None:
    """Return the new record of a file that the user's code has rewritten, or `None` if it has deleted the file.

    Args:
        record: What the file was.
        tensors: All that a resume reads from the checkpoint.
        header: If given, the file may now hold these tensors in another order.

    Raises:
        CheckpointError: If the file held one of `tensors`, and no longer holds the same values.
    """
    exists = (folder / path).is_file()
    digest = files.sync_and_checksum(folder / path) if exists else None
    needed = _tensors_in(path, tensors)
    if needed and digest != record.digest:
        is_only_reordered = exists and header and _digest_in_order(header, folder / path) == record.digest
        if not is_only_reordered:
            raise CheckpointError(
                f"a resume needs {listing(needed, 2)} as {path} had it, and the script "
                f"{'rewrites' if exists else 'deletes'} that file. Let it write its own version of the model to "
                "another folder."
            )
    return record._replace(digest=digest) if digest else None


def _was_edited_by_hand(folder: Path, path: str, record: FileRecord) -> bool:
    if record.placement is not Placement.ALL or path.endswith((".safetensors", ".pt")):
        return False
    if not (folder / path).is_file():
        return path != TRAINER_STATE  # Nothing can be resumed without it, so its loss is damage.
    return files.sync_and_checksum(folder / path) != record.digest


def _tensors_in(path: str, tensors: Mapping[TensorKey, StoredTensor]) -> list[TensorKey]:
    return [
        key
        for key, tensor in tensors.items()
        for extent in tensor.extents
        # The first test is only a shortcut, since an extent may have a thousand paths.
        if path.startswith(extent.file.partition("*")[0]) and path in extent.paths()
    ]


def _digest_in_order(header: Header, path: Path) -> Digest | None:
    """Return the digest that a safetensors file would have with these tensors in this order, if it has them all."""
    found = safetensors_file.read_header(path)
    if any(name not in found or found[name].spec != spec for name, spec in header.items()):
        return None
    checksums = Checksums()
    checksums.update(safetensors_file.encode_header(header))
    for name, spec in header.items():
        for chunk in Region.whole(spec.nbytes).chunks(WINDOW):
            buffer = memoryview(bytearray(chunk.numel))
            files.read_into(path, found[name].offset + chunk.start, buffer)
            checksums.update(buffer)
    return checksums.digest()
