"""The lines that rank 0 prints as training begins: what a resume has restored, and how the run will be saved."""

import logging

from trainer_fsdp_fix.backends.base import BackendKind
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.fsdp1 import FSDP1Backend
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.resume import Resume
from trainer_fsdp_fix.hf.trainer.signals import signal_callbacks
from trainer_fsdp_fix.messages import announce, logger, readable_time


def report_resume(context: TrainerContext, resume: Resume) -> None:
    """Print the checkpoint, its step and what has come back from it."""
    state = context.trainer.state
    restored = ", ".join(resume.restored()) or "what the script's own methods load"
    step = f"step {state.global_step} of {state.max_steps}"
    rescaled = f" {resume.batch.rescaled}." if resume.batch.rescaled else ""
    announce(f"{resume.checkpoint.describe_load()}. Resuming at {step} with: {restored}.{rescaled}")
    if state.global_step >= state.max_steps or resume.had_stopped_early:
        announce("No step is left, so nothing is trained. To train anew, use another output_dir.", logging.WARNING)


def report_start(context: TrainerContext, how_saves_work: str, seconds_left: float | None) -> None:
    """Print the live backend, and when and how the run saves. Warn if FSDP1's strategy is not the one asked for."""
    backend, size = backend_of(context.wrapped), context.ranks.size
    occasions = ", ".join(_occasions(context, seconds_left))
    ranks = f"{size} ranks" if size > 1 else "1 rank"
    how = "without sharding" if backend.kind is BackendKind.UNSHARDED else f"with {backend.label()}"
    uploads = f" They are uploaded to {context.config.remote}." if context.config.remote else ""
    announce(f"Training {how} on {ranks}. Checkpoints: {occasions}. {how_saves_work}{uploads}")
    plugin = getattr(context.trainer.accelerator.state, "fsdp_plugin", None)
    asked = getattr(getattr(plugin, "reshard_after_forward", None), "name", None)
    if asked and isinstance(backend, FSDP1Backend) and backend.strategy != asked:
        logger.warning(
            "The settings ask for %s, but the model is %s. accelerate takes FSDP1's strategy from the variable "
            "FSDP_SHARDING_STRATEGY: set it to %s.",
            asked,
            backend.label(),
            asked,
        )


def _occasions(context: TrainerContext, seconds_left: float | None) -> list[str]:
    trainer, config = context.trainer, context.config
    schedules = {
        "steps": f"every {trainer.state.save_steps} steps",
        "epoch": "every epoch",
        "best": "at each best step",
    }
    occasions = [text for strategy, text in schedules.items() if trainer.args.save_strategy == strategy]
    if config.save_every:
        occasions.append(f"every {readable_time(float(config.save_every))}")
    if signal_callbacks(trainer):
        occasions.append("on a signal")
    if config.save_on_error:
        occasions.append("after an error")
    if seconds_left is not None:
        occasions.append(f"before the time limit in {readable_time(max(0.0, seconds_left))}")
    return occasions or ["on request only"]
