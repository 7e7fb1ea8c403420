"""Keeps a data loader's workers alive when a signal goes to all processes of a job.

torchrun and SLURM send SIGTERM to the workers too. A worker that dies of it makes its rank raise at an arbitrary
moment, which may be in the middle of the save that the signal has asked for.
"""

import os
import signal
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, SideEffect

WORKER_INIT = SideEffect(
    "`worker_init_fn` of the trainer's data loaders",
    reason="Makes workers ignore those signals, unless their own rank sends them. Programs that a worker "
    "starts inherit the blocked signals.",
    lifetime=Lifetime.OBJECT,
)


def shield_workers(loader: Any, signals: Collection[int]) -> None:
    """Make the workers that a loader starts from now on ignore `signals` from anyone but their parent."""
    loader = getattr(loader, "base_dataloader", loader)
    workers = getattr(loader, "num_workers", 0)
    if signals and workers and hasattr(signal, "sigwaitinfo"):
        init = getattr(loader, "worker_init_fn", None)
        if not isinstance(init, _ShieldedInit):
            loader.worker_init_fn = _ShieldedInit(frozenset(signals), init)


@dataclass(frozen=True)
class _ShieldedInit:
    """A `worker_init_fn` that blocks `signals`. It is a class because spawned workers get it by pickle."""

    signals: frozenset[int]
    upstream: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, self.signals)  # Later threads inherit this.
        threading.Thread(target=self._obey_the_parent, daemon=True).start()
        if self.upstream:
            self.upstream(worker)

    def _obey_the_parent(self) -> None:
        """Exit when the parent sends one of the signals, as torch does to end a worker. Ignore other senders."""
        while signal.sigwaitinfo(self.signals).si_pid != os.getppid():
            pass
        os._exit(0)
