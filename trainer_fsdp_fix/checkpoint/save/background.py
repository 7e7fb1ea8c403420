"""Runs the rest of a save in a thread, once its snapshot has been taken."""

import contextlib
import os
from collections.abc import Callable
from concurrent import futures
from enum import IntEnum

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.messages import logger

_running: set[futures.Future[None]] = set()
os.register_at_fork(after_in_child=_running.clear)  # A child has none of the threads.


class _Progress(IntEnum):
    RUNNING = 0
    DONE = 1
    FAILED = 2


class BackgroundSave:
    """The one save that may be running beside training. `ranks` is the training thread's connection."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._future: futures.Future[None] | None = None

    @property
    def is_pending(self) -> bool:
        """Whether a save has begun whose end neither `wait` nor `poll` has seen. It is the same on all ranks."""
        return self._future is not None

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` in a new thread, for which Python waits before it exits."""
        executor = futures.ThreadPoolExecutor(1, "fsdp_safe")
        self._future = executor.submit(work)
        _running.add(self._future)
        self._future.add_done_callback(_running.discard)
        self._future.add_done_callback(self._log_failure)
        executor.shutdown(wait=False)

    def wait(self) -> None:
        """Wait for the save, if there is one, and raise its failure."""
        if self._future:
            error, self._future = self._future.exception(), None
            if error:
                raise error

    def wait_quietly(self) -> None:
        """Wait for a save that another error or Ctrl-C has left running. If it fails, that is only logged."""
        with contextlib.suppress(CheckpointError):
            self.wait()

    def wait_locally(self) -> None:
        """Wait for the save on this rank alone, and leave its outcome for `poll` or `wait`."""
        if self._future:
            self._future.exception()

    def poll(self) -> None:
        """Raise on all ranks if the save has failed on any, without waiting for it. Every rank must call it."""
        if self._future is None:
            return
        mine = _Progress.RUNNING
        if self._future.done():
            mine = _Progress.FAILED if self._future.exception() else _Progress.DONE
        progress = self._ranks.gather_counts("background save", mine.value)
        if _Progress.FAILED in progress or _Progress.RUNNING not in progress:
            self.wait()

    def _log_failure(self, future: futures.Future[None]) -> None:
        """Log a failure at once. The next step raises it, but another error may end the script before that."""
        if (error := future.exception()) and self._ranks.is_main:
            logger.error("%s", error)


def wait_for_background_saves() -> None:
    """Wait for every save of this process, whichever trainer began it. Ctrl-C can leave one running after `train()`."""
    futures.wait(list(_running))
