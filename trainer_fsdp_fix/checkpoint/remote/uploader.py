"""`Uploader`: the thread of each rank that works off the backlog, beside training and beside the next local save.

The threads use a process group of their own. Each rank gives its thread the same requests in the same order, though
not at the same moment. A request is processed once every rank's thread has received it.
"""

import threading
import time
from concurrent import futures
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.remote.backlog import Backlog
from trainer_fsdp_fix.checkpoint.remote.local_checkpoint import LocalCheckpoint
from trainer_fsdp_fix.distributed.process import end_process
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, RemoteError
from trainer_fsdp_fix.messages import logger, progress

# The seconds between two attempts while the store fails, and for how long it may fail once somebody is waiting.
_PAUSE, _PATIENCE = 5.0, 30.0
_POLL_SECONDS = 0.1

_Request = LocalCheckpoint | futures.Future[None]
"""A checkpoint to upload, or a future that is to be resolved when all before it have been."""


class _Report(NamedTuple):
    """What one rank's thread tells the others before each upload."""

    requests: int
    is_exiting: bool
    is_stopping: bool


class Uploader:
    """Every rank must call `submit` and `wait`, in the same order.

    The thread runs only while there is work. Python waits for it before it exits, and if the work then cannot be done,
    the process ends with status 1.

    Attributes:
        fatal: The error after which nothing more can be uploaded: another job has taken over, or a rank has died.
        is_stopping: Any one rank may set it when training is cut short, so that only what is needed is still uploaded.
    """

    def __init__(self, backlog: Backlog, ranks: Ranks) -> None:
        self.fatal: Exception | None = None
        self.is_stopping = False
        self._backlog, self._ranks = backlog, ranks
        self._changed = threading.Condition()  # Guards `fatal` and the next two.
        self._requests: list[_Request] = []
        self._is_running = False
        self._waiters: list[futures.Future[None]] = []
        self._awaited_since: float | None = None
        self._failing_since: float | None = None

    def submit(self, checkpoint: LocalCheckpoint) -> None:
        """Queue a checkpoint. It never waits."""
        self._request(checkpoint)

    def wait(self) -> None:
        """Wait until all that the store is to keep is there, with a progress bar. Raises if that cannot be done."""
        done: futures.Future[None] = futures.Future()
        self._request(done)
        while futures.wait([done], _POLL_SECONDS).not_done:
            sending = self._backlog.sending
            if sending and sending.checkpoint.size:
                what, shown = f"Uploading {sending.checkpoint.entry.name}", 0
                with progress(what, sending.checkpoint.size, shown=self._ranks.is_main) as advance:
                    while self._backlog.sending is sending:
                        advance((now := sending.meter.of_all) - shown)
                        shown = now
                        futures.wait([done], _POLL_SECONDS)
        done.result()

    def _request(self, request: _Request) -> None:
        with self._changed:
            if self.fatal:
                _resolve([request], self.fatal)
                return
            self._requests.append(request)
            self._changed.notify()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="fsdp_safe upload", daemon=False).start()

    def _run(self) -> None:
        try:
            while self._take_turn():
                pass
        except Exception as error:
            with self._changed:
                self.fatal = error
                _resolve([*self._waiters, *self._requests], error)
            if _is_exiting():
                end_process(str(error))
            if self._ranks.is_main:
                logger.error("%s", error)

    def _take_turn(self) -> bool:
        """Upload one checkpoint, or try to. Returns false when the thread is to end."""
        reports = self._ranks.gather("requests", _Report(len(self._requests), _is_exiting(), self.is_stopping))
        self._take_requests(reports)
        is_stopping = any(report.is_stopping for report in reports)
        try:
            has_sent = self._backlog.send_next(is_awaited=self._awaited_since is not None, is_stopping=is_stopping)
        except RemoteError as error:
            return self._after_failure(error, may_pass=True)
        self._failing_since = None
        if has_sent:
            return True
        if self._backlog.failure:
            return self._after_failure(self._backlog.failure, may_pass=False)
        if self._awaited_since is not None:
            self._backlog.tidy_if_needed()
        return self._finish(None)

    def _take_requests(self, reports: list[_Report]) -> None:
        count = min(report.requests for report in reports)
        with self._changed:
            requests, self._requests = self._requests[:count], self._requests[count:]
        for request in requests:
            if isinstance(request, LocalCheckpoint):
                self._backlog.add(request)
            else:
                self._waiters.append(request)
        if self._awaited_since is None and (self._waiters or any(report.is_exiting for report in reports)):
            self._awaited_since = time.monotonic()
            self._backlog.forget_failures()

    def _after_failure(self, error: CheckpointError, *, may_pass: bool) -> bool:
        """Pause before the next attempt, or give up if somebody has waited for long enough."""
        now, is_first = time.monotonic(), self._failing_since is None
        self._failing_since = self._failing_since or now
        if self._awaited_since is not None:
            is_overdue = now - max(self._awaited_since, self._failing_since) >= min(_PATIENCE, self._ranks.timeout)
            if self._ranks.broadcast("gives up", is_overdue or not may_pass):
                error = type(error)(f"{error}\nThe local checkpoints are untouched. The command `copy` uploads one.")
                if not self._waiters:
                    raise error
                return self._finish(error)
        if may_pass and is_first and self._ranks.is_main:
            logger.warning("%s\nTraining goes on, and the upload is tried again.", error)
        with self._changed:
            self._changed.wait_for(lambda: self._requests, min(_PAUSE, self._ranks.timeout / 4))
        return True

    def _finish(self, error: CheckpointError | None) -> bool:
        """Resolve the futures of the callers of `wait`. Returns whether there are new requests."""
        if self._waiters or _is_exiting():
            self._backlog.log.flush()
        with self._changed:
            _resolve(self._waiters, error)
            self._waiters, self._awaited_since = [], None
            self._is_running = bool(self._requests)
            return self._is_running


def _resolve(requests: list[_Request] | list[futures.Future[None]], error: Exception | None) -> None:
    for request in requests:
        if isinstance(request, futures.Future) and error:
            request.set_exception(error)
        elif isinstance(request, futures.Future):
            request.set_result(None)


def _is_exiting() -> bool:
    """Return whether the script has ended, and Python is waiting for the threads."""
    return not threading.main_thread().is_alive()
