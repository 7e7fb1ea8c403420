"""Replaces an attribute for the length of a block."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def replaced(target: object, name: str, value: object) -> Iterator[None]:
    """Give an object or a module another attribute for the length of a block."""
    attributes = vars(target)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before


def after_each_call(target: object, name: str, then: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """For the length of a block, run `then` whenever a method of `target` has returned."""
    method = getattr(target, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        then()
        return result

    return replaced(target, name, call)
