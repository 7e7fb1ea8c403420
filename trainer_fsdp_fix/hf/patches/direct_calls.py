"""Supports a subclass that calls `Trainer.__init__(self, ...)` or `Trainer.train(self, ...)` in place of `super()`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch

CONSTRUCTOR = Patch(
    "transformers:Trainer.__init__",
    reason="Sends a subclass's direct call to this package's version, where `super()` would have led.",
    lifetime=Lifetime.BLOCK,
)
TRAIN = Patch("transformers:Trainer.train", reason="The same.", lifetime=Lifetime.TRAINING)


@contextlib.contextmanager
def redirected(
    patch: Patch, trainer: object, ours: Callable[..., Any], *, unless: Callable[[], bool]
) -> Iterator[None]:
    """For a block, send one trainer's calls of a method to `ours`. `unless()` is true if `ours` is the caller."""
    upstream = patch.get()

    @functools.wraps(upstream)
    def method(self: object, *args: Any, **kwargs: Any) -> Any:
        return (upstream if self is not trainer or unless() else ours)(self, *args, **kwargs)

    patch.set(method)
    try:
        yield
    finally:
        if patch.get() is method:  # Otherwise another library has wrapped it meanwhile.
            patch.set(upstream)
