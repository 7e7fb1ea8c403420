"""Takes over signals during training, and gives them back."""

import signal
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, SideEffect

HANDLERS = SideEffect(
    "The handlers of SIGTERM and SIGUSR1, or of the signals given",
    reason="Note the signal, so that all ranks save at the end of the step. After a stop for a signal they stay "
    "installed, so that a second signal cannot cut the shutdown short.",
    lifetime=Lifetime.TRAINING,
)


class SignalHandlers:
    """Installs signal handlers and remembers the ones that they replace. Use it on the main thread."""

    def __init__(self) -> None:
        self._earlier: dict[int, Any] = {}

    def install(self, signals: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> None:
        """Send these signals to `handler`. After a second call, `restore` still goes back to before the first."""
        for number in signals:
            self._earlier.setdefault(number, signal.signal(number, handler))

    def restore(self) -> None:
        """Let the signals do what they did before `install`."""
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)  # `None`: it was set from C.
