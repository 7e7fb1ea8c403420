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
    """A new random name, the same on all ranks, for keys that no earlier attempt of this job can have set.

    torchrun's store can outlive a restart, and its count of restarts differs by node. So each rank posts a token, and
    rank 0 answers the tokens that it finds. The answer to a dead rank's token is never read.
    """
    token = secrets.token_hex(8)
    if rank:
        store.set(f"token/{rank}", token)
        store.wait([f"answer/{token}"], timedelta(seconds=timeout))
        session = store.get(f"answer/{token}").decode()
        store.set(f"joined/{session}/{rank}", "")
        return session
    waiting, deadline = list(range(1, size)), time.monotonic() + timeout
    while waiting := [other for other in waiting if not store.check([f"joined/{token}/{other}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"rank {waiting[0]} has not connected")
        for other in waiting:
            if store.check([f"token/{other}"]):
                store.set(f"answer/{store.get(f'token/{other}').decode()}", token)
        time.sleep(_POLL_SECONDS)
    return token


def connect(store: dist.Store, rank: int, size: int, timeout: float) -> Any:
    """A gloo group of all ranks. Blocks until each of them has called this with the same `store`."""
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


def _own_address(store: dist.Store, rank: int, size: int, limit: timedelta) -> str:
    """The address at which the other ranks can reach this one.

    Left alone, gloo listens on whatever the host name resolves to. That is a loopback address on many clusters, where
    NCCL works all the same. So take the route to the main node, and on the main node the route to any other.
    """
    address = _route_to(os.environ.get("MASTER_ADDR", ""))
    store.set(f"address/{rank}", address)
    keys = [f"address/{other}" for other in range(size)]
    store.wait(keys, limit)
    if _is_external(address):
        return address
    other = next(filter(_is_external, (store.get(key).decode() for key in keys)), None)
    return _route_to(other) if other else address


def _route_to(host: str) -> str:
    """The local address of the route to `host`, or nothing. Connecting a datagram socket sends no packet."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as detect_topology:
            detect_topology.connect(target)
            return str(detect_topology.getsockname()[0])
    return ""


def _is_external(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address).is_loopback


def _interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return None
