"""Turns each rank's `resume_from_checkpoint` into one checkpoint for all of them."""

import os
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.naming import step_of
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, UnreadableCheckpointError
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.messages import logger

ResumeArgument = str | os.PathLike[str] | bool | None


def open_requested(context: TrainerContext, argument: ResumeArgument) -> OpenCheckpoint | None:
    """Open the checkpoint to resume from, if any rank asks for one. Every rank must call it.

    Ranks that name different `checkpoint-N`s, or none, have each looked for the last one on their own disk. They get
    the last one of all disks.
    """
    path = None if not argument or argument is True else Path(argument).expanduser().absolute()
    requests = context.ranks.gather("resume", path or bool(argument))
    if not any(requests):
        return None
    paths = [request for request in requests if isinstance(request, Path)]
    all_agree = len(paths) == len(requests) and len({other.name for other in paths}) == 1
    if not all_agree and all(step_of(other.name) is not None for other in paths):
        return _open_latest(context, path.parent if path else Path(context.trainer.args.output_dir or "."))
    return _open_named(context, path or paths[0])


def _open_latest(context: TrainerContext, root: Path) -> OpenCheckpoint:
    latest = context.manager.latest(root, needs_optimizer=not context.config.allow_fresh_optimizer)
    return latest.require(root, context.ranks)


def _open_named(context: TrainerContext, path: Path) -> OpenCheckpoint:
    try:
        checkpoint = context.manager.open(path)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(f"{error} {_name_another(context, path)}") from None
    _warn_of_doubtful_choice(context, checkpoint)
    return checkpoint


def _name_another(context: TrainerContext, damaged: Path) -> str:
    try:
        good = context.manager.latest(damaged.parent, skip=[damaged.name]).checkpoint
    except CheckpointError as error:
        return f"Beside it, {error}"
    if good is None:
        return "No checkpoint beside it is whole."
    return f"The newest good checkpoint is {good.folder.name}: resume from that."


def _warn_of_doubtful_choice(context: TrainerContext, checkpoint: OpenCheckpoint) -> None:
    """Warn of a checkpoint that a script may have picked for its step alone, as `get_last_checkpoint` does."""
    entry, advice = checkpoint.entry, "resume_from_checkpoint=True takes the newest good one."
    if entry is None:
        return
    if not entry.finite and context.ranks.is_main:
        logger.warning("%s has values that are not finite. %s", checkpoint.folder, advice)
    if step_of(entry.name) is None:
        return
    try:
        history = context.manager.folders.history(checkpoint.folder.parent)
    except UnreadableCheckpointError:  # The checkpoint itself has been read.
        return
    if history.line and entry.name not in [other.name for other in history.line] and context.ranks.is_main:
        newest = history.line[0].name
        logger.warning("%s is not on the line that was trained last, which ends at %s. %s", entry.name, newest, advice)
