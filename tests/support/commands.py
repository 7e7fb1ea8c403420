"""Runs commands as a user would type them."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.ranks import free_port

ROOT = Path(__file__).parents[2]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]


def torchrun(ranks):
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]


def call(*commands, timeout=400, cwd=ROOT, **variables):
    """Runs the commands side by side, and returns what the first one printed. Each must succeed."""
    with contextlib.ExitStack() as stack:
        started = []
        for command in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(
                list(map(str, command)), cwd=cwd, env=os.environ | variables, stdout=log, stderr=log
            )
            stack.callback(process.terminate)
            started.append((process, log))
        outputs = []
        for process, log in started:
            process.wait(timeout)
            log.seek(0)
            outputs.append(log.read())
            assert process.returncode == 0, outputs[-1][-5000:]
        return outputs[0]
