"""This host's memory, as far as this process may use it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# By cgroup version: the files with the limit and the usage, and the entries of `memory.stat` that can be reclaimed.
_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


class Memory(NamedTuple):
    total: int
    available: int


def host_memory(proc: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> Memory:
    """The tightest of the machine and of every cgroup around this process, such as a container or a SLURM job."""
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available), *_cgroup_limits(proc, mount)]
    return Memory(min(limit.total for limit in limits), min(limit.available for limit in limits))


def _cgroup_limits(proc: Path, mount: Path) -> Iterator[Memory]:
    for line in proc.read_text().splitlines() if proc.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, (limit_file, usage_file, cache) = (mount / "memory", _V1) if controllers else (mount, _V2)
        inner = Path(path.lstrip("/"))
        for folder in (root / part for part in (inner, *inner.parents)):
            with contextlib.suppress(OSError, ValueError):  # Not visible from a container, or the limit is "max".
                limit, used = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stats = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield Memory(limit, limit - used + sum(int(stats.get(name, 0)) for name in cache))
