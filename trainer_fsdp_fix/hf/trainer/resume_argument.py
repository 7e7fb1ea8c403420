"""Turns each rank's `resume_from_checkpoint` into one checkpoint for all of them."""

import os
from pathlib import Path
from typing import NamedTuple

from transformers.trainer_utils import get_last_checkpoint

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.checkpoint.catalog.entry import require_all_readable
from trainer_fsdp_fix.checkpoint.catalog.naming import step_of
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint
from trainer_fsdp_fix.checkpoint.remote.by_url import CheckpointAtUrl
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, UnreadableCheckpointError
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.messages import logger

ResumeArgument = str | os.PathLike[str] | bool | None

_WORDS = {"true": True, "latest": True, "false": False, "none": False}


class Requested(NamedTuple):
    """Where training starts."""

    checkpoint: OpenCheckpoint | None
    starting_point: str | None = None
    """Under `auto_resume`, the path that `train()` was given. Checkpoints record it, since a restart gives it again."""


def open_requested(context: TrainerContext, argument: ResumeArgument) -> Requested:
    """Open the checkpoint to resume from, if any rank or `auto_resume` asks for one. Every rank must call it.

    Ranks that name different `checkpoint-N`s, or none, have each looked for the last one on their own disk. They get
    the last one of all disks.
    """
    argument, output_dir = _meaning_of(argument, context), Path(context.trainer.args.output_dir or ".")
    is_automatic = context.config.auto_resume and context.output_dir.trial is None
    if url := _url_of(argument, context):
        starting_point = url if is_automatic else None
        if starting_point and _has_started_from(context, starting_point, output_dir):
            return Requested(_open_latest(context, output_dir), starting_point)
        return Requested(_open_url(context, url), starting_point)
    path = None if not argument or argument is True else Path(argument).expanduser().absolute()
    starting_point = _starting_point(context, path) if is_automatic else None
    if is_automatic and path and _was_found_by_the_script(context, path, output_dir):
        path = None
    requests = context.ranks.gather("resume", path or bool(argument) or is_automatic)
    if not any(requests):
        return Requested(None)
    paths = [request for request in requests if isinstance(request, Path)]
    all_agree = len(paths) == len(requests) and len({other.name for other in paths}) == 1
    if not all_agree and all(step_of(other.name) is not None for other in paths):
        root = path.parent if path else output_dir
        return Requested(_open_latest(context, root, may_be_empty=is_automatic and not paths), starting_point)
    if starting_point and _has_started_from(context, starting_point, output_dir):
        return Requested(_open_latest(context, output_dir), starting_point)
    return Requested(_open_named(context, path or paths[0]), starting_point)


def _meaning_of(argument: ResumeArgument, context: TrainerContext) -> ResumeArgument:
    """Turn text such as `True` or `latest` into a bool, unless any rank has a folder of that name."""
    word = argument.strip().lower() if isinstance(argument, str) else ""
    is_folder = word in _WORDS and os.path.isdir(str(argument))
    if any(context.ranks.gather_counts("is a folder", is_folder)):
        return argument
    return _WORDS.get(word, argument)


def _url_of(argument: ResumeArgument, context: TrainerContext) -> str | None:
    """Return the first URL that any rank was given. Every rank must call it."""
    with context.ranks.together("resume"):
        mine = urls.location_of(str(argument)) if urls.is_url(argument) else None
        return next(filter(None, context.ranks.gather("URL", mine)), None)


def _starting_point(context: TrainerContext, path: Path | None) -> str | None:
    """Return the first path that any rank was given, in the form that checkpoints record. Every rank must call it.

    One that does not come from `--resume_from_checkpoint` is marked. It may be what `get_last_checkpoint` has found,
    and a later rollback to that checkpoint must not be taken for a restart.
    """
    mark = "" if context.trainer.args.resume_from_checkpoint else " (from the script)"
    return next(filter(None, context.ranks.gather("starting point", f"{path}{mark}" if path else None)), None)


def _was_found_by_the_script(context: TrainerContext, path: Path, output_dir: Path) -> bool:
    """Return whether a path is what `get_last_checkpoint` gives, which may be damaged or left behind by a rollback."""
    if context.trainer.args.resume_from_checkpoint or not output_dir.is_dir():
        return False
    last = get_last_checkpoint(str(output_dir))
    return last is not None and Path(last).absolute() == path


def _has_started_from(context: TrainerContext, starting_point: str, output_dir: Path) -> bool:
    """Return whether an earlier job resumed from `starting_point` and has saved since. Every rank must call it."""
    history = context.manager.history(output_dir)
    require_all_readable(history.entries)
    return history.tip is not None and history.tip.starting_point == starting_point


def _open_latest(context: TrainerContext, root: Path, *, may_be_empty: bool = False) -> OpenCheckpoint | None:
    latest = context.manager.latest(root, needs_optimizer=not context.config.allow_fresh_optimizer)
    if may_be_empty and latest.has_none:
        return None
    return latest.require(root, context.ranks)


def _open_named(context: TrainerContext, path: Path) -> OpenCheckpoint:
    try:
        checkpoint = context.manager.open(path)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(f"{error} {_name_another(context, path)}") from None
    _warn_of_doubtful_choice(context, checkpoint)
    return checkpoint


def _open_url(context: TrainerContext, url: str) -> OpenCheckpoint:
    """Download a checkpoint into the output folder, where it is one among the others from then on."""
    found = CheckpointAtUrl.find(url, context.ranks)
    checkpoint = _open_named(
        context, found.fetch_into(context.output_dir.root, context.ranks, context.config.copy_count)
    )
    checkpoint.url = url
    return checkpoint


def _name_another(context: TrainerContext, damaged: Path) -> str:
    """Return a sentence that names a good checkpoint beside a damaged one, or says that there is none."""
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
        history = context.manager.history(checkpoint.folder.parent)
    except UnreadableCheckpointError:  # The checkpoint itself has been read.
        return
    if history.line and entry.name not in [other.name for other in history.line] and context.ranks.is_main:
        newest = history.line[0].name
        logger.warning("%s is not on the line that was trained last, which ends at %s. %s", entry.name, newest, advice)
