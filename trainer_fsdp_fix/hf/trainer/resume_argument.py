"""Turns each rank's `resume_from_checkpoint` into one checkpoint for all of them."""

import os
from pathlib import Path

from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint, open_latest
from trainer_fsdp_fix.errors import DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.storage.folders import step_of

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
    checkpoint, damaged = context.manager.latest(root)
    if checkpoint is None and damaged:
        raise DamagedCheckpointError(f"no checkpoint is whole: {listing(damaged.values(), 3, ' ')}")
    if checkpoint is None:
        shown = context.ranks.broadcast("root", root)
        raise NoCheckpointError(f"No valid checkpoint found in output directory ({shown}), on any node.")
    if damaged and context.ranks.is_main:
        problems = " ".join(damaged.values())
        logger.warning("Resuming from %s, the newest whole checkpoint: %s", checkpoint.folder, problems)
    return checkpoint


def _open_named(context: TrainerContext, path: Path) -> OpenCheckpoint:
    try:
        return context.manager.open(path)
    except DamagedCheckpointError as error:
        remedy = "No checkpoint beside it is whole."
        if good := open_latest(path.parent, context.ranks, skip=[path.name]).checkpoint:
            remedy = f"The newest good checkpoint is {good.folder.name}: resume from that."
        raise DamagedCheckpointError(f"{error} {remedy}") from None
