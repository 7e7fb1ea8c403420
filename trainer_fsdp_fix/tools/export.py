"""What the `export` command does: picks a checkpoint, and publishes a new folder with its model."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.catalog.entry import Status
from trainer_fsdp_fix.checkpoint.load import migration
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.state import registered
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.tools import new_folder
from trainer_fsdp_fix.tools.config_shapes import examine
from trainer_fsdp_fix.tools.discovery import AnyCandidate, Discovery, Place
from trainer_fsdp_fix.tools.export_download import ExportDownload
from trainer_fsdp_fix.tools.export_model import ExportOptions, is_metadata, write_model
from trainer_fsdp_fix.tools.export_resumable import require_resumable, write_training_state
from trainer_fsdp_fix.tools.inspection import Found
from trainer_fsdp_fix.tools.merge_lora import write_merged_model
from trainer_fsdp_fix.tools.newest import first_usable, newest_first
from trainer_fsdp_fix.tools.store_discovery import StoredCandidate


class ExportReport(NamedTuple):
    """What was exported. The fields are the keys of `--json`."""

    checkpoint: str
    source: str
    """The file or folder in the checkpoint that the weights were taken from."""
    out: Path
    size: int
    notes: list[str]
    skipped: list[str]
    """What is wrong with each newer checkpoint that could not be exported."""


def export(places: Sequence[Place], out: Path, options: ExportOptions, *, best: bool = False) -> ExportReport:
    """Write the model of the newest usable checkpoint in `places` to the new folder `out`, all of it or nothing.

    With `best`, it takes the run's best checkpoint or none.

    Raises:
        DamagedCheckpointError: If no checkpoint has whole weights.
        CheckpointError: If the checkpoint does not allow what `options` ask for.
    """
    discovery = Discovery(places)
    discovery.history.require_certain()
    candidates = [discovery.candidates[_name_of_best(discovery)]] if best else newest_first(discovery)
    new_folder.remove_killed_attempts(out)
    with _choosing(candidates, out, resumable=options.resumable) as (found, skipped):
        if any(out.is_relative_to(folder.resolve()) for folder in found.folders):
            raise CheckpointError(f"{out} lies inside the checkpoint. Name a folder beside it.")
        source = migration.migrate(_require_usable(found, resumable=options.resumable))
        with new_folder.publishing(out) as folder:
            write = write_merged_model if options.merge_lora else write_model
            written = write(found, source, folder, options)
            if options.resumable:
                write_training_state(found, source, written.model, folder)
        notes = [*_notes(found, source, out, options), *discovery.notes]
    size = sum((out / path).stat().st_size for path in files.walk(out))
    if skipped:
        notes.insert(0, f"This is {found.name}, and NOT the newest checkpoint: {listing(skipped, 4, ' ')}")
    return ExportReport(found.name, written.origin, out, size, notes, skipped)


def _name_of_best(discovery: Discovery) -> str:
    if discovery.catalog is None:
        raise CheckpointError("--best chooses among the checkpoints of a run. Name the output folder around them.")
    step = discovery.retention().best
    if step is None:
        raise CheckpointError("the run has recorded no best checkpoint. It does if metric_for_best_model is set.")
    entry = next((entry for entry in discovery.history.line if entry.number == step), None)
    if entry is None:
        raise DamagedCheckpointError(f"the run's best checkpoint, that of step {step}, is gone.")
    return entry.name


@contextlib.contextmanager
def _choosing(candidates: Sequence[AnyCandidate], out: Path, *, resumable: bool) -> Iterator[tuple[Found, list[str]]]:
    """Yield what `first_usable` returns. A checkpoint in a store is downloaded beside `out`, for the block only."""
    objection_to = functools.partial(_objection_to, resumable=resumable)
    stored = {one.name: one for one in candidates if isinstance(one, StoredCandidate)}
    if not stored:
        yield first_usable((examine(one, checksums=True) for one in candidates), objection_to)
        return
    with new_folder.scratch_beside(out) as scratch:
        download = ExportDownload(scratch, resumable=resumable)

        def fetch_if_promising(candidate: StoredCandidate) -> Found | None:
            listed = examine(candidate, checksums=False)
            # A file that has been overwritten may have the same content. Only its checksums tell.
            if listed and listed.entry.finite and (listed.bad_files or objection_to(listed) is None):
                return download.fetch(candidate)
            return listed

        found, skipped = first_usable(map(fetch_if_promising, stored.values()), objection_to)
        _require_usable(found, resumable=resumable)
        yield download.readable(found, stored[found.name]), skipped


def _objection_to(found: Found, *, resumable: bool) -> str | None:
    if not found.can_read(MODEL):
        return f"{found.name} has no whole weights."
    if resumable and (found.status is Status.INCOMPLETE or found.bad_files or not found.can_read(OPTIMIZER)):
        return f"{found.name} cannot be resumed."
    return None


def _require_usable(found: Found, *, resumable: bool) -> CheckpointSource:
    if found.contents and found.contents.refusal:
        raise DamagedCheckpointError(f"{found.contents.refusal}. To rescue the weights, download it and export that.")
    if not (found.source and found.can_read(MODEL)):
        raise DamagedCheckpointError(
            f"{found.name} has no whole weights, so nothing can be rescued from it: {listing(found.problems, 4, ' ')} "
            "Use an earlier checkpoint."
        )
    if resumable:
        require_resumable(found, found.source)
    return found.source


def _notes(found: Found, source: CheckpointSource, out: Path, options: ExportOptions) -> list[str]:
    notes = list(found.problems)
    if not found.entry.finite:
        notes.append(f"{found.name} has values that are not finite.")
    if found.contents and (unlisted := list(filter(is_metadata, found.unlisted_files()))):
        notes.append(f"Not in the manifest, and so not downloaded: {listing(unlisted)}.")
    if doubt := migration.doubt_about(source):
        notes.append(doubt)
    if not any(out.glob("*config.json")):
        notes.append(
            "There is no config, so the tensors keep their stored names. For a transformers model, pass --base."
        )
    if options.resumable and (names := sorted(registered.names_in(source))):
        notes.append(f"Stock Trainer cannot restore registered state, so this is left out: {listing(names)}.")
    if options.resumable and source.info.global_batch:
        notes.append(f"Resume with a global batch of {source.info.global_batch}, using gradient_accumulation_steps.")
    return notes
