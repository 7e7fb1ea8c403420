"""Finds out which ranks have missed the timeout because of a slow disk.

A rank that waits for its disk cannot say so in a collective. So a thread watches it, and posts a note to the job's
key-value store once it has been away from the other ranks for a quarter of the timeout.
Until then it posts nothing.

The notes are filed under the name of the last handshake that all ranks have passed. So those from before it, about
delays that ended in time, are never read.
"""

import contextlib
import json
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import torch.distributed as dist

from trainer_fsdp_fix.storage.activity import current_work

# A rank counts as slow while it was working on a file in `_BUSY_SAMPLES` of its last `_KEPT_SAMPLES` samples. That
# holds for many slow operations as it does for one that hangs, and stops holding soon after they end.
_SAMPLES_PER_TIMEOUT = 50
_KEPT_SAMPLES = 8
_BUSY_SAMPLES = 3

# The longest wait for a thread that uses the store. If the store's process is frozen, a call to it never returns.
_STORE_SECONDS = 2.0
# The store may live in rank 0, which therefore gives the others this long to read the notes before it raises.
_LINGER_SECONDS = 0.5

_FIRST_KEY = "slow/before the first handshake"


class DiskWatchdog:
    """Posts this rank's notes, and reads those of all ranks. Each `Ranks` has one.

    Attributes:
        is_waiting: Whether this rank is in a collective. If so, files that its other threads work on delay nobody.
    """

    def __init__(self, rank: int, store: dist.Store | None, timeout: float) -> None:
        self.is_waiting = False
        self._rank, self._store, self._timeout = rank, store, timeout
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self._watched_since: float | None = None
        self._key, self._handshake_time = _FIRST_KEY, time.monotonic()
        # This rank's note by key. It is kept here too, since the store may be gone by the time the disk answers.
        self._own_note: dict[str, str] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch this rank during the block. Blocks can be nested."""
        if self._thread is None and self._store is not None:
            self._thread = _start_thread(self._watch)  # It stays, since a thread for each block would slow a save.
        outer = self._watched_since
        self._watched_since = outer or time.monotonic()
        try:
            yield
        finally:
            self._watched_since = outer

    def close(self) -> None:
        """End the thread, which would otherwise keep the store open."""
        if self._thread and self._thread.is_alive():  # In a forked child it is not.
            self._stop.set()
            _join(self._thread)

    def forget_earlier_attempts(self) -> None:
        """Delete the notes that a job may have left in the store before it was restarted."""
        assert self._store is not None
        self._store.delete_key(_FIRST_KEY)

    def passed_handshake(self, position: str) -> None:
        """Record that all ranks have come to the handshake named `position`, so none is late."""
        self._key, self._handshake_time = f"slow/{position}", time.monotonic()

    def slow_ranks(self) -> list[str]:
        """After contact is lost, return `rank 1 on <host> was still writing <path>` for each rank that was too slow."""
        # Contact that is lost this early was lost to a crash. The margin is for ranks that left the handshake earlier.
        if time.monotonic() - self._handshake_time < 0.9 * self._timeout:
            return []
        notes: dict[int, str | None] = {}
        _join(_start_thread(lambda: notes.update(self._read_notes())))
        if own_note := self._own_note.get(self._key):
            notes[self._rank] = own_note
        slow = [note for _, note in sorted(notes.items()) if note]
        if slow and self._rank == 0:
            time.sleep(_LINGER_SECONDS)
        return slow

    def _watch(self) -> None:
        host = socket.gethostname()
        samples: deque[str | None] = deque(maxlen=_KEPT_SAMPLES)
        note, missed_timeout, store_works = None, False, True
        while not self._stop.wait(self._timeout / _SAMPLES_PER_TIMEOUT):
            key, now = self._key, time.monotonic()
            away = now - max(self._watched_since or now, self._handshake_time)
            samples.append(None if self.is_waiting else current_work())
            busy = [work for work in samples if work]
            previous, note = note, None
            if away >= self._timeout / 4 and len(busy) >= _BUSY_SAMPLES:
                note = f"rank {self._rank} on {host} was still {busy[-1]}"
                self._own_note, missed_timeout = {key: note}, away >= self._timeout
            elif not missed_timeout:  # Otherwise the note is needed at the next collective, however late that comes.
                self._own_note = {}
            if store_works and (note or previous):
                store_works = self._post(key, note)

    def _post(self, key: str, note: str | None) -> bool:
        """Replace this rank's note, or withdraw it with `None`. Returns whether the store could be reached."""
        assert self._store is not None
        try:
            self._store.append(key, json.dumps([self._rank, note]) + "\n")  # type: ignore[attr-defined]
        except RuntimeError:
            return False
        return True

    def _read_notes(self) -> dict[int, str | None]:
        """Return the latest note of each rank that has posted one, or nothing if the store is gone."""
        with contextlib.suppress(RuntimeError):
            if self._store is not None and self._store.check([self._key]):
                return dict(json.loads(line) for line in self._store.get(self._key).splitlines())
        return {}


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    """Run `work` in a thread for which Python does not wait at exit. It is skipped if no thread can be started."""
    thread = threading.Thread(target=work, name="fsdp_safe watchdog", daemon=True)
    with contextlib.suppress(RuntimeError):  # Python 3.12 refuses during shutdown, when a save may still be running.
        thread.start()
    return thread


def _join(thread: threading.Thread) -> None:
    # The garbage collector can run `close` in any thread, the watchdog's included.
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(_STORE_SECONDS)
