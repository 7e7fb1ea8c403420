"""Keeps track of the files that this process is working on, so that an error can name the one that is slow."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

# Oldest first. It needs no lock, since each use is a single operation on a dict.
_in_progress: dict[object, tuple[str, Path]] = {}
os.register_at_fork(after_in_child=_in_progress.clear)  # A child has none of the threads that would end them.


@contextlib.contextmanager
def working_on(verb: str, path: Path) -> Iterator[None]:
    """Note that the block waits for the disk. `verb` says for what, such as `writing`."""
    key = object()
    _in_progress[key] = (verb, path)
    try:
        yield
    finally:
        _in_progress.pop(key, None)


def current_work() -> str | None:
    """Describe the oldest `working_on` block that any thread is in, as `writing <path>`, or return `None`."""
    for verb, path in _in_progress.copy().values():
        return f"{verb} {path}"
    return None
