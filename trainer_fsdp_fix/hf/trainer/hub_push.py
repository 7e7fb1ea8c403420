"""Pushes a checkpoint to the Hub with stock's `_push_from_checkpoint`, also after a save in the background.

That method copies the model's files into the output folder, and then starts uploads that go on in a thread of the Hub's
client. After a background save, the part of it that uses live objects runs at once, and the rest runs as a hook.
"""

import copy
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from trainer_fsdp_fix.checkpoint.save.hook_queue import HookQueue
from trainer_fsdp_fix.hf.patches import trackers
from trainer_fsdp_fix.hf.patches.overlay import Overlay
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.messages import logger

LANE = "push_to_hub"


def has_own_push(context: TrainerContext) -> bool:
    """Return whether the script pushes in its own way, which may read the live trainer or use collectives."""
    return context.overrides("_push_from_checkpoint")


def callback_before_push(trainer: Trainer) -> str | None:
    """Name a callback whose `on_push_begin` runs after each save, and may expect the finished folder."""
    stock = getattr(TrainerCallback, "on_push_begin", None)  # transformers 4 has no such event.
    if stock is None or not trainer.args.push_to_hub or trainer.args.hub_strategy == "end":
        return None
    for callback in trainer.callback_handler.callbacks:
        is_own = getattr(getattr(callback, "on_push_begin", None), "__func__", None) is not stock
        if is_own and trackers.tracker_of(callback, "on_push_begin") != "TrackioCallback":
            return type(callback).__name__
    return None


def push_now(context: TrainerContext, folder: Path, queue: HookQueue) -> None:
    """Push a committed checkpoint from this thread, as stock does."""
    trainer, before = context.trainer, _uploads(context.trainer)
    trainer._push_from_checkpoint(str(folder))
    _follow_uploads(context, folder, queue, before)


def is_due(trainer: Trainer, queue: HookQueue) -> bool:
    """Return whether stock would push from this rank now. It leaves a checkpoint out while the last push goes on."""
    args = trainer.args
    if not args.push_to_hub or args.hub_strategy == "end" or not trainer.is_world_process_zero():
        return False
    return args.hub_always_push or not (queue.is_busy(LANE) or any(not one.done() for one in _uploads(trainer)))


def postponed_push(
    context: TrainerContext, folder: Path, queue: HookQueue, args: TrainingArguments, state: TrainerState
) -> Callable[[], None]:
    """Begin a push on the training thread, and return the rest of it. `args` and `state` are copies, as of the save."""
    trainer = context.trainer
    if on_push_begin := getattr(trainer.callback_handler, "on_push_begin", None):
        on_push_begin(trainer.args, trainer.state, trainer.control)
    if trainer.processing_class is not None:  # A tokenizer cannot be saved while another thread uses it.
        trainer.processing_class.save_pretrained(str(args.output_dir))
    no_callbacks = copy.copy(trainer.callback_handler)
    no_callbacks.callbacks = []
    at_save = Overlay(trainer, args=args, state=state, processing_class=None, callback_handler=no_callbacks)

    def push() -> None:
        before = _uploads(trainer)
        Trainer._push_from_checkpoint(cast(Trainer, at_save), str(folder))
        _follow_uploads(context, folder, queue, before)

    return push


def _uploads(trainer: Trainer) -> list[Future[Any]]:
    return list(getattr(getattr(trainer, "push_in_progress", None), "jobs", ()))


def _follow_uploads(context: TrainerContext, folder: Path, queue: HookQueue, before: list[Future[Any]]) -> None:
    """Keep the checkpoint for the uploads that have begun since `before`, if they may read it, and log their errors."""
    reads_folder = context.trainer.args.hub_strategy in ("checkpoint", "all_checkpoints") or has_own_push(context)

    def log_error(upload: Future[Any]) -> None:  # Stock trains on after a failed upload too, but says nothing.
        if not upload.cancelled() and (error := upload.exception()):
            logger.warning("The push of %s to the Hub has failed: %s: %s", folder.name, type(error).__name__, error)

    for upload in _uploads(context.trainer):
        if upload not in before:
            upload.add_done_callback(log_error)
            if reads_folder:
                queue.keep_until_done(folder.name, "the upload to the Hub", upload)
