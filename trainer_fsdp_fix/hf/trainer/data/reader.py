"""`Reader`: takes the batches from a loader, below accelerate's reading ahead, and keeps a `Record` of them."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from trainer_fsdp_fix.checkpoint.state.registered import has_state_dict
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.hf.trainer.data.digest import digest
from trainer_fsdp_fix.hf.trainer.data.generators import Generators, RandomStates, changed
from trainer_fsdp_fix.hf.trainer.data.pipeline import Pipeline
from trainer_fsdp_fix.hf.trainer.data.record import Record, StoredSnapshots, host_copy, is_storable, stored
from trainer_fsdp_fix.hf.trainer.data.snapshots import Snapshot, StreamState, WorkerBatch, WorkerHooks

# A resume makes at least this many samples of each worker again, to check that a stream's state is exact.
_CHECKED_SAMPLES = 8
# The limit of `Record.draws`, whose entries take about 5 kB each.
_MOST_DRAWS = 2048


@dataclasses.dataclass
class _Anchor:
    """The generators and each worker's state just before a read, from which a resume can start a new iterator."""

    random: RandomStates
    snapshots: dict[int, Snapshot]

    @functools.cached_property
    def stored(self) -> StoredSnapshots:
        return stored(self.snapshots)


@dataclasses.dataclass
class _Read:
    """What is kept of one batch, so that a resume can make it again and compare."""

    index: int
    disturbed: RandomStates
    """The generators that something else has drawn from since the previous read."""
    digest: int
    anchor: _Anchor | None
    """The state from which a resume can start at this read, or `None` if it cannot."""


class _Indices:
    """Stands in for the sampler that tells a loader what to fetch. Persistent workers keep it for later epochs."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self._sampler = sampler
        self.set()

    def set(self, skip: int = 0, sizes: Sequence[int] = (), *, is_empty: bool = False) -> None:
        """Make later iterators leave out `skip` batches, begin with batches of `sizes`, or yield nothing."""
        self._skip, self._sizes, self._is_empty = skip, sizes, is_empty
        self.skipped = 0

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if self._is_empty:
            return iter(())
        self.skipped = self._skip
        resized = ([None] * size for size in self._sizes)  # For a stream, only the length of a list matters.
        return itertools.chain(resized, itertools.islice(self._sampler, self._skip, None))


class Reader:
    """Iterates over `Pipeline.base` for one run.

    Attributes:
        count: How many batches have been read in this epoch, including those that were skipped.
        consumed: How many of them the loop has got.
        ready: Batches that have been read already, and are to be given out first.
        stream: The state of what makes the batches in this process.
        snapshots: Each worker's snapshot after its latest batch, or `None` if it took none then.
        start, draws, sizes, head, ended: As in a `Record`.
    """

    ready: deque[Any]
    _after: RandomStates  # The generators after the latest read.

    def __init__(self, pipeline: Pipeline, generators: Generators, tracked: Mapping[str, Any]) -> None:
        self._pipeline, self._generators, self._tracked = pipeline, generators, tracked
        self._indices: _Indices | None = None
        # Persistent workers with our hooks must not serve a callback that goes through the loader.
        self._base = copy.copy(pipeline.base) if pipeline.keeps_workers and pipeline.can_hook_workers else pipeline.base
        local_dataset = None if pipeline.workers else pipeline.dataset  # Workers have copies of their own.
        holder = pipeline.base if has_state_dict(pipeline.base) else local_dataset
        self.stream = StreamState(holder if pipeline.is_stream else None)
        self.snapshots: dict[int, Snapshot | None] = {}
        samples = _CHECKED_SAMPLES if pipeline.is_stream else 1
        # The anchor stays this many reads behind the loop.
        self._window = max(1, pipeline.workers) * math.ceil(samples / (pipeline.batch_size or samples))
        self._can_store_head = True
        self.begin_epoch()

    def begin_epoch(self) -> None:
        """Forget the last epoch, except for the generators of workers that live on."""
        self._iterator: Iterator[Any] | None = None
        self._is_used = False
        self.start: RandomStates = {}
        self.draws: tuple[tuple[int, RandomStates], ...] = ()
        self.sizes: tuple[tuple[int, int], ...] = ()
        self.head: tuple[Any, ...] = ()
        self.count = self.consumed = 0
        if self._indices is not None:
            self._indices.set()
        self._restart(self.surviving_snapshots())

    def end_epoch(self, *, is_last: bool) -> None:
        """Let go of the iterator. The record stays as it is."""
        if is_last and self._base is not self._pipeline.base:
            self.close()
        self._iterator = None

    def surviving_snapshots(self) -> dict[int, Snapshot]:
        """Return the random states that persistent workers take into the next epoch."""
        if not self._pipeline.keeps_workers:
            return {}
        return {worker: Snapshot(one.random) for worker, one in self.snapshots.items() if one}

    def adopt(self, iterator: Iterator[Any]) -> None:
        """Read this epoch from `iterator`."""
        self._iterator, self._is_used = iterator, True

    def open(self, snapshots: Mapping[int, Snapshot] | None = None, skip: int = 0, sizes: Sequence[int] = ()) -> None:
        """Make an iterator. New workers start from `snapshots`, and the first batches of a stream have `sizes`."""
        if snapshots is not None:
            self._restart(snapshots)
        if self._indices is not None or skip or sizes:
            self._own_indices().set(skip, sizes)
        with self._hooked():
            self.adopt(iter(self._base))

    def close(self) -> None:
        """Drop the iterator, and stop its workers."""
        self._iterator = None
        if self._pipeline.is_torch_loader:
            compat.drop_iterator(self._base)

    def start_workers(self, snapshots: Mapping[int, Snapshot]) -> None:
        """Start persistent workers without fetching a batch. This draws a seed, which only a run's first epoch does."""
        self._restart(snapshots)
        self._own_indices().set(is_empty=True)
        with self._hooked():
            iter(self._base)
        self._own_indices().set()

    def skipped(self) -> int:
        """Return how many batches the iterator leaves out. A loader with its own `__iter__` may ignore `skip`."""
        return 0 if self._indices is None else self._indices.skipped

    def discard(self) -> None:
        """Pass over the next batch, and keep no record of it."""
        # Before the first batch, a loader's own `__iter__` may not have begun.
        with contextlib.nullcontext() if self._has_fetched else self._hooked():
            self._fetch()

    def read(self) -> Any:
        """Return the next batch, and record it."""
        before, snapshots, previous = self._generators.capture(), dict(self.snapshots), self._worker
        batch = self._fetch()
        after = self._generators.capture()
        disturbed = changed(self._after, before)
        self._note_draws(before, after, disturbed)
        known = {worker: one for worker, one in snapshots.items() if one}
        # A new iterator begins with the first worker, and with a snapshot for each.
        is_anchor = self._worker <= previous and len(known) == len(snapshots)
        anchor = _Anchor(before, known) if is_anchor else None
        self._recent.append(_Read(self.count - 1, disturbed, digest(batch), anchor))
        self._after = after
        return batch

    def repeat_head(self) -> None:
        """Queue the epoch's first samples ahead of `ready`, as one batch of the training loop."""
        reads = itertools.islice(itertools.cycle(self.head), self._pipeline.reads_per_batch)
        self.ready = deque([*reads, *self.ready])

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> Any:
        return self.ready.popleft() if self.ready else self.read()

    def note_consumed(self, reads: int) -> None:
        """Count reads that the loop has got, and move the anchor up to them."""
        self.consumed = min(self.consumed + reads, self.count)
        early_enough = itertools.takewhile(lambda read: read.index <= self.consumed - self._window, self._recent)
        anchors = [position for position, read in enumerate(early_enough) if read.anchor]
        for _ in range(anchors[-1] if anchors else 0):
            self._recent.popleft()

    def record(self) -> Record | None:
        """Return an immutable record of this epoch, or `None` if its batches do not come through this reader."""
        if not self._is_used:
            return None
        pipeline = self._pipeline
        recent = list(itertools.dropwhile(lambda read: read.anchor is None, self._recent))
        anchor = recent[0].anchor if recent else None
        return Record(
            consumed=self.consumed,
            anchor=recent[0].index if recent else self.consumed,
            start=self.start,
            draws=self.draws,
            recent=tuple(
                (anchor.random if one is recent[0] else one.disturbed, one.digest) for one in recent if anchor
            ),
            snapshots=anchor.stored if anchor else None,
            ended=self.ended,
            sizes=self.sizes,
            head=self.head if self._can_store_head else (),
            readers=pipeline.readers,
            workers=pipeline.workers,
            batch_size=pipeline.batch_size,
        )

    def _restart(self, snapshots: Mapping[int, Snapshot]) -> None:
        self.snapshots = dict(snapshots)
        self.ready = deque()
        self.ended, self._has_fetched = False, False
        self._recent: deque[_Read] = deque()
        self._worker = self._pipeline.workers  # The worker that gave the latest batch.
        self._after = {}
        self._unsettled: set[str] = set()  # The generators that other code has drawn from, which a replay skips.

    def _own_indices(self) -> _Indices:
        if self._indices is None:
            self._indices = _Indices(getattr(self._base, self._pipeline.indices_attribute))
        return self._indices

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        """Install our sampler and worker hooks on the loader for a block. An iterator made in the block keeps them."""
        pipeline, base = self._pipeline, self._base
        with contextlib.ExitStack() as stack:
            if self._indices is not None:
                stack.enter_context(replaced(base, pipeline.indices_attribute, self._indices))
            if pipeline.can_hook_workers:
                hooks = WorkerHooks(base, self._tracked, {worker: one for worker, one in self.snapshots.items() if one})
                stack.enter_context(replaced(base, "collate_fn", hooks.collate))
                stack.enter_context(replaced(base, "worker_init_fn", hooks.start))
            yield

    def _fetch(self) -> Any:
        if self.ended or self._iterator is None:
            raise StopIteration
        try:
            batch = next(self._iterator)
        except StopIteration:
            self.ended = True
            raise
        if isinstance(batch, WorkerBatch):
            batch, self._worker, snapshot = batch
            self.snapshots[self._worker] = pickle.loads(snapshot)
        else:
            self._worker, self.snapshots[0] = 0, self.stream.after_batch()
        self.count += 1
        self._extend_head(batch)
        if not self._has_fetched:
            self._has_fetched = True
            self._generators.search()
        return batch

    def _extend_head(self, batch: Any) -> None:
        """Keep the epoch's first samples, one for each rank, for `repeat_head` after a resume."""
        pipeline, ranks = self._pipeline, self._pipeline.ranks
        if pipeline.dispatches and len(self.head) < math.ceil(ranks / (pipeline.batch_size or ranks)):
            samples = pipeline.loader.slice_fn(batch, slice(0, ranks), process_index=0, num_processes=ranks)
            self.head += (host_copy(samples),)
            self._can_store_head = is_storable(self.head)

    def _note_draws(self, before: RandomStates, after: RandomStates, disturbed: RandomStates) -> None:
        """Add to `draws` the generators that this read has used, if other code has drawn from them in between."""
        if self.count == 1:
            self.draws = ((0, before),)
        elif self._pipeline.is_stream and len(self.draws) < _MOST_DRAWS:
            self._unsettled |= disturbed.keys()
            if needed := self._unsettled & changed(before, after).keys():
                self._unsettled -= needed
                self.draws += ((self.count - 1, {name: before[name] for name in needed}),)
