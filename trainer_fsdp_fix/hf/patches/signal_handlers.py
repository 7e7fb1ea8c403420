"""Takes over signals during training, and gives them back."""

import signal
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, SideEffect

HANDLERS = SideEffect(
    "The handlers of SIGTERM and SIGUSR1, or of the signals given",
    reason="Note the signal, so that all ranks save at the end of the step. After a stop for a signal they stay "
    "installed, so that a second signal cannot cut the shutdown short.",
    lifetime=Lifetime.TRAINING,
)


def install(signals: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Send these signals to `handler`, and return their earlier handlers. Call it on the main thread."""
    return {number: signal.signal(number, handler) for number in set(signals)}


def restore(earlier: Mapping[int, Any]) -> None:
    """Put back the handlers that `install` returned."""
    for number, handler in earlier.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)  # `None`: it was set from C.
