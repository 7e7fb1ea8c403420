"""The one exchange at the end of each step, in which the ranks agree whether to save and whether to stop."""

import enum
import logging
import signal
import time
from collections import defaultdict
from typing import NamedTuple

from transformers import Trainer

from trainer_fsdp_fix.checkpoint.save.background import Progress
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.signals import signal_callbacks
from trainer_fsdp_fix.hf.trainer.unattended.request_files import SAVE_NOW, STOP_NOW, RequestFiles
from trainer_fsdp_fix.hf.trainer.unattended.timer import Timer
from trainer_fsdp_fix.messages import announce

# To estimate how long the first save takes: a slow shared disk, and Adam's two moments beside each trained weight.
_BYTES_PER_SECOND, _SHORTEST_SAVE = 200e6, 1.0
_COPIES_OF_TRAINED = 3


class Wish(enum.IntEnum):
    """What a rank wants after this step. The highest of all ranks' wishes is carried out."""

    NOTHING = 0
    SAVE_BY_CLOCK = 1
    SAVE_ON_REQUEST = 2
    STOP_BY_CLOCK = 3
    STOP_ON_REQUEST = 4
    STOP_ON_SIGNAL = 5

    @property
    def stops(self) -> bool:
        return self >= Wish.STOP_BY_CLOCK


class _Report(NamedTuple):
    """What one rank tells the others. Each field fits a byte."""

    wish: int
    signal: int
    background: int


class StepExchange:
    """Collects signals, request files, the clock and the state of a background save. Every rank must make it."""

    def __init__(self, context: TrainerContext, seconds_left: float | None) -> None:
        self._context, self._ranks = context, context.step_ranks
        self._files = RequestFiles(context.output_dir.root)
        now = time.monotonic()
        self.timer = Timer(now, None if context.config.save_every is None else float(context.config.save_every))
        if seconds_left is not None:
            self.timer.deadline, self.timer.guessed_save = now + seconds_left, _guess_save_seconds(context)
            self.timer.evaluation = _evaluation_seconds(context.trainer)
        self._ranks.barrier("connect")

    def agree(self) -> Wish:
        """Return what all ranks do now. Raises if a background save has failed. Every rank must call it."""
        background = self._context.manager.background
        received, progress = self._own_signal(), background.progress()
        mine = _Report(self._own_wish(received, is_saving=progress is Progress.RUNNING), received, progress)
        # Before a scheduled save, a late rank is waited for only as long as the save would wait.
        ranks = self._context.ranks if self._context.trainer.control.should_save else self._ranks
        packed = ranks.gather_counts("end of step", int.from_bytes(bytes(mine), "big"))
        reports = [_Report(*number.to_bytes(len(mine), "big")) for number in packed]
        background.settle({Progress(report.background) for report in reports})
        rank = max(range(len(reports)), key=lambda rank: reports[rank].wish)
        wish = Wish(reports[rank].wish)
        if wish is Wish.SAVE_BY_CLOCK and background.is_pending:  # It would only wait for the save before it.
            return Wish.NOTHING
        if wish > Wish.SAVE_BY_CLOCK and self._ranks.is_main:
            self._announce(wish, rank, reports[rank].signal)
        return wish

    def agree_on_signal(self) -> bool:
        """Return whether any rank has received a signal. Every rank must call it."""
        received = self._ranks.gather_counts("evaluation batch", self._own_signal())
        if any(received) and self._ranks.is_main:
            self._announce(Wish.STOP_ON_SIGNAL, received.index(max(received)), max(received))
        return any(received)

    def _own_signal(self) -> int:
        return max((callback.received for callback in signal_callbacks(self._context.trainer)), default=0)

    def _own_wish(self, received: int, *, is_saving: bool) -> Wish:
        now, longest_save = time.monotonic(), self._context.manager.longest_save
        self.timer.note_step(now)
        remote = self._context.manager.remote
        uploads = remote.lag.seconds_for_last_uploads(longest_save) if remote else 0.0
        looks = self._context.trainer.args.local_process_index == 0  # Each node may have a disk of its own.
        wanted = {
            Wish.SAVE_BY_CLOCK: self.timer.wants_save(now, longest_save),
            Wish.SAVE_ON_REQUEST: looks and self._files.take(SAVE_NOW),
            Wish.STOP_BY_CLOCK: self.timer.wants_stop(now, longest_save, is_saving=is_saving, uploads=uploads),
            Wish.STOP_ON_REQUEST: looks and self._files.take(STOP_NOW),
            Wish.STOP_ON_SIGNAL: bool(received),
        }
        return max((wish for wish, is_wanted in wanted.items() if is_wanted), default=Wish.NOTHING)

    def _announce(self, wish: Wish, rank: int, number: int) -> None:
        if wish is Wish.STOP_ON_SIGNAL:
            cause = f"Rank {rank} received {signal.Signals(number).name}"
        elif wish is Wish.STOP_BY_CLOCK:
            cause = "The time limit is near"
        else:
            cause = f"Found {STOP_NOW if wish.stops else SAVE_NOW}"
        saving = f"{cause}: saving at step {self._context.trainer.state.global_step}"
        announce(f"{saving}, then stopping." if wish.stops else f"{saving}.", logging.WARNING)


def _guess_save_seconds(context: TrainerContext) -> float:
    weights = context.model().weights
    size = sum(weight.spec.nbytes * (_COPIES_OF_TRAINED if weight.trainable else 1) for weight in weights)
    return _SHORTEST_SAVE + size / _BYTES_PER_SECOND


def _evaluation_seconds(trainer: Trainer) -> float | None:
    """Return the time of the longest evaluation in the run's log, over all its datasets. See `Timer.evaluation`."""
    if trainer.args.eval_strategy == "no":
        return 0.0
    by_step: defaultdict[object, float] = defaultdict(float)
    for entry in trainer.state.log_history:
        for key, value in entry.items():
            if key.startswith("eval_") and key.endswith("_runtime"):
                by_step[entry.get("step")] += value
    return max(by_step.values(), default=None)
