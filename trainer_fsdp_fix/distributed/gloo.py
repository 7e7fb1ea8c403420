"""Opens a gloo connection between the ranks, apart from the one that training uses."""

import os
import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trainer_fsdp_fix.distributed.interfaces import choose_interface

_INTERFACE = "GLOO_SOCKET_IFNAME"
_POLL_SECONDS = 0.005


def agree_on_session(store: dist.Store, rank: int, size: int, timeout: float) -> str:
    """Return a new random name, the same on all ranks, to prefix keys of the store with. Every rank must call it.

    torchrun's store can outlive a restart and still hold the keys of the last attempt, and its count of restarts
    differs by node. So each rank posts a new token, and rank 0 answers each token that it finds with the name. A token
    that was left by the last attempt gets an answer too, but nobody reads that.
    """
    token = secrets.token_hex(8)
    if rank != 0:
        store.set(f"token/{rank}", token)
        store.wait([f"answer/{token}"], timedelta(seconds=timeout))
        session = store.get(f"answer/{token}").decode()
        store.set(f"joined/{session}/{rank}", "")
        return session
    session, waiting, deadline = token, list(range(1, size)), time.monotonic() + timeout
    while waiting := [other for other in waiting if not store.check([f"joined/{session}/{other}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"rank {waiting[0]} has not connected")
        for other in waiting:
            if store.check([f"token/{other}"]):
                other_token = store.get(f"token/{other}").decode()
                store.set(f"answer/{other_token}", session)
        time.sleep(_POLL_SECONDS)
    return session


def connect(store: dist.Store, rank: int, size: int, timeout: float) -> tuple[Any, str | None]:
    """Return a new gloo group of all ranks, and this rank's interface. Every rank must call it, with one `store`."""
    limit = timedelta(seconds=timeout)
    chosen = choose_interface(store, rank, size, limit)
    is_ours = chosen is not None and _INTERFACE not in os.environ
    interface = os.environ.setdefault(_INTERFACE, chosen) if chosen else os.environ.get(_INTERFACE)
    try:
        return dist.ProcessGroupGloo(store, rank, size, limit), interface  # type: ignore[attr-defined]
    finally:
        if is_ours:
            del os.environ[_INTERFACE]
