"""Runs the rest of a save in a thread, once its snapshot has been taken."""

import contextlib
import os
from collections.abc import Callable, Collection
from concurrent import futures
from enum import IntEnum

from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.messages import logger

_running: set[futures.Future[None]] = set()
os.register_at_fork(after_in_child=_running.clear)  # A child has none of the threads.


class Progress(IntEnum):
    """How far a background save has come on one rank."""

    RUNNING = 0
    DONE = 1
    FAILED = 2


class BackgroundSave:
    """The one save that may be running beside training."""

    def __init__(self, *, logs_failure: bool) -> None:
        self._logs_failure = logs_failure
        self._future: futures.Future[None] | None = None

    @property
    def is_pending(self) -> bool:
        """Whether a save was started, and neither `wait` nor `settle` has collected it yet. All ranks agree on it."""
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
        """Wait for the save on this rank alone, and leave its outcome for `settle` or `wait`."""
        if self._future:
            self._future.exception()

    def progress(self) -> Progress:
        """Return how far this rank has come, without waiting. With no save, it is `DONE`."""
        if self._future is None:
            return Progress.DONE
        if not self._future.done():
            return Progress.RUNNING
        return Progress.FAILED if self._future.exception() else Progress.DONE

    def settle(self, everyone: Collection[Progress]) -> None:
        """Given each rank's `progress`, end the save if all are done, or raise if it has failed on any."""
        if Progress.FAILED in everyone or Progress.RUNNING not in everyone:
            self.wait()

    def _log_failure(self, future: futures.Future[None]) -> None:
        """Log a failure at once. The next step raises it, but another error may end the script before that."""
        if (error := future.exception()) and self._logs_failure:
            logger.error("%s", error)


def wait_for_background_saves() -> None:
    """Wait for every save of this process, whichever trainer began it. Ctrl-C can leave one running after `train()`."""
    futures.wait(list(_running))
