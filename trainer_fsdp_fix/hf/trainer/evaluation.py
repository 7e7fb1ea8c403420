"""Evaluation under Trainer that leaves no trace on training."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.modules import is_engine, unwrap
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.inference.sharded_copy import sharded_copy
from trainer_fsdp_fix.hf.inference.sharded_inference import sharded_inference
from trainer_fsdp_fix.hf.patches.accelerator import counting_as_prepared, unprepared_afterwards
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.hf.trainer.context import TrainerContext


@contextlib.contextmanager
def evaluating(context: TrainerContext) -> Iterator[None]:
    """Around `evaluation_loop`."""
    trainer = context.trainer
    context.follow_model()
    if trainer.gather_function == trainer.accelerator.gather:  # Seq2SeqTrainer's choice keeps the last batch's padding.
        trainer.gather_function = trainer.accelerator.gather_for_metrics
    with _own_random_state(context), _before_wrapping(context), contextlib.ExitStack() as patches:
        if trainer.is_fsdp_enabled:  # Stock would cast the shards, which FSDP does not survive.
            for name in ("bf16_full_eval", "fp16_full_eval"):
                patches.enter_context(replaced(trainer.args, name, False))
        yield
    backend_of(context.wrapped).reshard()


@contextlib.contextmanager
def generating(context: TrainerContext) -> Iterator[None]:
    """Around `prediction_step`. Shown no FSDP wrapper, `Seq2SeqTrainer` does not gather the whole model."""
    trainer, model = context.trainer, context.wrapped
    if not getattr(trainer.args, "predict_with_generate", False):
        yield
        return
    with sharded_inference(model, timeout=context.config.timeout), replaced(trainer, "model", unwrap(model)):
        yield


@contextlib.contextmanager
def _own_random_state(context: TrainerContext) -> Iterator[None]:
    """Even a data loader draws a seed. Evaluations in a row continue each other's draws, so that samples differ."""
    devices = [context.trainer.args.device]
    outside = rng.capture(devices)
    mark = rng.comparable(outside)
    if context.after_evaluation and context.after_evaluation[0] == mark:
        rng.restore(context.after_evaluation[1], devices)
    try:
        yield
    finally:
        context.after_evaluation = (mark, rng.capture(devices))
        rng.restore(outside, devices)


def _before_wrapping(context: TrainerContext) -> contextlib.AbstractContextManager[None]:
    """Stock would prepare the model for good here, and never shard or synchronise what is added to it afterwards."""
    trainer = context.trainer
    if is_engine(context.wrapped) or backend_of(context.wrapped).kind.is_fsdp:
        return contextlib.nullcontext()
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return _through_a_copy(trainer)
    if context.ranks.size > 1 and not compat.prepared_by(trainer.accelerator).models:
        return unprepared_afterwards(trainer)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _through_a_copy(trainer: Any) -> Iterator[None]:
    if trainer.is_deepspeed_enabled:
        compat.finalise_deepspeed_config(trainer)
    with sharded_copy(trainer.accelerator, trainer.model) as wrapped, contextlib.ExitStack() as patches:
        shown = {
            "model": unwrap(wrapped) if is_engine(wrapped) else wrapped,
            "model_wrapped": wrapped,
            "deepspeed": wrapped,
        }
        for name, value in shown.items():
            patches.enter_context(replaced(trainer, name, value))
        patches.enter_context(counting_as_prepared(trainer.accelerator, wrapped))
        yield
