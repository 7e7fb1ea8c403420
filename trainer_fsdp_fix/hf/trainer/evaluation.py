"""Evaluates a trainer's model without changing its sharding or the random numbers that training draws."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from transformers import Trainer

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.modules import is_engine, unwrap
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.inference.sharded_copy import sharded_copy
from trainer_fsdp_fix.hf.inference.sharded_inference import sharded_inference
from trainer_fsdp_fix.hf.patches import trainer_instance
from trainer_fsdp_fix.hf.patches.accelerator import unprepared_afterwards
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.data.generators import RandomStates

_CONTROL_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class _LastEvaluation(NamedTuple):
    outside: object
    """Training's random state, which the evaluation has left unchanged, in a form that `==` can compare."""
    at_end: rng.RandomState
    owned_at_end: RandomStates


class Evaluator:
    """Surrounds the evaluations of one trainer, so that training goes on as it would have without them."""

    def __init__(self, context: TrainerContext) -> None:
        self._context = context
        self._last: _LastEvaluation | None = None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Surround `evaluation_loop`, and leave the model sharded afterwards."""
        context, trainer = self._context, self._context.trainer
        context.follow_model()
        trainer_instance.drop_padding_from_predictions(trainer)
        with self._own_random_state(), _before_wrapping(context), contextlib.ExitStack() as patches:
            if trainer.is_fsdp_enabled or compat.is_sharded_on_load(trainer.model):
                # Stock would cast the shards, which FSDP does not survive.
                for name in ("bf16_full_eval", "fp16_full_eval"):
                    patches.enter_context(replaced(trainer.args, name, False))
            yield
        backend_of(context.wrapped).reshard()

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Surround `prediction_step`. `Seq2SeqTrainer` is shown no FSDP wrapper, so it does not gather the model."""
        context, trainer = self._context, self._context.trainer
        model = context.wrapped
        if not getattr(trainer.args, "predict_with_generate", False) or backend_of(model).splits_layers:
            yield
            return
        with (
            sharded_inference(model, timeout=context.config.timeout),
            trainer_instance.showing_model(trainer, unwrap(model)),
        ):
            yield

    def agreeing_on_metrics(self, evaluated: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """For a block, make `evaluate` give all ranks rank 0's metrics, and what its callbacks decided from them.

        Each rank calls `evaluated` as soon as its own evaluation is over.
        """
        ranks, trainer = self._context.ranks, self._context.trainer
        evaluate = trainer.evaluate

        def evaluate_as_one(*args: Any, **kwargs: Any) -> Any:
            metrics = evaluate(*args, **kwargs)
            evaluated()
            flags = {flag: getattr(trainer.control, flag) for flag in _CONTROL_FLAGS}
            metrics, flags = ranks.broadcast("metrics", (metrics, flags))
            vars(trainer.control).update(flags)
            return metrics

        return trainer_instance.evaluating_with(trainer, evaluate_as_one)

    @contextlib.contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """Undo the block's random draws. Even starting a data loader draws a seed.

        That includes draws from the generators of the training data, since the collator is usually the same.
        Evaluations in a row continue each other's draws, so that what they sample differs.
        """
        devices, generators = [self._context.trainer.args.device], self._context.data_position.generators
        with generators.preserving_owned() as owned, rng.preserved(devices) as outside:
            comparable = rng.comparable(outside), owned
            if self._last and self._last.outside == comparable:
                rng.restore(self._last.at_end, devices)
                generators.restore(self._last.owned_at_end)
            try:
                yield
            finally:
                self._last = _LastEvaluation(comparable, rng.capture(devices), generators.owned())


def _before_wrapping(context: TrainerContext) -> contextlib.AbstractContextManager[None]:
    """Keep an evaluation before `train()` from leaving the model prepared by accelerate.

    Stock does that, and then never shards or synchronises what the script adds to the model afterwards.
    """
    trainer = context.trainer
    if is_engine(context.wrapped) or backend_of(context.wrapped).kind.is_fsdp:
        return contextlib.nullcontext()
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return _through_a_copy(trainer)
    if context.ranks.size > 1 and not compat.prepared_by(trainer.accelerator).models:
        return unprepared_afterwards(trainer)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _through_a_copy(trainer: Trainer) -> Iterator[None]:
    """For a block, give the trainer a sharded copy of its model to evaluate."""
    assert trainer.model is not None
    if trainer.is_deepspeed_enabled:
        compat.finalise_deepspeed_config(trainer)
    with sharded_copy(trainer.accelerator, trainer.model) as wrapped:
        model = unwrap(wrapped) if is_engine(wrapped) else wrapped
        with trainer_instance.showing_prepared_model(trainer, model, wrapped):
            yield
