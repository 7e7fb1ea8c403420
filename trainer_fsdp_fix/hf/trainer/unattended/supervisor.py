"""`Supervisor`: carries out, between the steps of one `train()`, what the ranks have agreed on."""

import contextlib
import logging
import time
from collections.abc import Iterator

from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf.patches import signal_handlers
from trainer_fsdp_fix.hf.trainer import signals
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.save_checkpoint import Checkpointer
from trainer_fsdp_fix.hf.trainer.unattended.deadline import seconds_left
from trainer_fsdp_fix.hf.trainer.unattended.rescue import Rescue
from trainer_fsdp_fix.hf.trainer.unattended.step_exchange import StepExchange, Wish
from trainer_fsdp_fix.messages import announce, listing

_NEED_TRAIN = ("auto_resume", "save_every", "time_limit", "save_on_error", "stop_exit_code", "remote")


class EvaluationInterrupt(BaseException):
    """Ends an evaluation on all ranks. Like `KeyboardInterrupt`, it passes a script's `except Exception`."""


class Supervisor:
    """Saves and stops by the clock or on request, and tells `Rescue` when the state can be saved.

    Every rank must call each method, apart from `release`.

    Attributes:
        seconds_left: The time from the start of training until the deadline, if there is one.
        must_save: Whether this step is to be saved whatever the schedule says.
        stopped: Whether training has been cut short, and so work remains.
    """

    def __init__(self, context: TrainerContext, checkpointer: Checkpointer) -> None:
        self._context, self._checkpointer = context, checkpointer
        self._exchange: StepExchange | None = None
        self.seconds_left: float | None = None
        self.must_save = self.stopped = False
        self._rescue: Rescue | None = None
        self._until_the_end = contextlib.ExitStack()
        self._exchanged_at = 0
        self._is_supervising = self._is_between_steps = self._is_interruptible = False
        self._logged_before_evaluation: int | None = None  # The length of the log, during a scheduled evaluation.
        self._stop: Wish | None = None  # Why the ranks have agreed to stop.

    @property
    def will_exit(self) -> bool:
        """Whether the process ends when `train()` does."""
        return self.stopped and self._context.config.stop_exit_code is not None

    @contextlib.contextmanager
    def supervising(self) -> Iterator[None]:
        """Surround stock's `train()`."""
        self._is_supervising = True
        try:
            with self._until_the_end:
                yield
        finally:
            self._is_supervising = False
            self.reset()

    def begin(self) -> None:
        """Start the clock as training begins."""
        context = self._context
        if not self._is_supervising:  # A subclass has a `train()` of its own.
            _refuse_settings_that_need_train(context)
            return
        self.seconds_left = seconds_left(context.config, context.ranks)
        self._exchange = StepExchange(context, self.seconds_left)
        self._exchanged_at = context.trainer.state.global_step
        self._until_the_end.enter_context(self._checkpointer.training())
        for callback in signals.signal_callbacks(context.trainer):
            self._until_the_end.enter_context(callback.only_listening())
        if context.config.save_on_error and context.output_dir.trial is None:
            self._rescue = Rescue(context, self._checkpointer.save_finished_step)
            self._until_the_end.enter_context(self._rescue.guarding())

    def reset(self) -> None:
        """Undo `begin`, since `auto_find_batch_size` may start the loop again."""
        self._exchange = self._rescue = None
        self.must_save = self._is_between_steps = False
        self._until_the_end.close()

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Surround the logging, evaluating and saving that follow each step, and again each epoch."""
        if self._exchange and self._context.trainer.state.global_step != self._exchanged_at:
            self._after_step(self._exchange)
        elif self.stopped:
            trainer = self._context.trainer
            signals.skip_end_of_cut_epoch(trainer.state, trainer.control, trainer.callback_handler.train_dataloader)
        self._leave_evaluation_to_next_job()
        self._hold_before_logging()
        self._is_between_steps = True
        yield
        self._is_between_steps = False
        self._carry_out_stop()
        if not self._context.data_position.is_at_last_step:  # Otherwise the end of the epoch and its save come first.
            self.must_save = False
            self._hold_for_next_step()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Surround an evaluation of the training loop, so that an error or a signal in it does not cost the step."""
        if self._is_between_steps:
            self._logged_before_evaluation = len(self._context.trainer.state.log_history)
            if self._rescue:
                self._rescue.hold(owes_evaluation=True)
                self._rescue.allow_interrupt()
        try:
            yield
        finally:
            self._logged_before_evaluation = None

    @contextlib.contextmanager
    def in_stock_evaluation_loop(self) -> Iterator[None]:
        """Surround stock's `evaluation_loop`, and let a signal interrupt it.

        A script's own loop is never interrupted, since its ranks may have different numbers of batches.
        """
        context, trainer = self._context, self._context.trainer
        exits_on_signal = context.config.stop_exit_code is not None and signals.signal_callbacks(trainer)
        if exits_on_signal and self._logged_before_evaluation is not None:
            # Results that have been logged, such as those for the first of several datasets, would count twice.
            has_logged = len(trainer.state.log_history) != self._logged_before_evaluation
            must_finish = has_logged or trainer.control.should_training_stop
            self._is_interruptible = not any(context.step_ranks.gather_counts("start of evaluation", must_finish))
        try:
            yield
        finally:
            self._is_interruptible = False

    def before_evaluation_batch(self) -> None:
        """Raise `EvaluationInterrupt` if any rank has received a signal, and leave the evaluation to the next job."""
        if self._is_interruptible and self._exchange and self._exchange.agree_on_signal():
            self._stop, self.must_save = Wish.STOP_ON_SIGNAL, True
            self._leave_evaluation_to_next_job()
            raise EvaluationInterrupt

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Surround the save of a checkpoint."""
        self.pause()
        yield
        self.must_save = False
        if self._exchange:
            self._exchange.timer.note_save(time.monotonic())

    def pause(self) -> None:
        """Note that all ranks are about to change or save the state of the last step."""
        if self._rescue:
            self._rescue.pause()

    def release(self) -> None:
        """Note that this rank is about to change or save the state of the last step. It may call this alone."""
        if self._rescue:
            self._rescue.release()

    def exit_if_asked(self) -> None:
        """After a stop, raise `SystemExit` with `stop_exit_code`, so that the rest of the script does not run."""
        context = self._context
        if not self.will_exit:
            if self._stop is not Wish.STOP_ON_SIGNAL:  # The script goes on, and a signal must be able to end it.
                for callback in signals.signal_callbacks(context.trainer):
                    callback.restore_handlers()
            return
        if context.ranks.is_main:
            for tracker in context.trainer.accelerator.trackers:
                tracker.finish()
            step = f"step {context.trainer.state.global_step} of {context.trainer.state.max_steps}"
            announce(f"Stopped at {step}. Exiting with status {context.config.stop_exit_code}.", logging.WARNING)
        signal_handlers.ignore_sigterm_at_exit()
        context.ranks.barrier("trackers flushed")
        raise SystemExit(context.config.stop_exit_code)

    def _after_step(self, exchange: StepExchange) -> None:
        """Agree with the other ranks whether to save this step, and whether to stop after it."""
        trainer = self._context.trainer
        self._exchanged_at = trainer.state.global_step
        wish = exchange.agree()
        if wish is not Wish.NOTHING:
            self.must_save = trainer.control.should_save = True
        if wish.stops and not trainer.control.should_training_stop:  # Otherwise the run is over anyway.
            self._stop = wish

    def _leave_evaluation_to_next_job(self) -> None:
        """At a stop, save without evaluating, if the process is to exit or the time limit is near."""
        control, exits = self._context.trainer.control, self._context.config.stop_exit_code is not None
        if control.should_evaluate and self._stop and (exits or self._stop is Wish.STOP_BY_CLOCK):
            control.should_evaluate, control.should_save = False, True
            self._checkpointer.owes_evaluation = True

    def _carry_out_stop(self) -> None:
        """End the loop if the ranks have agreed to stop, unless the run is over anyway, as after early stopping."""
        trainer = self._context.trainer
        if self._stop and not trainer.control.should_training_stop:
            self.stopped = trainer.control.should_training_stop = True
            for callback in signals.signal_callbacks(trainer):
                callback.stopped = True

    def _hold_before_logging(self) -> None:
        """Hold the step before it is logged, so that it can be saved if a tracker raises."""
        control = self._context.trainer.control
        if self._rescue and control.should_log and not self._context.data_position.is_at_last_step:
            self._rescue.hold(owes_evaluation=control.should_evaluate or self._checkpointer.owes_evaluation)

    def _hold_for_next_step(self) -> None:
        if self._rescue is None:
            return
        if self._context.trainer.control.should_training_stop:
            self._rescue.pause()
        else:
            self._rescue.hold()
        self._rescue.allow_interrupt()


def _refuse_settings_that_need_train(context: TrainerContext) -> None:
    config = context.config
    if names := [name for name in _NEED_TRAIN if getattr(config, name) != getattr(FSDPSafeConfig, name)]:
        raise UnsupportedSetupError(
            f"{listing(names)} would have no effect, because {context.user_class.__name__} trains without calling "
            "Trainer.train(). Call super().train() from its own train(), or turn these settings off."
        )
