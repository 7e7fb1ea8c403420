"""Runs the rest of a save in a background thread."""

import os
from concurrent.futures import Future, wait

_in_background: set[Future[None]] = set()
os.register_at_fork(after_in_child=_in_background.clear)  # A child has none of the threads.


def wait_for_background_saves() -> None:
    """Wait for every save of this process, whichever trainer began it. Ctrl-C can leave one running after `train()`."""
    wait(list(_in_background))
