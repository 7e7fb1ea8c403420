"""Brings a `Reader` to the position of a `Record`: by snapshots if they give the same batches, else by a replay."""

import contextlib
import time
from collections.abc import Iterator, Mapping

from accelerate.data_loader import IterableDatasetShard

from trainer_fsdp_fix.checkpoint.state.registered import has_state_dict
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer.data import snapshots as streams
from trainer_fsdp_fix.hf.trainer.data.digest import UNREADABLE, digest
from trainer_fsdp_fix.hf.trainer.data.generators import Generators
from trainer_fsdp_fix.hf.trainer.data.pipeline import Pipeline
from trainer_fsdp_fix.hf.trainer.data.reader import Reader
from trainer_fsdp_fix.hf.trainer.data.record import Record, StoredSnapshots, loaded
from trainer_fsdp_fix.hf.trainer.data.snapshots import Snapshot
from trainer_fsdp_fix.messages import logger, progress

# The ranks meet this often during a replay, so that none of them waits for as long as a timeout.
_MEETING_SECONDS = 5.0
_OTHER_BATCHES = (
    "its state gives other batches than the run had. A state has to count a sample before it is yielded, and to "
    "include what is buffered"
)


class Seeker:
    """Moves a resumed run's loader to the saved position, and keeps a loaded state out of later epochs.

    Args:
        epoch: The epoch that the run goes on with.
        carried: The snapshots that the run took into that epoch.
    """

    def __init__(
        self, pipeline: Pipeline, reader: Reader, generators: Generators, epoch: int, carried: StoredSnapshots | None
    ) -> None:
        self._pipeline, self._reader, self._generators = pipeline, reader, generators
        self._epoch, self._carried = epoch, loaded(carried)
        self._initial: Snapshot | None = None  # The stream's state before we first loaded one into it.
        self._resumed_with: set[object] = set()  # The first batch after a loaded state, and the state after that batch.
        self._has_carried_state = False

    def prepare_epoch(self) -> None:
        """Restore the state that earlier epochs left in the stream and in persistent workers."""
        if not self._epoch:
            return
        if (carried := self._carried.get(0)) and carried.state is not None:
            with contextlib.suppress(Exception):  # Stock loads no state. Mid-epoch, the digests show if it was needed.
                self._load(carried.state)
                self._reader.stream.take()  # Only this makes torchdata's loader pass the state on to its stream.
                self._has_carried_state = True
            compat.set_epoch(self._pipeline.loader, self._epoch)
        self._reader.close()
        if self._pipeline.keeps_workers:
            self._reader.start_workers(self._carried)

    def check_start(self) -> None:
        """Check that a new epoch starts at the stream's beginning, and reopen it if a loaded state still applies."""
        reader = self._reader
        if not (self._has_carried_state or self._resumed_with):
            return
        if not self._starts_at_beginning():  # Some streams use a loaded state for one iterator.
            self._reopen()
            if not self._starts_at_beginning():  # Others use it until they get another.
                reader.close()
                self._unload()
                if self._pipeline.keeps_workers:
                    reader.start_workers(reader.surviving_snapshots())
                self._reopen()
        self._has_carried_state, self._resumed_with = False, set()

    def seek(self, record: Record, ranks: Ranks) -> None:
        """Make the reader's iterator, and read up to where the run was. Every rank must call it."""
        reader, pipeline = self._reader, self._pipeline
        reads = ranks.is_main or not pipeline.dispatches
        problem, is_same = None, False
        if reads and pipeline.is_stream and record.anchor:
            problem = record.problem or self._obstacle(record) or self._try_snapshots(record)
            is_same = problem is None
        if problems := [text for text in ranks.gather("stream state", problem) if text]:
            _warn(ranks, f"Replaying {record.consumed} batches of the stream to resume it, because {problems[0]}.")
        steps: Iterator[None] = iter(())
        if not reads:
            reader.open()
        elif not is_same:
            steps = self._replay(record) if pipeline.is_stream else self._skip(record)
        _run_together(steps, record.anchor, ranks)
        if reads and not is_same:
            is_same = self._repeat_recent(record)
            self._resumed_with = set()  # No state was loaded, so `check_start` has nothing to check.
        if not all(ranks.gather("same batches", is_same or not reads)):
            _warn(
                ranks,
                "The batches just before the checkpoint are not the ones that the run had, so it will not go on as it "
                "would have. The data has changed, or its order or content depends on the number of workers or on "
                "random draws that could not be saved. Seed such draws from the epoch and the sample.",
            )
        reader.start, reader.sizes, reader.consumed = record.start, record.sizes, min(record.consumed, reader.count)
        if pipeline.is_stream:
            streams.forget_loaded_state(pipeline.dataset)

    def _obstacle(self, record: Record) -> str | None:
        """Return why a stream's snapshots cannot be used, or `None` if they can."""
        pipeline, snapshots = self._pipeline, loaded(record.snapshots).values()
        if not (has_state_dict(pipeline.base) or has_state_dict(pipeline.dataset)):
            return "it has no state_dict and load_state_dict"
        if streams.has_shuffle_buffer(pipeline.dataset):
            return "the state of `datasets` leaves out the samples in its shuffle buffer"
        if record.snapshots is None:
            return "the checkpoint has no state of it"
        if record.workers != pipeline.workers:
            return f"its state is that of {record.workers} loader workers, and there are now {pipeline.workers}"
        if problems := [one.problem for one in snapshots if one.problem]:
            return problems[0]
        if not snapshots or any(one.state is None for one in snapshots):
            return "its state is in the workers of a loader that accelerate has not prepared"
        if any(expected == UNREADABLE for _, expected in record.recent):
            return "its batches have no values in host memory by which to check its state"
        return None

    def _try_snapshots(self, record: Record) -> str | None:
        """Go to the position by loading snapshots. Return `None` if that gives the saved batches, or else why not."""
        try:
            for _ in range(2):
                known = self._generators.capture().keys()
                self._open_at_anchor(record)
                if self._repeat_recent(record):
                    return None
                if self._generators.capture().keys() <= known:  # Else a generator was made too late to be restored.
                    break
            problem = _OTHER_BATCHES
        except Exception as error:  # Stock never loads the state, so the run must not depend on that.
            problem = f"its state cannot be loaded ({type(error).__name__}: {error})"
        self._resumed_with = set()
        return problem

    def _open_at_anchor(self, record: Record) -> None:
        reader, pipeline, snapshots = self._reader, self._pipeline, loaded(record.snapshots)
        reader.close()
        self._unload()
        is_sharded = isinstance(getattr(pipeline.base, "dataset", None), IterableDatasetShard)
        if is_sharded and not pipeline.workers:  # `load_before_reading` first reads the epoch's first batch.
            self.prepare_epoch()
            self._has_carried_state = False
        self._generators.restore(record.start)
        if has_state_dict(pipeline.base):
            self._load(snapshots[0].state)
        elif not pipeline.workers:
            streams.load_before_reading(pipeline.base.dataset, lambda: self._load(snapshots[0].state))
        reader.open(snapshots, sizes=_each_size(record.sizes)[record.anchor :])
        if is_sharded and not has_state_dict(pipeline.base):
            for _ in snapshots:
                reader.discard()
            reader.snapshots = dict(snapshots)
        reader.count = record.anchor

    def _replay(self, record: Record) -> Iterator[None]:
        """Read a stream from its start up to the anchor. Yields after each batch."""
        self._reader.close()
        self._unload()
        self.prepare_epoch()
        self._generators.restore(record.start)
        self._reader.open(self._carried if self._pipeline.keeps_workers else {}, sizes=_each_size(record.sizes))
        self._reader.count, self._reader.start, self._reader.sizes = 0, record.start, record.sizes
        self.check_start()
        yield from self._discard_until(record.anchor, dict(record.draws))

    def _skip(self, record: Record) -> Iterator[None]:
        """Go to the anchor of a dataset with indices. Only its sampler has to be replayed."""
        reader, pipeline = self._reader, self._pipeline
        snapshots = loaded(record.snapshots) if record.workers == pipeline.workers else {}
        reader.close()
        if pipeline.keeps_workers and self._epoch:
            reader.start_workers(snapshots)
        self._generators.restore(record.start)
        # Without workers, the sampler only starts with the first batch, so one that is not needed comes first.
        starts_at_anchor = pipeline.workers and record.anchor < record.consumed
        reader.open(snapshots, skip=record.anchor if starts_at_anchor else max(record.anchor - 1, 0))
        if record.anchor and not starts_at_anchor:
            yield from self._discard_until(1, dict(record.draws))
        elif not record.anchor:
            self._generators.restore(dict(record.draws).get(0, {}))
        reader.count += reader.skipped()
        yield from self._discard_until(record.anchor, {})

    def _discard_until(self, count: int, draws: Mapping[int, Mapping[str, object]]) -> Iterator[None]:
        reader = self._reader
        with contextlib.suppress(StopIteration):
            while reader.count < count:
                self._generators.restore(draws.get(reader.count, {}))
                reader.discard()
                yield

    def _repeat_recent(self, record: Record) -> bool:
        """Repeat the reads from the anchor on. Return whether they gave the same batches."""
        reader, is_same = self._reader, True
        for _ in range(min(len(reader.ready), record.consumed)):  # `check_start` has read these.
            reader.ready.popleft()
        if record.anchor:
            reader.draws = tuple(entry for entry in record.draws if entry[0] < record.anchor)
        if record.head and record.anchor:
            reader.head = record.head
        for index, (states, expected) in enumerate(record.recent, record.anchor):
            if index < reader.count:
                continue
            self._generators.restore(states)
            try:
                batch = reader.read()
            except StopIteration:
                return is_same and expected is None
            is_same &= expected in (None, digest(batch))
            if index == record.anchor and index and self._pipeline.is_stream:
                self._resumed_with = self._fingerprints(batch)
            if index >= record.consumed:
                reader.ready.append(batch)
        if record.ended:
            with contextlib.suppress(StopIteration):  # Reaching the end may draw random numbers too.
                reader.ready.append(reader.read())
        return is_same

    def _starts_at_beginning(self) -> bool:
        """Read the start of an epoch. Return whether it is neither the end of the stream nor the anchor."""
        reader = self._reader
        try:
            for _ in range(2 if self._has_carried_state else 1):
                reader.ready.append(reader.read())
        except StopIteration:
            return False
        return not self._fingerprints(reader.ready[0]) & self._resumed_with

    def _fingerprints(self, batch: object) -> set[object]:
        """Return what identifies the place of the latest read: its batch's digest, and the states after it."""
        return {digest(batch), *(one.state for one in self._reader.snapshots.values() if one and one.state)}

    def _reopen(self) -> None:
        reader = self._reader
        reader.count, reader.head = 0, ()
        self._generators.restore(reader.start)
        reader.open(reader.surviving_snapshots(), sizes=_each_size(reader.sizes))

    def _load(self, state: bytes | None) -> None:
        """Load a state into the stream of this process, after noting how to undo that."""
        initial = self._initial or self._reader.stream.take()
        if initial.problem:
            raise ValueError(f"before the first sample, {initial.problem}")
        self._initial = initial
        self._reader.stream.load(state)

    def _unload(self) -> None:
        """Undo `_load`."""
        if self._initial is not None:
            with contextlib.suppress(Exception):  # If this fails, so did the load that it is to undo.
                self._reader.stream.load(self._initial.state)
            compat.set_epoch(self._pipeline.loader, self._epoch)


def _each_size(runs: tuple[tuple[int, int], ...]) -> list[int]:
    """Expand the runs in `Record.sizes` into one batch size for each read."""
    sizes: list[int] = []
    for size, end in runs:
        sizes += [size] * (end - len(sizes))
    return sizes


def _run_together(steps: Iterator[None], total: int, ranks: Ranks) -> None:
    """Run `steps` to its end with a progress bar, and wait for the other ranks to do so."""
    with progress("Replaying the data", total, shown=ranks.is_main, unit="batch") as advance:
        while True:
            deadline, has_more = time.monotonic() + _MEETING_SECONDS, False
            for _ in steps:
                advance(1)
                if has_more := time.monotonic() > deadline:
                    break
            if not any(ranks.gather_counts("replay", has_more)):
                return


def _warn(ranks: Ranks, message: str) -> None:
    if ranks.is_main:
        logger.warning("%s", message)
