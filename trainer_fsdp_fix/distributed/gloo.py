"""Opens a gloo connection between the ranks, apart from the one that training uses."""

import contextlib
import ipaddress
import os
import secrets
import socket
import time
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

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


def connect(store: dist.Store, rank: int, size: int, timeout: float) -> Any:
    """Return a new gloo group of all ranks. Every rank must call it, with the same `store`."""
    limit = timedelta(seconds=timeout)
    address = _own_address(store, rank, size, limit)
    interface = None if _INTERFACE in os.environ else _interface_of(address)
    if interface:
        os.environ[_INTERFACE] = interface
    try:
        return dist.ProcessGroupGloo(store, rank, size, limit)  # type: ignore[attr-defined]
    finally:
        if interface:
            del os.environ[_INTERFACE]


def _own_address(store: dist.Store, rank: int, size: int, limit: timedelta) -> str | None:
    """Return the address at which the other ranks can reach this one.

    Left alone, gloo listens on whatever the host name resolves to. That is a loopback address on many clusters, where
    NCCL works all the same. So use the local address of the route to the main node. On the main node that may be a
    loopback address too, so there use the route to any other node.
    """
    address = _route_to(os.environ.get("MASTER_ADDR", ""))
    store.set(f"address/{rank}", address or "")
    keys = [f"address/{other}" for other in range(size)]
    store.wait(keys, limit)
    if _is_external(address):
        return address
    other = next(filter(_is_external, (store.get(key).decode() for key in keys)), None)
    return _route_to(other) if other else address


def _route_to(host: str) -> str | None:
    """Return the local address of the route to `host`, or `None`. Connecting a datagram socket sends no packet."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return None


def _is_external(address: str | None) -> bool:
    if not address:
        return False
    return not ipaddress.ip_address(address).is_loopback


def _interface_of(address: str | None) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return None
