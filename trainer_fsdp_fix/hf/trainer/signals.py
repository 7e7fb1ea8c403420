"""Saves and stops on a signal, such as the SIGTERM with which a job scheduler announces the end of a job."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length
from typing_extensions import override

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf.patches import loader_workers, signal_handlers
from trainer_fsdp_fix.messages import logger


class SaveOnSignalCallback(TrainerCallback):
    """On a signal to any one rank, all ranks save at the end of the current step and `train()` returns.

    `enable_jit_checkpoint=True` adds it.

    Args:
        signals: The signals to stop for.
        timeout: The seconds that a rank waits for the others. By default, the setting of that name.

    Attributes:
        stopped: Whether the last `train()` was stopped before its end: by a signal, the time limit or `stop-now`.
        received: The number of the last signal that this rank has received in that `train()`, or 0.
    """

    _only_listens = False

    def __init__(self, signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1), timeout: float | None = None) -> None:
        self.stopped = False
        self._signals, self._timeout = tuple(signals), flags.configured().timeout if timeout is None else timeout
        self.received = 0
        self._earlier_handlers: dict[int, Any] = {}

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise UnsupportedSetupError("signals reach the main thread only. Call train() there.")
        self.stopped, self.received = False, 0
        self._earlier_handlers = signal_handlers.install(self._signals, self._note) | self._earlier_handlers
        self.shield_workers_of(kwargs.get("train_dataloader"))

    @override
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._only_listens:
            return
        ranks = registry.job_ranks(self._timeout)
        received = ranks.gather_counts("signals", self.received)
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
        if self.stopped:
            skip_end_of_cut_epoch(state, control, kwargs.get("train_dataloader"))

    @override
    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # A launcher passes the signal on to every rank, and a second one must not cut the shutdown short.
        if not self.stopped:
            self.restore_handlers()

    @contextlib.contextmanager
    def only_listening(self) -> Iterator[None]:
        """For a block, leave it to the caller to share `received` with the other ranks and to act on it."""
        self._only_listens = True
        try:
            yield
        finally:
            self._only_listens = False

    def shield_workers_of(self, loader: Any) -> None:
        """Keep the signals from killing a loader's workers, if training is listening for them."""
        loader_workers.shield_workers(loader, self._earlier_handlers.keys())

    def restore_handlers(self) -> None:
        """Let the signals do what they did before training."""
        signal_handlers.restore(self._earlier_handlers)
        self._earlier_handlers = {}

    def _note(self, number: int, frame: object) -> None:
        self.received = number


def signal_callbacks(trainer: Trainer) -> list[SaveOnSignalCallback]:
    """Return a trainer's callbacks that listen for signals."""
    return [one for one in trainer.callback_handler.callbacks if isinstance(one, SaveOnSignalCallback)]


def skip_end_of_cut_epoch(state: TrainerState, control: TrainerControl, loader: Any) -> None:
    """After a stop, skip the evaluation and the save at the end of the epoch, unless that really is over."""
    if not (has_length(loader) and float(state.epoch or 0).is_integer()):
        control.should_save = control.should_evaluate = False


@contextlib.contextmanager
def restored_on_error(trainer: Trainer) -> Iterator[None]:
    """Restore the earlier signal handlers if training raises in the block, since `on_train_end` then never runs."""
    try:
        yield
    except BaseException:
        for callback in signal_callbacks(trainer):
            callback.restore_handlers()
        raise
