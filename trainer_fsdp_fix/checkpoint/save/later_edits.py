"""Takes into a committed checkpoint the changes that the script's `on_save` callbacks have made to its files."""

import contextlib
import dataclasses

from trainer_fsdp_fix.checkpoint.lifecycle.amendment import Edits, amend, check_edit
from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave, stamp_files
from trainer_fsdp_fix.checkpoint.save.copier import Copier
from trainer_fsdp_fix.checkpoint.save.file_index import FileIndex, merge_reports
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.storage import files


def accept_later_edits(saved: CommittedSave, copier: Copier, ranks: Ranks) -> CommittedSave:
    """Checksum and copy the files that have changed, and amend the manifest. Every rank must call it."""
    with ranks.together(f"record the changes to {saved.folder.name}"):
        ranks.barrier("callbacks done")
        reports = ranks.gather("edits", _edits_on_this_disk(saved))
        changed = {path for report in reports for path in report}
        if not changed:
            return saved
        remaining = ({path: record for path, record in report.items() if record} for report in reports)
        rewritten = merge_reports(enumerate(remaining), saved.topology)
        unchanged = {path: record for path, record in saved.manifest.files.items() if path not in changed}
        records = {**unchanged, **rewritten.records}
        locations = {path: rewritten.locations.get(path) or saved.locations[path] for path in records}
        index = copier.add_copies(saved.folder, FileIndex(records, locations), saved.topology, ranks)
        amended = saved.manifest
        if saved.topology.is_first_on_disk:
            amended = amend(saved.folder, saved.manifest, {path: index.records.get(path) for path in changed})
        return dataclasses.replace(
            saved,
            manifest=ranks.broadcast("amended manifest", amended),
            locations=index.locations,
            stamps=stamp_files(saved.folder, index.locations, saved.topology),
        )


def note_edits_locally(saved: CommittedSave) -> None:
    """Amend this disk's manifest at once, without the other ranks, so that the folder is whole for whatever comes next.

    An edit that cannot be accepted is left for `accept_later_edits`, which raises on all ranks.
    """
    with contextlib.suppress(CheckpointError, OSError):
        if edits := _edits_on_this_disk(saved):
            amend(saved.folder, saved.manifest, edits)


def _edits_on_this_disk(saved: CommittedSave) -> Edits:
    changed = [path for path, stamp in saved.stamps.items() if files.stamp(saved.folder / path) != stamp]
    present = manifest.read_summary(saved.folder) if changed else None
    if present is None or present.save_id != saved.manifest.save_id:  # The script has moved the checkpoint elsewhere.
        return {}
    record = saved.manifest
    return {
        path: check_edit(saved.folder, path, record.files[path], record.tensors, saved.headers.get(path))
        for path in changed
    }
