"""Checks on values from parsed JSON. They raise `TypeError` or `ValueError`, which the caller reports as damage."""

import os
import re
from typing import Any, TypeVar

T = TypeVar("T")


def typed(value: Any, kind: type[T]) -> T:
    """Return `value` after checking its exact type, so that `true` does not pass for an integer."""
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def count(value: Any) -> int:
    """Return `value` after checking that it is an integer from 0 to the largest `int64`."""
    require(0 <= typed(value, int) < 1 << 63, "a count is out of range")
    return int(value)


def optional_count(value: Any) -> int | None:
    """Check `value` as `count` does, unless it is `None`."""
    return None if value is None else count(value)


def identifier(value: Any) -> str:
    """Return the id of a save, a job or a run after checking its form. It may become part of a file's name."""
    require(re.fullmatch("[0-9a-f]{16}", typed(value, str)), "an id is not 16 hexadecimal digits")
    return str(value)


def relative_path(path: Any) -> str:
    """Return `path` after checking that it names something inside the checkpoint's folder."""
    parts = typed(path, str).split("/")
    require(all(part not in ("", ".", "..") and "\0" not in part for part in parts), f"{path!r} points outside it")
    os.fsencode(path)  # Raises if no file can have this name.
    return str(path)


def require(condition: object, problem: str) -> None:
    """Raise `ValueError(problem)` unless `condition` holds."""
    if not condition:
        raise ValueError(problem)
