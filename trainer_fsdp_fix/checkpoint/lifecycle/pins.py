"""`Pins`: the checkpoints that a background thread is reading, and that pruning therefore leaves alone."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

from trainer_fsdp_fix.distributed.ranks import Ranks


class Pins:
    """This rank's pins, by the checkpoint's name. A pin on any rank protects the checkpoint on all disks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    @contextlib.contextmanager
    def holding(self, name: str) -> Iterator[None]:
        """Pin a checkpoint for a block. It first waits for any pruning in progress, which may delete the checkpoint."""
        with self._lock:
            self._counts[name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._counts -= Counter([name])

    @contextlib.contextmanager
    def of_all_ranks(self, ranks: Ranks) -> Iterator[set[str]]:
        """Yield the pinned names, and let no pin be added during the block. Every rank must call it."""
        with self._lock:
            yield set().union(*ranks.gather("pins", set(self._counts)))
