"""Saves and stops when the scheduler announces the end of the job."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length
from typing_extensions import override

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf.patches import signal_handlers
from trainer_fsdp_fix.messages import logger


class SaveOnSignalCallback(TrainerCallback):
    """On a signal to any one rank, all ranks save at the end of the current step and `train()` returns.

    `enable_jit_checkpoint=True` adds it.

    Args:
        signals: The signals to stop for.
        timeout: The seconds that a rank waits for the others. By default, the setting of that name.

    Attributes:
        stopped: Whether the last `train()` returned for a signal, and so is not finished.
    """

    def __init__(self, signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1), timeout: float | None = None) -> None:
        self.stopped = False
        self._signals, self._timeout = tuple(signals), flags.configured().timeout if timeout is None else timeout
        self._received = 0
        self._earlier_handlers: dict[int, Any] = {}

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise UnsupportedSetupError("signals reach the main thread only. Call train() there.")
        self.stopped, self._received = False, 0
        self._earlier_handlers = signal_handlers.install(self._signals, self._note) | self._earlier_handlers

    @override
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        ranks = registry.job_ranks(self._timeout)
        received = ranks.gather_counts("signals", self._received)
        if any(received):
            self.stopped = control.should_save = control.should_training_stop = True
            if ranks.is_main:
                rank = next(rank for rank, number in enumerate(received) if number)
                name = signal.Signals(received[rank]).name
                logger.warning("Rank %d received %s: saving at step %d, then stopping.", rank, name, state.global_step)

    @override
    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Skip the evaluation and the save at the end of an epoch that a signal has cut short."""
        is_whole = has_length(kwargs.get("train_dataloader")) and float(state.epoch or 0).is_integer()
        if self.stopped and not is_whole:
            control.should_save = control.should_evaluate = False

    @override
    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # A launcher passes the signal on to every rank, and a second one must not cut the shutdown short.
        if not self.stopped:
            self.restore_handlers()

    def restore_handlers(self) -> None:
        """Let the signals do what they did before training."""
        signal_handlers.restore(self._earlier_handlers)
        self._earlier_handlers = {}

    def _note(self, number: int, frame: object) -> None:
        self._received = number


@contextlib.contextmanager
def restored_on_error(callbacks: Iterable[TrainerCallback]) -> Iterator[None]:
    """Give the signals back if training raises in the block, in which case `on_train_end` never comes."""
    try:
        yield
    except BaseException:
        for callback in callbacks:
            if isinstance(callback, SaveOnSignalCallback):
                callback.restore_handlers()
        raise
