"""Turns each rank's `resume_from_checkpoint` into one checkpoint for all of them."""

import os
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.recovery import recover_folder
from trainer_fsdp_fix.checkpoint.load import opening
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.errors import DamagedCheckpointError, NoCheckpointError
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.storage.folders import step_of

ResumeArgument = str | os.PathLike[str] | bool | None


def choose(context: TrainerContext, wish: ResumeArgument) -> Checkpoint | None:
    """A collective. Ranks that disagree looked for the last checkpoint on their own disks, and get the last of all."""
    ranks, output_dir = context.ranks, Path(context.trainer.args.output_dir)
    path = None if not wish or wish is True else Path(wish).expanduser().absolute()
    wishes = ranks.gather("resume", path or bool(wish))
    paths = [other for other in wishes if isinstance(other, Path)]
    if not any(wishes):
        return None
    same_step = len(paths) == len(wishes) and len({other.name for other in paths}) == 1
    if not same_step and all(step_of(other.name) is not None for other in paths):
        return _newest(context, path.parent if path else output_dir)
    return _named(context, path or paths[0])


def _newest(context: TrainerContext, root: Path) -> Checkpoint:
    checkpoint, damaged = opening.newest_good(root, context.ranks, copy_count=context.config.copy_count)
    if checkpoint is None and damaged:
        raise DamagedCheckpointError(f"no checkpoint is whole: {listing(damaged.values(), 3, ' ')}")
    if checkpoint is None:
        shown = context.ranks.broadcast("root", root)
        raise NoCheckpointError(f"No valid checkpoint found in output directory ({shown}), on any node.")
    if root.resolve() == context.root.resolve():
        context.damaged.update(damaged)
    if damaged and context.ranks.is_main:
        logger.warning(
            "Resuming from %s, the newest whole checkpoint: %s", checkpoint.folder, " ".join(damaged.values())
        )
    return checkpoint


def _named(context: TrainerContext, path: Path) -> Checkpoint:
    recover_folder(path, context.ranks)
    try:
        return opening.open_checkpoint(path, context.ranks, copy_count=context.config.copy_count)
    except DamagedCheckpointError as error:
        good = opening.newest_good(path.parent, context.ranks, copy_count=None, skip=[path.name])[0]
        remedy = (
            f"The newest good checkpoint is {good.folder.name}: resume from that."
            if good
            else "No checkpoint beside it is whole."
        )
        raise DamagedCheckpointError(f"{error} {remedy}") from None
