"""How a rank leaves. The other tests' ranks skip the interpreter's shutdown, so these are started by torchrun."""

import pytest

from tests.support.commands import call, torchrun

pytestmark = pytest.mark.integration

SCRIPT = """
import atexit, contextlib, os, time, weakref
from pathlib import Path

def gloo_workers(expected):
    # /proc lags behind a thread's start and end.
    deadline, found = time.monotonic() + 30, None
    while found != expected and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            found = sum("gloo_runloop" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
    return found

@atexit.register  # The first to be registered runs last.
def at_the_end():
    left, freed, late = gloo_workers(0), default() is None, kept.gather("late", 7)
    os.write(1, f"workers left: {left}, default group freed: {freed}, late: {late}".encode())
    os._exit(0)

import torch.distributed as dist
from trainer_fsdp_fix.distributed.registry import job_ranks

dist.init_process_group("gloo")
default, kept = weakref.ref(dist.group.WORLD), job_ranks(60)
assert kept.gather("rank", kept.rank) == job_ranks(60, "background").gather("rank", kept.rank) == [0, 1]
assert gloo_workers(6) == 6  # Two for each group.
dist.destroy_process_group()
"""

FORK = """
import atexit, os, signal, sys

atexit.register(lambda: child == 0 and os._exit(0))  # Runs after ours, and leaves torch's own group alone.

import torch.distributed as dist
from trainer_fsdp_fix.distributed.registry import job_ranks

dist.init_process_group("gloo")
job_ranks(60).barrier("connect")
if (child := os.fork()) == 0:
    signal.alarm(60)
    sys.exit()
os.write(1, f"child's status: {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])};".encode())
dist.destroy_process_group()
"""


def test_no_gloo_thread_outlives_the_exit_handlers(tmp_path):
    """Such a thread aborts the process if it is still releasing the tensors of the last collective."""
    (tmp_path / "script.py").write_text(SCRIPT)
    output = call([*torchrun(2), tmp_path / "script.py"])
    assert output.count("workers left: 0, default group freed: True, late: [7, 7]") == 2, output


def test_a_forked_child_does_not_wait_for_its_parents_threads(tmp_path):
    (tmp_path / "script.py").write_text(FORK)
    output = call([*torchrun(2), tmp_path / "script.py"])
    assert output.count("child's status: 0;") == 2, output
