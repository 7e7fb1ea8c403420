"""Recognises a folder that a run has used as its `remote`, by the receipts that uploads leave there."""

from pathlib import Path

from trainer_fsdp_fix.formats.receipt import checkpoint_of
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.stores.base import UPLOADS


def is_remote(root: Path) -> bool:
    """Return whether checkpoints have been uploaded to a folder."""
    return (root / UPLOADS).is_dir()


def uploaded_names(root: Path) -> set[str]:
    """Return the names of the uploads to a folder, finished or not."""
    return {name for child in folders.children(root / UPLOADS) if (name := checkpoint_of(child.name))}


def is_upload(folder: Path) -> bool:
    """Return whether an upload has written a checkpoint's folder."""
    return folder.name in uploaded_names(folder.parent)
