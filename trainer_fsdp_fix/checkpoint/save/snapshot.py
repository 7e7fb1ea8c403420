"""Copies live shards to host memory, so that training can go on while they are written.

Weights that training changes are copied at once. The rest of a snapshot, its **late part**, may overlap the next
forward and backward pass: the copy of the optimizer's state, and the check whether frozen weights are as they were.
"""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from trainer_fsdp_fix.backends.copy_on_write import lazy_clones, unshare
from trainer_fsdp_fix.checkpoint.save.host_buffer import HostBuffer
from trainer_fsdp_fix.checkpoint.save.writes import TensorWrite, Write
from trainer_fsdp_fix.errors import CheckpointError

# The check of frozen weights moves to the late part only after this many saves have found them unchanged, and never
# once they have changed. It is two, since the first save may follow the first copy without a step between them.
_SAVES_UNTIL_TRUSTED = 2

W = TypeVar("W", bound=Write)
_Work = Callable[[HostBuffer, Sequence[torch.Tensor]], None]


class Overlap(NamedTuple):
    """What a snapshot may leave to its late part. The caller then calls `wait` before the optimizer's next step."""

    optimizer: bool = False
    """Whether to defer the copy of an optimizer's state. It reads copy-on-write clones, so later changes stay out."""
    frozen: Callable[[], bool] = lambda: False
    """Returns whether to defer the check of frozen weights. If so, nothing may change them until `wait` returns."""


class _Job(NamedTuple):
    work: _Work
    buffer: HostBuffer
    tensors: list[torch.Tensor]
    ready: dict[torch.device, torch.cuda.Event]
    """For each GPU, an event recorded at the save. The copy waits for it, as an optimizer step may still be queued."""


class Snapshots:
    """Takes the snapshots of one manager's saves. Each lasts until the next `begin`.

    Attributes:
        waited: The seconds spent in `wait` since the last `begin`.
    """

    def __init__(self) -> None:
        self.waited = 0.0
        self._buffers: defaultdict[str, HostBuffer] = defaultdict(HostBuffer)
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._overlap = Overlap()
        self._shared: list[torch.Tensor] = []  # The live tensors that have lazy clones.
        self._lock = threading.Lock()  # Guards the next two.
        self._late: list[_Job] = []
        self._failure: Exception | None = None

    def begin(self, overlap: Overlap) -> None:
        """Start a snapshot. The one before must have been written or given up."""
        self.discard()
        self._overlap, self._failure, self.waited = overlap, None, 0.0

    def of(self, write: W) -> W:
        """Return a write with copies in place of its live shards. Call `finish` before reading those."""
        if not isinstance(write, TensorWrite):
            return write
        buffer, tensors = self._buffers[write.name], [shard.data for shard in write.shards]
        buffer.fit(write.shards)
        work = HostBuffer.fill_if_changed if write.frozen else HostBuffer.fill
        job = _Job(work, buffer, tensors, _record_events(tensors))
        is_steady = buffer.times_unchanged >= _SAVES_UNTIL_TRUSTED and not buffer.has_ever_changed
        if write.frozen and is_steady and self._overlap.frozen():
            self._late.append(job)
        elif write.is_optimizer_state and self._overlap.optimizer and (clones := self._clones_of(tensors)):
            self._late.append(job._replace(tensors=clones))
        else:
            self._run(job)
        return replace(write, shards=buffer.shards)

    def finish(self) -> None:
        """Carry out the late part. The thread that writes the snapshot calls this first."""
        self._run_late_part()
        if self._failure:
            raise self._failure

    def wait(self) -> None:
        """Block until the snapshot no longer reads live memory. A failure is raised later, by `finish`."""
        began = time.perf_counter()
        self._run_late_part()
        unshare(self._shared)
        self._shared = []
        self.waited += time.perf_counter() - began

    def discard(self) -> None:
        """Give up a snapshot that no thread is writing."""
        while self._late:
            self._late.pop().tensors.clear()
        self.wait()

    def _clones_of(self, tensors: list[torch.Tensor]) -> list[torch.Tensor] | None:
        self._shared += tensors
        return lazy_clones(tensors)

    def _run_late_part(self) -> None:
        with self._lock:
            while self._late:
                job = self._late.pop(0)
                try:
                    self._run(job)
                except Exception as error:
                    self._failure = error
                except BaseException:
                    self._failure = CheckpointError("the copy of its state was interrupted.")
                    raise
                finally:
                    job.tensors.clear()

    def _run(self, job: _Job) -> None:
        with self._beside_training(job.ready):
            job.work(job.buffer, job.tensors)

    @contextlib.contextmanager
    def _beside_training(self, ready: dict[torch.device, torch.cuda.Event]) -> Iterator[None]:
        """Run a block on a side stream of each GPU, after its event in `ready`, and synchronise at the end."""
        with contextlib.ExitStack() as streams:
            for gpu, event in ready.items():
                # A new thread is on GPU 0. Leaving a stream from there would make a CUDA context on that GPU.
                streams.enter_context(torch.cuda.device(gpu))
                if gpu not in self._streams:
                    self._streams[gpu] = torch.cuda.Stream(gpu)
                stream = self._streams[gpu]
                stream.wait_event(event)
                streams.callback(stream.synchronize)
                streams.enter_context(torch.cuda.stream(stream))
            yield


def _record_events(tensors: Iterable[torch.Tensor]) -> dict[torch.device, torch.cuda.Event]:
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    return {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}
