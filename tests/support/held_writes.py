"""Makes sure that a background save writes from its snapshot, and not from state that training has changed since."""

import threading

import torch.distributed as dist

from tests.support.faults import before_each_write
from tests.support.training import At


def holding_back_writes(folder, *, until):
    """A callback that lets no tensor be written before the step `until`, and asserts that none was. Runs in a rank."""
    go = threading.Event()
    before_each_write(go.wait)

    def release(_):
        written = list(folder.glob("**/*.safetensors"))
        if dist.is_initialized():
            dist.barrier()
        go.set()
        assert not written

    return At(until, release)
