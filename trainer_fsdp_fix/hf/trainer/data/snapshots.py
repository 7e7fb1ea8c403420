"""Takes and loads snapshots of what makes the batches: a stream's state, and in a worker also the generators."""

import contextlib
import copy
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from time import monotonic
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import IterableDataset, get_worker_info

from trainer_fsdp_fix.checkpoint.state.registered import has_state_dict
from trainer_fsdp_fix.hf.trainer.data.generators import Generators, RandomStates, changed
from trainer_fsdp_fix.hf.trainer.data.pipeline import unsharded
from trainer_fsdp_fix.hf.trainer.data.walk import package_of, walk

# The average cost of snapshots per batch. A larger or slower state is taken less often than after every batch.
_BYTES_PER_BATCH = 1 << 16
_SECONDS_PER_BATCH = 0.005


class Snapshot(NamedTuple):
    """The state of one process between two batches. `state` is pickled only to copy it, and is never saved so."""

    random: RandomStates
    state: bytes | None = None
    problem: str | None = None
    """Why a stream that has `state_dict` gave none."""


class StreamState:
    """The state of a stream or a stateful loader. With `None` or an object that has no state, snapshots are empty."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream if has_state_dict(stream) else None
        self._batches, self._period = 0, 1
        self._seconds = 0.0  # How long the latest snapshot took.

    def take(self) -> Snapshot:
        """Return the present state."""
        if self._stream is None:
            return Snapshot({})
        try:
            return Snapshot({}, pickle.dumps(self._stream.state_dict()))
        except Exception as error:  # Stock `Trainer` never calls it, so training must go on.
            return Snapshot({}, problem=f"its state cannot be saved ({type(error).__name__}: {error})")

    def after_batch(self) -> Snapshot | None:
        """Return the state, if it is due. Periods are powers of two, so that the workers' snapshots coincide."""
        self._batches += 1
        if self._batches % self._period:
            return None
        start = monotonic()
        snapshot = self.take()
        previous, self._seconds = self._seconds, monotonic() - start
        seconds = min(previous, self._seconds)  # One slow call may have been a pause of the whole process.
        cost = max(len(snapshot.state or b"") / _BYTES_PER_BATCH, seconds / _SECONDS_PER_BATCH)
        self._period = 1 << int(cost).bit_length()
        return snapshot

    def load(self, state: bytes | None) -> None:
        """Make the next iterator start from `state`."""
        if state is not None and self._stream is not None:
            self._stream.load_state_dict(pickle.loads(state))


def forget_loaded_state(dataset: Any) -> None:
    """Make the streams of `datasets` start from their beginning again. They keep a loaded state for every iterator."""
    datasets = sys.modules.get("datasets")
    for found in walk({"dataset": dataset}):
        if datasets and issubclass(type(found.value), datasets.IterableDataset):
            found.value.load_state_dict(None)


def has_shuffle_buffer(dataset: Any) -> bool:
    """Return whether a stream goes through `datasets`' `shuffle`, whose state leaves out what the buffer holds."""
    values = (found.value for found in walk({"dataset": dataset}))
    return any(package_of(one) == "datasets" and type(one).__name__.startswith("BufferShuffled") for one in values)


def make_lazy_generators(generators: Generators, states: RandomStates, dataset: Any, collate: Any) -> None:
    """Make and collate one sample, if `states` has a generator that its owner only makes at its first use."""
    missing = states.keys() - generators.capture().keys()
    is_stream = isinstance(dataset, IterableDataset)
    if any(name.startswith("collator" if is_stream else ("collator", "dataset")) for name in missing):
        with contextlib.suppress(Exception):  # One sample may not be enough. The digests will show that.
            collate([next(iter(copy.copy(dataset))) if is_stream else dataset[0]])
        generators.search()


def load_before_reading(dataset: Any, load: Callable[[], None]) -> None:
    """Call `load` now or, for an `IterableDatasetShard`, after the epoch's first batch, which the caller must discard.

    That wrapper pads the last batch of an epoch from the first one that it has seen, so it has to see the real one.
    """
    if isinstance(dataset, IterableDatasetShard):
        dataset.dataset = _FirstBatchThenRest(dataset, load)
    else:
        load()


class _FirstBatchThenRest:
    """Stands in for the stream of an `IterableDatasetShard`, for one iterator."""

    def __init__(self, shard: IterableDatasetShard, load: Callable[[], None]) -> None:
        self._shard, self._stream, self._load = shard, shard.dataset, load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __iter__(self) -> Iterator[Any]:
        shard = self._shard
        shard.dataset = self._stream
        size = shard.batch_size if shard.split_batches else shard.batch_size * shard.num_processes
        first = list(islice(self._stream, size))
        yield from (first * size)[:size]
        self._load()
        yield from self._stream


class WorkerBatch(NamedTuple):
    """What a worker sends in place of a batch. The snapshot is pickled, so that pinning does not go through it."""

    batch: Any
    worker: int
    snapshot: bytes


class WorkerHooks:
    """A `worker_init_fn` that loads a worker's snapshot, and a `collate_fn` that sends one with each batch."""

    def __init__(self, loader: Any, tracked: Mapping[str, Any], snapshots: Mapping[int, Snapshot]) -> None:
        self._collate, self._start = loader.collate_fn, loader.worker_init_fn
        self._snapshots = snapshots
        # A forked worker cannot use the GPU, and so none of its generators.
        self._tracked = {
            name: one for name, one in tracked.items() if not hasattr(one, "device") or one.device.type == "cpu"
        }
        self._batches = 0

    def __getstate__(self) -> dict[str, Any]:
        """Leave out torch's generators for a spawned worker, which dies if it is sent one."""
        tracked = {name: one for name, one in self._tracked.items() if not isinstance(one, torch.Generator)}
        return vars(self) | {"_tracked": tracked}

    def start(self, worker: int) -> None:
        """Prepare a new worker, after the script's own function has."""
        if self._start is not None:
            self._start(worker)
        info = get_worker_info()
        assert info is not None
        self._worker, self._dataset = worker, unsharded(info.dataset)
        self._stream = StreamState(self._dataset if isinstance(self._dataset, IterableDataset) else None)
        roots = {**self._tracked, "dataset": self._dataset, "collator": self._collate}
        self._generators = Generators(lambda: roots)
        self._generators.search()
        self._seeded = self._generators.capture()
        self._loaded = self._snapshots.get(worker)
        self._has_loaded = False
        if self._loaded:
            make_lazy_generators(self._generators, self._loaded.random, self._dataset, self._collate)
        if self._loaded and self._loaded.state is not None:
            load_before_reading(info.dataset, self._load)
        elif self._loaded:
            self._load()

    def collate(self, samples: Any) -> WorkerBatch:
        """Collate a batch. Its snapshot has only the generators that the worker has drawn from."""
        batch = self._collate(samples)
        if not self._batches:
            self._generators.search()
        if self._has_loaded:
            self._has_loaded = False
            forget_loaded_state(self._dataset)
        self._batches += 1
        if snapshot := self._stream.after_batch():
            snapshot = snapshot._replace(random=changed(self._seeded, self._generators.capture()))
        return WorkerBatch(batch, self._worker, pickle.dumps(snapshot))

    def _load(self) -> None:
        assert self._loaded
        self._stream.load(self._loaded.state)
        self._generators.restore(self._loaded.random)
        self._has_loaded = True
