"""Runs a function on real ranks. They are forked from the test process, which has done the slow imports once."""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import io
import logging
import os
import pickle
import secrets
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch

from tests.support.device import ON_GPU, take_a_gpu

_CLONE_NEWNS, _MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 0x20000, 1, 0x20, 0x1000, 0x4000, 0x40000
libc = ctypes.CDLL(None, use_errno=True)


@dataclasses.dataclass
class Outcome:
    """How a rank ended. `error` is an exception's type and text, `hung` or `died`."""

    value: object = None
    error: str | None = None
    log: str = ""


def run(job, ranks=2, **options):
    """Each rank's result. Fails the test if any rank fails."""
    outcomes = launch(job, ranks, **options)
    if failed := [f"--- rank {rank}: {one.error}\n{one.log[-3500:]}" for rank, one in enumerate(outcomes) if one.error]:
        pytest.fail(failed[0] + "".join("\n" + text.splitlines()[0] for text in failed[1:]), pytrace=False)
    return [outcome.value for outcome in outcomes]


def failure(job, ranks=2, **options):
    """The error that `job` raises, which must be the same on every rank."""
    outcomes = launch(job, ranks, **options)
    errors = {outcome.error for outcome in outcomes}
    assert len(errors) == 1, (errors, outcomes[0].log[-3000:])
    assert errors != {None}, "nothing was raised"
    return errors.pop()


def launch(job, ranks=2, *, nodes=1, enter=None, address="127.0.0.1", timeout=150):
    """`ranks` in all, spread evenly over `nodes`. `enter(node)` runs first in each, to set up its view of the world."""
    port, per_node = free_port(), ranks // nodes
    with tempfile.TemporaryDirectory() as mailbox:
        pids = []
        gc.freeze()  # Or each rank's first collection would copy the whole heap.
        for rank in range(ranks):
            sys.stdout.flush()
            if pid := os.fork():
                pids.append(pid)
                continue
            node, local = divmod(rank, per_node)
            settings = {"RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node, "WORLD_SIZE": ranks}
            settings |= {"LOCAL_WORLD_SIZE": per_node, "MASTER_ADDR": address, "MASTER_PORT": port}
            if ranks > 1:
                os.environ.update({name: str(value) for name, value in settings.items()})
            first = [functools.partial(enter, node)] if enter else []
            if ON_GPU:
                first.append(functools.partial(take_a_gpu, rank, ranks))
            _be_rank(job, first, Path(mailbox, str(rank)))
        deadline = time.monotonic() + timeout
        return [_collect(pid, Path(mailbox, str(rank)), deadline) for rank, pid in enumerate(pids)]


def rank():
    return int(os.environ.get("RANK", 0))


def node():
    return int(os.environ.get("GROUP_RANK", 0))


def free_port():
    """Stays free until it is used: the kernel hands out only higher ports, and each pytest worker has its own."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(10_000 + worker, 29_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    for _ in range(100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", secrets.choice(ports)))
            return probe.getsockname()[1]
    raise OSError("no free port")


class Disks:
    """One private disk for each node. With mount namespaces all have the same path; without, each has its own."""

    def __init__(self, root):
        self._root, self._mount_point = root / "disks", root / "mnt"
        self._mount_point.mkdir()
        self._mine = None

    def __getitem__(self, index):
        """A disk as the test sees it."""
        path = self._root / str(index)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def here(self):
        """This node's disk, as a rank sees it."""
        return self._mine

    def on(self, *order):
        """Options for `run`: node i has disk `order[i]`, and sees no other."""
        paths = [self[index] for index in order]

        def enter(node):
            self._mine = paths[node]
            if can_mount():
                own_mounts()
                mount(paths[node], self._mount_point, flags=_MS_BIND)
                mount("none", self._root, "tmpfs")
                self._mine = self._mount_point

        return {"nodes": len(order), "enter": enter}


@functools.cache
def can_mount():
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    os._exit(bool(libc.unshare(_CLONE_NEWNS)))


def own_mounts():
    if libc.unshare(_CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
    mount("none", "/", flags=_MS_REC | _MS_PRIVATE)


def mount(source, target, kind=None, flags=0, data=None):
    if libc.mount(os.fsencode(source), os.fsencode(target), kind and kind.encode(), flags, data and data.encode()):
        raise OSError(ctypes.get_errno(), f"cannot mount {source} on {target}")


def make_read_only(mount_point):
    mount("none", mount_point, flags=_MS_REMOUNT | _MS_BIND | _MS_RDONLY)


class _HostPickler(pickle.Pickler):
    """Moves tensors off the GPU. Once the test process has used CUDA, the ranks that it forks cannot."""

    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pickled(outcome):
    stream = io.BytesIO()
    _HostPickler(stream).dump(outcome)
    return stream.getvalue()


def _be_rank(job, first, box):
    try:
        os.setsid()
        log = os.open(box.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
        logging.getLogger("transformers").handlers = [logging.StreamHandler(sys.stderr)]
        for prepare in first:
            prepare()
        report = _pickled(Outcome(job()))
    except BaseException as error:
        traceback.print_exc(limit=-5)
        report = _pickled(Outcome(error=f"{type(error).__name__}: {error}"))
    finally:
        with contextlib.suppress(BaseException):
            box.write_bytes(report)
        os._exit(0)


def _collect(pid, box, deadline):
    while not (ended := os.waitpid(pid, os.WNOHANG)[0]) and time.monotonic() < deadline:
        time.sleep(0.01)
    if not ended:
        os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    outcome = pickle.loads(box.read_bytes()) if box.exists() else Outcome(error="died" if ended else "hung")
    outcome.log = box.with_suffix(".log").read_bytes().decode(errors="replace")
    return outcome
