"""What the `copy` command does: copies a checkpoint to a folder or a store, and checks every byte."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.messages import listing, progress
from trainer_fsdp_fix.tools import new_folder
from trainer_fsdp_fix.tools.copy_source import CopySource
from trainer_fsdp_fix.tools.copy_target import CopyTarget
from trainer_fsdp_fix.tools.copy_upload import upload
from trainer_fsdp_fix.tools.discovery import Discovery, Place
from trainer_fsdp_fix.tools.stored_files import StoredFiles


class CopyReport(NamedTuple):
    """What was copied. The fields are the keys of `--json`."""

    checkpoint: str
    source: str
    target: str
    size: int
    copied: bool
    """False if the target was a whole copy already."""
    left_out: list[str]
    """The files that lie in the checkpoint's folder and are not in its manifest."""
    notes: list[str]
    skipped: list[str]
    """What is wrong with each newer checkpoint that could not be copied."""


def copy(places: Sequence[Place], typed_target: str) -> CopyReport:
    """Copy the newest whole checkpoint in `places`. The copy passes for whole only once all checksums have matched.

    Raises:
        DamagedCheckpointError: If the source is damaged, or the target is a damaged copy of it.
        CheckpointError: If the target holds anything else.
    """
    source = CopySource(places)
    target = CopyTarget.of(typed_target, source)
    if not target.takes_uploads:
        new_folder.remove_killed_attempts(Path(target.location))
    present = target.look()
    if present.has_manifest:
        _require_whole_copy(source, target, present)
    else:
        _transfer(source, target, present)
    return CopyReport(
        checkpoint=source.found.name,
        source=source.location,
        target=target.location,
        size=source.record.size,
        copied=not present.has_manifest,
        left_out=source.found.unlisted_files(),
        notes=_notes(source, target),
        skipped=source.skipped,
    )


def _transfer(source: CopySource, target: CopyTarget, present: Contents) -> None:
    try:
        with progress(f"Copying {source.found.name}", source.record.size) as advance:
            if target.takes_uploads:
                upload(source, target, present, advance)
            else:
                with new_folder.publishing(Path(target.location), source.record) as folder:
                    source.write_into(folder, advance)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(
            f"{source.location} is damaged, and was not copied: {str(error).rstrip('.')}. Name an earlier checkpoint."
        ) from error


def _require_whole_copy(source: CopySource, target: CopyTarget, present: Contents) -> None:
    """Raise unless the checkpoint at the target has every byte that the copy would have."""
    advice = "copy overwrites nothing. Move it, or name a new folder."
    if present.summary is None or present.summary.save_id != source.record.save_id:
        what = "another checkpoint" if present.summary else f"a {MANIFEST} that this release cannot read"
        raise CheckpointError(f"{target.location} holds {what}, and {advice}")
    theirs = present.manifest().files
    differing = [p for p, one in source.record.files.items() if p not in theirs or theirs[p].digest != one.digest]
    if differing:
        raise CheckpointError(
            f"{target.location} holds another revision of this checkpoint, which differs in {listing(differing, 3)}, "
            f"and {advice}"
        )
    files = StoredFiles(target.store, present, source.record)
    with progress(f"Checking {target.name}", source.record.size) as advance:
        faults = [fault for path in source.record.files if (fault := files.read(path, advance))]
    if faults:
        raise DamagedCheckpointError(f"the earlier copy is damaged: {listing(faults, 4, ' ')} {advice}")


def _notes(source: CopySource, target: CopyTarget) -> list[str]:
    found = source.found
    notes = [*found.problems, *source.discovery.notes]
    if not found.entry.finite:
        notes.append(f"{found.name} has values that are not finite.")
    if Naming.of(target.name):
        notes += _notes_on_a_resume(target)
    elif Naming.of(source.name_in_a_run):
        notes.append(
            f"A resume finds it only if it is given {target.location}. To put a checkpoint into a run's folder, end "
            "TARGET with a slash."
        )
    return notes


def _notes_on_a_resume(target: CopyTarget) -> list[str]:
    """Say if a resume in the folder around the copy would not begin with it."""
    root = target.store.location
    try:
        history = Discovery([root if urls.is_url(root) else Path(root)]).history
        history.require_certain()
    except (CheckpointError, OSError) as error:
        return [f"A resume in {root} would stop: {error}"]
    newest = next((entry.name for entry in history.line if entry.has_weights), target.name)
    return [] if newest == target.name else [f"The newest checkpoint in {root}, which a resume takes, is {newest}."]
