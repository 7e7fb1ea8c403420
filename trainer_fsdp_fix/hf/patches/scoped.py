"""Replaces an attribute for the length of a block."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def replaced(target: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute of an instance or a module another value for the length of a block.

    The value goes straight into `vars(target)`, so `nn.Module` does not register it and no `__setattr__` runs.

    Raises:
        AttributeError: `target` has no such attribute, so the replacement would have no effect.
    """
    if not hasattr(target, name):
        raise AttributeError(f"{type(target).__name__} has no attribute {name!r} to replace.")
    attributes = vars(target)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:  # The attribute came from the class.
            attributes.pop(name, None)
        else:
            attributes[name] = before


def followed_by(function: Callable[..., Any], then: Callable[[], None]) -> Callable[..., Any]:
    """Return a function that calls `function`, then `then`, and returns the result of the first."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        then()
        return result

    return call
