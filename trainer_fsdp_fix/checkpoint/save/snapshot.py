"""Copies live shards to host memory, so that training can go on while they are written."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Sequence
from dataclasses import replace

import torch

from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.sharding.shard import LocalShard

# A cache line, and a multiple of every element size.
_ALIGNMENT = 64


class SnapshotBuffers:
    """Host memory that is allocated at the first save and reused by all later ones. For a GPU it is pinned."""

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def take(self, name: str, shards: Sequence[LocalShard]) -> list[LocalShard]:
        """Return finished copies of `shards`, which last until the next call with the same `name`."""
        sizes = [-(-shard.data.nbytes // _ALIGNMENT) * _ALIGNMENT for shard in shards]
        gpus = {shard.data.device for shard in shards if shard.data.is_cuda}
        if name not in self._buffers or len(self._buffers[name]) < sum(sizes):
            self._buffers.pop(name, None)
            self._buffers[name] = _allocate(sum(sizes), pinned=bool(gpus))
        parts = self._buffers[name][: sum(sizes)].split(sizes) if sizes else ()
        with contextlib.ExitStack() as streams:
            for gpu in gpus:
                if gpu not in self._streams:
                    self._streams[gpu] = torch.cuda.Stream(gpu)
                stream = self._streams[gpu]
                stream.wait_stream(torch.cuda.current_stream(gpu))  # The optimizer's step may still be queued there.
                streams.callback(stream.synchronize)
                streams.enter_context(torch.cuda.stream(stream))
            return [_copy_into(part, shard) for shard, part in zip(shards, parts, strict=True)]


def _copy_into(memory: torch.Tensor, shard: LocalShard) -> LocalShard:
    copy = memory[: shard.data.nbytes].view(shard.data.dtype).view(shard.data.shape)
    return replace(shard, data=copy.copy_(shard.data, non_blocking=shard.data.is_cuda))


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
