"""`save_on_error`: when a step raises on any rank, all ranks save the last finished step, and then end.

The other ranks are usually stuck in a collective of training by then. So each rank has a thread that waits for the
failing rank's alarm, and that saves over our own connections while the training thread stays where it is.

That is sound only while the shards hold a finished step. The training thread calls `hold` when they do, and
`release` before it changes them. After an alarm, both calls wait for the save and then raise.
"""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from trainer_fsdp_fix.checkpoint.save.background import wait_for_background_saves
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.alarm import Alarm
from trainer_fsdp_fix.distributed.process import end_process
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.hf.patches import signal_handlers
from trainer_fsdp_fix.hf.patches.trainer_instance import before_updates
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.finished_step import FinishedStep, HeldModels
from trainer_fsdp_fix.messages import announce

_POLL_SECONDS = 0.25
# How long the ranks wait for each other before the save. `timeout` bounds this too, and the save itself.
_MEETING_SECONDS = 30.0
# How long a rank may stay stuck after the attempt. The failing rank ends first, so a launcher names it as the cause.
_GRACE_SECONDS = 10.0
_LONGEST_CAUSE = 2000


class _Failure(NamedTuple):
    """The alarm's message."""

    where: str
    cause: str
    hold: int | None
    """How often the failing rank has called `hold`, or `None` if it has called `release` since."""

    def __str__(self) -> str:
        return f"{self.where} raised {self.cause}"


class Rescue:
    """Guards one run of the training loop. Every rank must make it, and call `hold` and `pause` at the same places.

    Args:
        save: Saves a finished step. It is called on every rank, in a thread of its own.
    """

    def __init__(self, context: TrainerContext, save: Callable[[FinishedStep], None]) -> None:
        self._context, self._save = context, save
        self._alarm = Alarm(context.ranks)
        self._ranks = registry.job_ranks(min(context.config.timeout, _MEETING_SECONDS), "rescue")
        self._ranks.barrier("connect")  # Once connected, the ranks notice at once if one of them has been killed.
        self._watcher = threading.Thread(target=self._watch, name="fsdp_safe rescue", daemon=True)
        self._wake, self._attempted, self._left = threading.Event(), threading.Event(), threading.Event()
        self._defers_interrupt = self._is_interrupted = False
        self._changed = threading.Condition()  # Guards the attributes below.
        self._failure: _Failure | None = None
        self._holds = 0
        self._held: dict[int, FinishedStep] = {}  # By the value of `_holds`. All are of the same step.
        self._models: HeldModels | None = None
        self._saver: threading.Thread | None = None

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Surround the training loop. If it raises, the error comes out once the save has been tried."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(before_updates(self._context.trainer, self._before_update))
            if threading.current_thread() is threading.main_thread():
                stack.enter_context(signal_handlers.handling_ctrl_c(self._on_ctrl_c))
            self._watcher.start()
            try:
                yield
            except (Exception, KeyboardInterrupt) as error:
                self._on_error(error)
                raise
            finally:
                self._left.set()
                self._wake.set()
                self._watcher.join(_GRACE_SECONDS)

    def hold(self, *, owes_evaluation: bool = False) -> None:
        """Note that the state is that of a finished step, and can be saved from now on."""
        self._models = self._models or HeldModels.of(self._context)
        finished = FinishedStep(self._context, self._models, owes_evaluation=owes_evaluation)
        with self._changed:
            self._holds += 1
            self._held[self._holds] = finished
            self._changed.notify_all()
        self._release_or_give_way(release=False)

    def release(self) -> None:
        """Note that this rank is about to change the state or to save it by itself."""
        if threading.current_thread() is not self._saver:
            self._release_or_give_way(release=True)

    def pause(self) -> None:
        """Call `release` behind a barrier, so that if a rank has just failed, all the others still hold the step."""
        if threading.current_thread() is not self._saver:
            self._defers_interrupt = True
            self._context.step_ranks.barrier("no rank has failed")
            self.release()

    def allow_interrupt(self) -> None:
        """Let Ctrl-C raise again, and raise one that has been deferred."""
        self._defers_interrupt = False
        if self._is_interrupted:
            self._is_interrupted = False
            raise KeyboardInterrupt

    def _before_update(self) -> None:
        device = self._context.trainer.args.device
        if device.type == "cuda":  # The CPU runs ahead, and the gradients' collectives may never finish.
            torch.cuda.current_stream(device).synchronize()
        self._defers_interrupt = True
        self.release()

    def _on_ctrl_c(self, number: int, frame: object) -> None:
        """Let an update that has begun come to its end, unless Ctrl-C is pressed twice."""
        if self._defers_interrupt and not self._is_interrupted:
            self._is_interrupted = True
        else:
            raise KeyboardInterrupt

    def _release_or_give_way(self, *, release: bool) -> None:
        """After an alarm, wait for the save and raise. Otherwise drop the held step if `release` is set."""
        with self._changed:
            failure = self._failure if self._has_caught_up() else None
            if release and not failure:
                self._held, self._models = {}, None
        if failure:
            self._attempted.wait()
            raise CheckpointError(f"training has ended, because {failure}")

    def _has_caught_up(self) -> bool:
        """Return whether a rank has failed, and this one has called `hold` as often. Call it with the lock held."""
        return self._failure is not None and self._holds >= (self._failure.hold or 0)

    def _on_error(self, error: BaseException) -> None:
        """Post the alarm and wait for the save. If another rank's failure has caused `error`, raise that instead."""
        self._defers_interrupt = False
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")[:_LONGEST_CAUSE]
        earlier, ranks = self._failure, self._context.ranks
        self._alarm.post(_Failure(f"rank {ranks.rank} on {ranks.host}", cause, max(self._held, default=None)))
        with self._changed:
            self._holds = sys.maxsize  # This thread will come no further.
            self._changed.notify_all()
        self._wake.set()
        self._attempted.wait()
        # The rank that failed first breaks training's connection as it ends.
        is_lost_contact = type(error) in (RuntimeError, CheckpointError) or isinstance(error, dist.DistError)
        if earlier and is_lost_contact and earlier.cause not in cause:
            raise CheckpointError(f"training has ended, because {earlier}") from error

    def _watch(self) -> None:
        """Wait for an alarm, try the save, and end the process if the training thread is stuck."""
        message = None
        while message is None:
            self._wake.wait(_POLL_SECONDS)
            if self._left.is_set():
                return
            with contextlib.suppress(RuntimeError):
                message = self._alarm.read()
        failure = _Failure(*message)
        try:
            self._attempt(failure)
        finally:
            self._attempted.set()
        wait_for_background_saves()
        if not self._left.wait(_GRACE_SECONDS):
            end_process(f"rank {self._ranks.rank} is stuck, and ends because {failure}")

    def _attempt(self, failure: _Failure) -> None:
        """Save if all ranks hold the same step, and give up after `timeout`."""
        with self._changed:
            self._failure = failure
            self._changed.wait_for(self._has_caught_up, self._ranks.timeout / 2)
            self._holds = sys.maxsize  # From here on, the training thread has to give way.
            held = dict(self._held)
        self._saver = threading.Thread(target=self._agree_and_save, args=(failure, held), daemon=True)
        self._saver.start()
        self._saver.join(self._context.config.timeout)
        if self._saver.is_alive():
            self._report(f"Gave up saving after {self._context.config.timeout:g} s (`timeout`).")

    def _agree_and_save(self, failure: _Failure, held: dict[int, FinishedStep]) -> None:
        try:
            common = set(held).intersection(*self._ranks.gather("held", list(held)))
            if not common:
                self._report(f"Nothing more is saved after {failure}\nNot every rank is at the end of a new step.")
                return
            finished = held[max(common)]
            self._report(f"Saving step {finished.trainer_state.global_step}, because {failure}")
            self._save(finished)
        except Exception as error:
            self._report(f"The save after the error has failed: {error}")

    def _report(self, message: str) -> None:
        if self._ranks.is_main:
            announce(message, logging.WARNING)
