"""`Lag`: how far the remote is behind the local saves, which is what losing every node would cost."""

import threading
import time
from collections import deque
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry
from trainer_fsdp_fix.messages import readable_time

# One save that is being sent and one that waits behind it are normal.
_SAVES_BEFORE_WARNING = 3
# Few, so that an upload which an outage has held up is soon forgotten.
_UPLOADS_REMEMBERED = 3


class LagFigures(NamedTuple):
    """The lag at one moment."""

    steps: int
    """From the newest checkpoint in the remote to the newest local one."""
    seconds: float
    """How long ago the oldest save was made that the remote has not caught up with."""
    upload_seconds: float
    """How long the last upload took, or 0 before the first."""


class Lag:
    """Follows one job's saves and uploads. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reached: Entry | None = None  # The newest checkpoint of the job's line that the remote has.
        self._uploads: deque[float] = deque(maxlen=_UPLOADS_REMEMBERED)  # Their seconds.
        self._ahead: list[tuple[Entry, float]] = []  # The saves that are newer than the remote's, with their times.
        self._warn_at = _SAVES_BEFORE_WARNING

    def note_start(self, reached: Entry | None) -> None:
        """Note the newest checkpoint in the remote that the job continues."""
        with self._lock:
            self._reached, self._ahead = reached, []

    def note_save(self, entry: Entry) -> str | None:
        """Note a checkpoint that is waiting. Returns a warning each time that the number of those has doubled."""
        with self._lock:
            if self._reached and entry.age_key < self._reached.age_key:
                return None
            self._ahead.append((entry, time.monotonic()))
            if len(self._ahead) < self._warn_at:
                return None
            self._warn_at *= 2
            age = readable_time(time.monotonic() - self._ahead[0][1])
            return f"is {len(self._ahead)} saves behind: nothing from {self._ahead[0][0].name} on, {age} ago, is there"

    def note_upload(self, entry: Entry, seconds: float) -> int:
        """Note that a checkpoint has arrived. Returns how many saves the remote is still behind."""
        with self._lock:
            self._uploads.append(seconds)
            self._reached = max(self._reached or entry, entry, key=lambda one: one.age_key)
            self._ahead = [(other, saved) for other, saved in self._ahead if other.age_key > entry.age_key]
            if len(self._ahead) < _SAVES_BEFORE_WARNING - 1:
                self._warn_at = _SAVES_BEFORE_WARNING
            return len(self._ahead)

    def seconds_for_last_uploads(self, guess: float) -> float:
        """Return how long a stop would wait for uploads. Until one has been timed, it is taken to last `guess`."""
        with self._lock:  # The last upload may queue behind one in progress and behind the best checkpoint's.
            return (max(self._uploads, default=0) or guess) * (1 + min(len(self._ahead), 2))

    def figures(self) -> LagFigures:
        """Return the lag as it is now."""
        with self._lock:
            last_upload = self._uploads[-1] if self._uploads else 0.0
            if not self._ahead:
                return LagFigures(0, 0.0, last_upload)
            steps = max(0, self._ahead[-1][0].progress - (self._reached.progress if self._reached else 0))
            return LagFigures(steps, time.monotonic() - self._ahead[0][1], last_upload)
