"""Chooses the network interface on which a rank listens for the package's own connections."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from datetime import timedelta

import psutil
import torch.distributed as dist


def choose_interface(store: dist.Store, rank: int, size: int, limit: timedelta) -> str | None:
    """Return the interface that NCCL was told to use, or else one that reaches the others. Every rank must call it.

    Left alone, gloo listens on whatever the host name resolves to. That is a loopback address on many clusters, and the
    slow management network on others, where NCCL works all the same.
    """
    routed = _interface_of(_own_address(store, rank, size, limit))
    usable = sorted(_external_interfaces(), key=lambda name: name != routed)  # Among equals, the one known to work.
    named = first_match(os.environ.get("NCCL_SOCKET_IFNAME", ""), usable)
    # A rank without such an interface may have no route to the others', so all take it or none does.
    if named is None:
        store.add("unnamed", 1)
    if store.add("chosen", 1) == size:
        store.set("all chosen", "")
    store.wait(["all chosen"], limit)
    return routed if store.add("unnamed", 0) else named


def first_match(setting: str, names: Sequence[str]) -> str | None:
    """Return the first of `names` that a value of `NCCL_SOCKET_IFNAME` allows, by the order of its entries.

    The value lists prefixes, separated by commas. After a leading `^` they are excluded. After `=` or `^=` they are
    whole names.
    """
    entries = setting.strip().removeprefix("^")
    is_exact = entries.startswith("=")
    patterns = [entry.partition(":")[0].strip() for entry in entries.removeprefix("=").split(",")]
    matches = [
        name
        for pattern in filter(None, patterns)
        for name in names
        if (name == pattern if is_exact else name.startswith(pattern))
    ]
    if setting.strip().startswith("^"):
        matches = [name for name in names if name not in matches]
    return next(iter(matches), None)


def _external_interfaces() -> list[str]:
    """Return the interfaces that are up, and have an address that another host could connect to."""
    states = psutil.net_if_stats()
    names = []
    for name, entries in psutil.net_if_addrs().items():
        addresses = [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        # Any interface that is up has a link-local IPv6 address, which ends in its `%name`.
        if name in states and states[name].isup and any(_is_external(one) for one in addresses if "%" not in one):
            names.append(name)
    return names


def _own_address(store: dist.Store, rank: int, size: int, limit: timedelta) -> str | None:
    """Return the address at which the other ranks can reach this one.

    That is the local address of the route to the main node. On the main node it may be a loopback address, so there
    use the route to any other node.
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
