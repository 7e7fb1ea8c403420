"""Prints a line for each save, but only one now and then for a run that saves all the time."""

import logging
import time
from pathlib import Path

from trainer_fsdp_fix.messages import announce, logger, readable_size

# A token bucket: up to `_BURST` lines are printed without delay, and after that one every `_SECONDS_PER_LINE`.
_BURST = 6
_SECONDS_PER_LINE = 30.0


class SaveLog:
    """A rate-limited log of one manager's saves, or of its uploads. At the level `info`, every line is printed."""

    def __init__(self) -> None:
        self._allowance, self._updated = float(_BURST), time.monotonic()
        self._last_line = self._kind = ""
        self._unprinted = 0

    def add(self, folder: Path, size: int, seconds: float, stall: float | None) -> None:
        """Report a commit. `stall` is how long training waited, if the save went on in the background."""
        waited = f", of which training waited {stall:.2f} s" if stall else ""
        self.add_line(f"Saved {folder} ({readable_size(size)}) in {seconds:.2f} s{waited}", "saves")

    def add_line(self, line: str, kind: str) -> None:
        """Report one of a series of events. `kind` is their name in the plural."""
        self._last_line, self._kind = line, kind
        self._unprinted += 1
        now = time.monotonic()
        self._allowance = min(_BURST, self._allowance + (now - self._updated) / _SECONDS_PER_LINE)
        self._updated = now
        if self._allowance >= 1 or logger.getEffectiveLevel() <= logging.INFO:
            self._allowance = max(0, self._allowance - 1)
            self.flush()

    def flush(self) -> None:
        """Print the line of the last save, if that has been held back."""
        count, self._unprinted = self._unprinted, 0
        if count:
            announce(self._last_line + (f", the last of {count} {self._kind}" if count > 1 else ""))
