"""Records intended changes to a checkpoint's files in its manifest, so that they do not count as damage.

No change is accepted that would alter a tensor which a resume reads: it would no longer go with the optimizer's state.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.catalog.optimizer_files import is_training_state
from trainer_fsdp_fix.checkpoint.lifecycle.claim import taken_over
from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats import manifest, safetensors_file, trainer_state
from trainer_fsdp_fix.formats.filenames import TRAINER_STATE, TRAINING_ARGS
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

# Files in which other code keeps tensors, or says where they are. Whether an edit has changed those cannot be told.
_TENSOR_FILES = (".safetensors", ".pt", ".pth", ".bin", ".pkl", ".ckpt", ".npy", ".npz", ".index.json")


class Acceptance(NamedTuple):
    """The files whose changes `accept_edits` has recorded, and why it has refused the others."""

    accepted: list[str]
    refused: list[str]


def read_if_valid(folder: Path) -> Manifest | None:
    """Return the manifest of `folder`, or `None` if it has none or a corrupt one. Any other failure is raised."""
    with contextlib.suppress(DamagedCheckpointError):
        return manifest.read(folder)
    return None


def amend(folder: Path, record: Manifest, edits: Edits) -> Manifest:
    """Give the checkpoint in `folder` a new revision of `record` that includes `edits`, and return that manifest."""
    present = read_if_valid(folder)
    if present and present.save_id != record.save_id:
        raise taken_over(folder)
    kept = {path: entry for path, entry in {**record.files, **edits}.items() if entry}
    amended = dataclasses.replace(record, revision=(present or record).revision + 1, files=kept)
    manifest.write(amended, folder)
    return amended


def accept_edits(folder: Path) -> Acceptance:
    """Amend a checkpoint so that its small files without tensors count as they are now."""
    record, outcome = read_if_valid(folder), Acceptance([], [])
    if record is None:
        return outcome
    for path, entry in record.files.items():
        if entry.placement is not Placement.ALL or is_training_state(path) or not _differs(folder / path, entry):
            continue
        if objection := _objection_to_edit(folder, path):
            outcome.refused.append(objection)
        else:
            outcome.accepted.append(path)
    if outcome.accepted:
        amend(folder, record, check_edits(folder, record, outcome.accepted))
    return outcome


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


def _differs(path: Path, record: FileRecord) -> bool:
    return not path.is_file() or files.sync_and_checksum(path) != record.digest


def _objection_to_edit(folder: Path, path: str) -> str | None:
    """Say why a changed or deleted file cannot have been meant."""
    if path.endswith(_TENSOR_FILES) and path != TRAINING_ARGS:
        return f"{folder / path} holds tensors or says where they are, so no change to it is accepted."
    if not (folder / path).is_file():
        return f"{folder / path} is missing, and a resume needs it." if path == TRAINER_STATE else None
    try:
        if path == TRAINER_STATE:
            trainer_state.read(folder / path)
        elif path.endswith(".json"):
            json.loads((folder / path).read_bytes())
    except DamagedCheckpointError as error:
        return str(error)
    except (ValueError, RecursionError) as error:
        return f"{folder / path} is cut short, or is not JSON ({error})."
    return None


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
