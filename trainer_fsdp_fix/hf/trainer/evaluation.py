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
from trainer_fsdp_fix.hf.trainer.context import Run


@contextlib.contextmanager
def evaluating(run: Run) -> Iterator[None]:
    """Around `evaluation_loop`."""
    trainer = run.trainer
    run.follow_model()
    if trainer.gather_function == trainer.accelerator.gather:  # Seq2SeqTrainer's choice keeps the last batch's padding.
        trainer.gather_function = trainer.accelerator.gather_for_metrics
    with _own_random_state(run), _before_wrapping(run), contextlib.ExitStack() as masks:
        if trainer.is_fsdp_enabled:  # Stock would cast the shards, which FSDP does not survive.
            for name in ("bf16_full_eval", "fp16_full_eval"):
                masks.enter_context(replaced(trainer.args, name, False))
        yield
    backend_of(run.wrapped).settle()


@contextlib.contextmanager
def generating(run: Run) -> Iterator[None]:
    """Around `prediction_step`. Shown no FSDP wrapper, `Seq2SeqTrainer` does not gather the whole model."""
    trainer, model = run.trainer, run.wrapped
    if not getattr(trainer.args, "predict_with_generate", False):
        yield
        return
    with sharded_inference(model, timeout=run.config.timeout), replaced(trainer, "model", unwrap(model)):
        yield


@contextlib.contextmanager
def _own_random_state(run: Run) -> Iterator[None]:
    """Even a data loader draws a seed. Evaluations in a row continue each other's draws, so that samples differ."""
    devices = [run.trainer.args.device]
    outside = rng.capture(devices)
    mark = rng.comparable(outside)
    if run.after_evaluation and run.after_evaluation[0] == mark:
        rng.restore(run.after_evaluation[1], devices)
    try:
        yield
    finally:
        run.after_evaluation = (mark, rng.capture(devices))
        rng.restore(outside, devices)


def _before_wrapping(run: Run) -> contextlib.AbstractContextManager[None]:
    """Stock would prepare the model for good here, and never shard or synchronise what is added to it afterwards."""
    trainer = run.trainer
    if is_engine(run.wrapped) or backend_of(run.wrapped).describe().startswith("FSDP"):
        return contextlib.nullcontext()
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return _through_a_copy(trainer)
    if run.ranks.size > 1 and not compat.prepared_by(trainer.accelerator).models:
        return unprepared_afterwards(trainer)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _through_a_copy(trainer: Any) -> Iterator[None]:
    if trainer.is_deepspeed_enabled:
        compat.finalise_deepspeed_config(trainer)
    with sharded_copy(trainer.accelerator, trainer.model) as wrapped, contextlib.ExitStack() as masks:
        shown = {
            "model": unwrap(wrapped) if is_engine(wrapped) else wrapped,
            "model_wrapped": wrapped,
            "deepspeed": wrapped,
        }
        for name, value in shown.items():
            masks.enter_context(replaced(trainer, name, value))
        masks.enter_context(counting_as_prepared(trainer.accelerator, wrapped))
        yield
