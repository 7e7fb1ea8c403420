"""Lets the ranks wait for each other during work that may take longer than the timeout, such as an upload."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.storage.threads import in_thread

_REPORT_SECONDS = 1.0

T = TypeVar("T")


class Meter:
    """Counts the bytes of a transfer that the ranks share.

    Attributes:
        own: Those that this rank has moved.
        of_all: Those that all ranks had moved at their last report.

    Args:
        advance: A progress callback, which is called with each increase of `of_all`.
    """

    def __init__(self, advance: Callable[[int], object] = lambda _: None) -> None:
        self.own = self.of_all = 0
        self._advance, self._lock = advance, threading.Lock()

    def add(self, size: int) -> None:
        """Count some bytes. Any thread may call it."""
        with self._lock:
            self.own += size

    def note_report(self, of_all: int) -> None:
        """Record the sum of all ranks' latest counts, and advance the progress by the increase."""
        self._advance(of_all - self.of_all)
        self.of_all = of_all


def run_long(ranks: Ranks, work: Callable[[], T], meter: Meter | None = None) -> T:
    """Run `work`, which makes no collective, and return once every rank's has ended. Call it inside `ranks.together`.

    Meanwhile the ranks report to each other every second, so only one that has died or hangs misses the timeout.
    """
    future, meter = in_thread(work), meter or Meter()
    while True:
        futures.wait([future], min(_REPORT_SECONDS, ranks.timeout / 4))
        is_running = not future.done()
        # One integer carries both: the lowest bit says whether the work still runs, and the others count the bytes.
        reports = ranks.gather_counts("long work", 2 * meter.own + is_running)
        meter.note_report(sum(report // 2 for report in reports))
        if not any(report % 2 for report in reports):
            break
    result = future.result()
    ranks.barrier("long work done")  # Raises if it has failed on another rank.
    return result


def run_on_main(ranks: Ranks, work: Callable[[], T]) -> T:
    """Run `work` on rank 0 as `run_long` does, and return its result on every rank."""
    return ranks.broadcast("result", run_long(ranks, lambda: work() if ranks.is_main else None))  # type: ignore[return-value]
