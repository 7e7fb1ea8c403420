"""Marks a hidden folder with the process that uses it, so that others can tell work in progress from a leftover."""

import contextlib
import os
from pathlib import Path

from trainer_fsdp_fix.storage.activity import working_on

MARKER = ".fsdp_safe-owner"


def mark(folder: Path) -> None:
    """Record this process as the owner of `folder`."""
    identity = "unknown"
    with contextlib.suppress(OSError):  # Some sandboxes have only a part of /proc.
        identity = f"{_machine()} {os.getpid()} {_start_time(os.getpid())}"
    with working_on("writing", folder / MARKER):
        (folder / MARKER).write_text(identity)


def is_in_use(folder: Path) -> bool | None:
    """Return whether the owner of `folder` is another process that still runs, or `None` if that cannot be known.

    It can be known only on the owner's machine, and in its container.
    """
    try:
        machine, process, started = (folder / MARKER).read_text().split()
        if machine != _machine():
            return None
        return int(process) != os.getpid() and _start_time(int(process)) == started
    except FileNotFoundError:
        return False
    except (OSError, ValueError):
        return None


def _machine() -> str:
    """Return a name for the set of processes that share this one's process ids."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"


def _start_time(process: int) -> str | None:
    """Return when a process began, in ticks since the boot, or `None` if it has ended.

    psutil's `create_time` will not do, since it changes when the system's clock is set.
    """
    try:
        state, *fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == "Z" else fields[18]
