"""Finds out which checkpoints a folder holds, and what state each is in."""

import contextlib
from pathlib import Path

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, NewerFormatError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.filenames import MANIFEST, RNG_STATE, for_rank, optimizer_metadata
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.sharding.names import OPTIMIZER
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.faults import FaultKind, find_fault

_FILES_ONLY_WE_WRITE = (MANIFEST, for_rank(RNG_STATE, 0), optimizer_metadata(OPTIMIZER))


def is_newer(folder: Path) -> bool:
    """Return whether a later release wrote a checkpoint. Such a folder is never renamed, replaced or deleted."""
    try:
        manifest.read(folder)
    except CheckpointError as error:
        return isinstance(error, NewerFormatError)
    return False


def refuse_newer(target: Path) -> None:
    """Raise if saving to `target` would overwrite a checkpoint that a later release wrote."""
    if is_newer(target):
        raise NewerFormatError(
            f"{target} is a checkpoint in a newer format than this release reads, and is not overwritten. "
            "Upgrade trainer_fsdp_fix, or save to another folder."
        )


def peek(folder: Path) -> Manifest | None:
    """Return the manifest of `folder`, if it has one that can be read."""
    with contextlib.suppress(CheckpointError):
        return manifest.read(folder)
    return None


def looks_ours(folder: Path) -> bool:
    """Return whether this package wrote a folder, even if its manifest is lost or unreadable."""
    return any((folder / path).exists() for path in _FILES_ONLY_WE_WRITE)


def is_damaged(folder: Path, record: Manifest | None, *, quick: bool = False, strict: bool = False) -> bool:
    """Return whether this disk's part of a checkpoint is known to be bad.

    Args:
        record: What `peek` returned for the folder.
        quick: Trust a file that has the right size.
        strict: Raise the error of a file that cannot be read, which otherwise counts as damage.
    """
    if record is None:
        return looks_ours(folder) and not is_newer(folder)
    for path, (digest, _, hosts) in record.files.items():
        fault = find_fault(folder / path, digest, () if quick else None)
        if fault and fault.error and strict:
            raise fault.error
        may_be_elsewhere = len(hosts) != record.info.get("domains")
        if fault and not (fault.kind is FaultKind.MISSING and may_be_elsewhere):
            return True
    return False


def names_in(root: Path, ranks: Ranks) -> list[str]:
    """Return the checkpoints that any rank sees in its `root`, highest step first. Every rank must call it."""
    with ranks.together(f"list the checkpoints in {root.name}"):
        seen = ranks.gather_distinct("checkpoints", [path.name for path in folders.checkpoints_in(root)])
    return sorted({name for names in seen.values() for name in names}, key=lambda name: -(folders.step_of(name) or 0))
