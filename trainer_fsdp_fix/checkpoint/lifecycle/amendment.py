"""Changes to a finished checkpoint that were meant, and so go into its manifest instead of counting as damage."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.catalog import peek
from trainer_fsdp_fix.checkpoint.save.file_index import recheck
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.manifest import Manifest, Placement
from trainer_fsdp_fix.storage import files


def with_changes(record: Manifest, folder: Path, paths: Iterable[str]) -> Manifest:
    """The manifest once `paths` are as they are in `folder`, or absent. Raises if a tensor would be lost or changed."""
    changed = {
        path: recheck(folder, path, record.files[path], record.tensors) for path in paths if path in record.files
    }
    return amended(record, {path: new for path, new in (record.files | changed).items() if new})


def amended(record: Manifest, records: dict[str, manifest.FileRecord]) -> Manifest:
    """Slightly newer, so that it wins over the old one on other nodes and keeps its place among the checkpoints."""
    return dataclasses.replace(record, created=record.created + 1e-3, files=records)


def accept_edits(folder: Path) -> list[str]:
    """Take the small files that hold no training state as they are now. Returns those that had changed."""
    record = peek(folder)
    if record is None:
        return []
    edited = [
        path
        for path, (digest, placement, _) in record.files.items()
        if placement == Placement.ALL
        and not path.endswith((".safetensors", ".pt"))
        and (
            files.sync_and_checksum(folder / path) != digest
            if (folder / path).is_file()
            else path != "trainer_state.json"
        )
    ]
    if edited:
        manifest.write(with_changes(record, folder, edited), folder)
    return edited
