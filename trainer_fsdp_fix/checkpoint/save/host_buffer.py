"""`HostBuffer`: the host memory for the snapshots of one write."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Sequence
from dataclasses import replace

import torch

from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.sharding.fingerprint import fingerprint_of
from trainer_fsdp_fix.sharding.shard import LocalShard

# A cache line, and a multiple of every element size.
_ALIGNMENT = 64


class HostBuffer:
    """Memory that is allocated once and reused by all later saves. For a GPU it is pinned.

    Attributes:
        shards: The shards of the last `fit`, with their data in this memory.
        times_unchanged: How often `fill_if_changed` has had nothing to copy since its last copy.
        has_ever_changed: Whether `fill_if_changed` has ever found that the values changed since its previous call.
    """

    def __init__(self) -> None:
        self.shards: list[LocalShard] = []
        self.times_unchanged, self.has_ever_changed = 0, False
        self._fingerprint: int | None = None
        self._memory: torch.Tensor | None = None
        self._outline: list[object] = []

    def fit(self, shards: Sequence[LocalShard]) -> None:
        """Make room for copies of `shards`, unless they have the places, types and shapes that they had last time."""
        outline: list[object] = [
            (one.key, one.spec, one.tile, one.region, one.dim_order, one.data.dtype, one.data.shape) for one in shards
        ]
        if outline == self._outline:
            return
        self.shards, self.times_unchanged, self._fingerprint, self._outline = [], 0, None, []
        sizes = [-(-shard.data.nbytes // _ALIGNMENT) * _ALIGNMENT for shard in shards]
        if self._memory is None or len(self._memory) < sum(sizes):
            self._memory = None
            self._memory = _allocate(sum(sizes), pinned=any(shard.data.is_cuda for shard in shards))
        parts = self._memory[: sum(sizes)].split(sizes) if sizes else ()
        self.shards = [
            replace(shard, data=part[: shard.data.nbytes].view(shard.data.dtype).view(shard.data.shape))
            for shard, part in zip(shards, parts, strict=True)
        ]
        self._outline = outline

    def fill(self, tensors: Sequence[torch.Tensor]) -> None:
        """Copy one tensor into each shard. From a GPU, the copies are only queued on the current stream."""
        self.times_unchanged, self._fingerprint = 0, None
        for shard, tensor in zip(self.shards, tensors, strict=True):
            shard.data.copy_(tensor, non_blocking=tensor.is_cuda)

    def fill_if_changed(self, tensors: Sequence[torch.Tensor]) -> None:
        """Hash the tensors on their own device, and copy them unless the buffer holds those values already."""
        fingerprint = fingerprint_of(tensors)
        if fingerprint == self._fingerprint:
            self.times_unchanged += 1
            return
        self.has_ever_changed |= self._fingerprint is not None
        self.fill(tensors)
        self._fingerprint = fingerprint


def _allocate(size: int, *, pinned: bool) -> torch.Tensor:
    """Map `size` bytes of host memory. torch's pinned allocator would round the size up to a power of two."""
    memory = mmap.mmap(-1, max(size, _ALIGNMENT), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):  # A data loader's workers would keep the old pages alive.
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    buffer = torch.frombuffer(memory, dtype=torch.uint8)
    if pinned:
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(buffer.data_ptr(), len(buffer), 0)):
            logger.warning("Host memory could not be pinned, so saves will hold up training for longer.")
            with contextlib.suppress(RuntimeError):  # CUDA reports that failure once more, at the next kernel.
                torch.ones(1, device="cuda").add_(1)
        else:
            weakref.finalize(buffer, _unpin, os.getpid(), buffer.data_ptr(), memory).atexit = False
    return buffer


def _unpin(process: int, address: int, memory: mmap.mmap) -> None:
    """Unpin a buffer. `memory` is an argument only so that it stays mapped until then."""
    if os.getpid() == process:
        torch.cuda.cudart().cudaHostUnregister(address)
