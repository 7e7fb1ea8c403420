"""What the `export` command does: picks a checkpoint, and publishes a new folder with its model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import Transaction
from trainer_fsdp_fix.checkpoint.load import migration
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, NewerFormatError
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.folders import Purpose
from trainer_fsdp_fix.tools.config_shapes import examine
from trainer_fsdp_fix.tools.export_model import ExportOptions, write_model
from trainer_fsdp_fix.tools.export_resumable import write_training_state
from trainer_fsdp_fix.tools.inspection import Found, discover


class ExportReport(NamedTuple):
    """What was exported. The fields are the keys of `--json`."""

    checkpoint: str
    source: str
    """The file or folder in the checkpoint that the weights were taken from."""
    out: Path
    size: int
    notes: list[str]


def export(paths: Sequence[Path], out: Path, options: ExportOptions, on_skip: Callable[[str], None]) -> ExportReport:
    """Write the model of the last usable checkpoint in `paths` to the new folder `out`, all of it or nothing.

    `on_skip` is told of each later checkpoint that cannot be used.

    Raises:
        DamagedCheckpointError: If no checkpoint has whole weights.
        CheckpointError: If the checkpoint does not allow what `options` ask for.
    """
    found = _last_usable(paths, on_skip, resumable=options.resumable)
    if any(out.is_relative_to(folder.resolve()) for folder in found.folders):
        raise CheckpointError(f"{out} lies inside the checkpoint. Name a folder beside it.")
    if not (found.source and found.can_read(MODEL)):
        raise DamagedCheckpointError(
            f"{found.name} has no whole weights, so nothing can be rescued from it: {listing(found.problems, 4, ' ')} "
            "Use an earlier checkpoint."
        )
    source, ranks = migration.migrate(found.source), found.source.ranks
    transaction = Transaction(out, Mode.CREATE, Purpose.EXPORT, source.files.topology, ranks)
    try:
        transaction.begin(ranks)
        written = write_model(found, source, transaction.folder, options)
        if options.resumable:
            write_training_state(found, source, written.model, transaction.folder)
        for path in files.walk(transaction.folder):
            files.sync(transaction.folder / path)
        transaction.commit(ranks)
    except BaseException:
        transaction.abort()
        raise
    size = sum((out / path).stat().st_size for path in files.walk(out))
    return ExportReport(found.name, written.origin, out, size, _notes(found, source, out, options))


def _last_usable(paths: Sequence[Path], on_skip: Callable[[str], None], *, resumable: bool) -> Found:
    """Return the usable checkpoint with the highest step, or the one with the lowest if none is usable."""
    for candidate in reversed(discover(paths)):
        found = examine(candidate, checksums=True)
        if found.is_newer:
            raise NewerFormatError(found.problems[0])
        if not found.can_read(MODEL):
            on_skip(f"{found.name} has no whole weights.")
        elif resumable and (found.half_written or found.bad_files or not found.can_read(OPTIMIZER)):
            on_skip(f"{found.name} cannot be resumed.")
        else:
            break
    return found


def _notes(found: Found, source: CheckpointSource, out: Path, options: ExportOptions) -> list[str]:
    notes = list(found.problems)
    if doubt := migration.doubt_about(source):
        notes.append(doubt)
    if not any(out.glob("*config.json")):
        notes.append(
            "There is no config, so the tensors keep their stored names. For a transformers model, pass --base."
        )
    if options.resumable and source.info.global_batch:
        notes.append(f"Resume with a global batch of {source.info.global_batch}, using gradient_accumulation_steps.")
    return notes
