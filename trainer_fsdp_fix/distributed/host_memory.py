"""Finds out how much of this host's memory the process may use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups reports memory."""

    subfolder: str
    limit: str
    usage: str
    reclaimable: tuple[str, ...]
    """The entries of `memory.stat` that count as used, but that the kernel frees when it needs to: the page cache."""


_V1 = _CgroupFiles(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_V2 = _CgroupFiles("", "memory.max", "memory.current", ("inactive_file", "active_file"))


class Memory(NamedTuple):
    """Amounts of memory, in bytes."""

    total: int
    available: int


def host_memory(proc: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> Memory:
    """Return the tightest limits of the machine and of the cgroups around this process (a container, a SLURM job)."""
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available), *_cgroup_limits(proc, mount)]
    return Memory(min(limit.total for limit in limits), min(limit.available for limit in limits))


def _cgroup_limits(proc: Path, mount: Path) -> Iterator[Memory]:
    if not proc.exists():
        return
    for line in proc.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version = _V1 if controllers else _V2
        inner = Path(path.lstrip("/"))
        for folder in (mount / version.subfolder / part for part in (inner, *inner.parents)):
            with contextlib.suppress(OSError, ValueError):  # Not visible from a container, or the limit is "max".
                limit, used = (int((folder / name).read_text()) for name in (version.limit, version.usage))
                stats = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield Memory(limit, limit - used + sum(int(stats.get(name, 0)) for name in version.reclaimable))
