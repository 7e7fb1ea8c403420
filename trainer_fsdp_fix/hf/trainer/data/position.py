"""`DataPosition`: follows the training loop through the data, and returns a resumed one to where it was.

Skipping batches is not enough. The order of an epoch may be drawn at its start, and accelerate's loaders read ahead,
so the first batch after a save was masked or augmented before that save. `Reader` records the random states that
reproduce both, and `Seeker` uses them on a resume.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import has_length

from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.hf.trainer.data import place as places
from trainer_fsdp_fix.hf.trainer.data.generators import Generators
from trainer_fsdp_fix.hf.trainer.data.global_batch import data_parallel_size, refuse_wrong_dispatch
from trainer_fsdp_fix.hf.trainer.data.pipeline import Pipeline
from trainer_fsdp_fix.hf.trainer.data.place import Place
from trainer_fsdp_fix.hf.trainer.data.reader import Reader
from trainer_fsdp_fix.hf.trainer.data.record import StoredSnapshots, of_earlier_release, stored
from trainer_fsdp_fix.hf.trainer.data.resumption import Resumption
from trainer_fsdp_fix.hf.trainer.data.seek import Seeker
from trainer_fsdp_fix.hf.trainer.data.snapshots import make_lazy_generators
from trainer_fsdp_fix.hf.trainer.data.walk import package_of
from trainer_fsdp_fix.messages import logger


class _StandIn:
    """Takes the place of the loader inside accelerate's, so that its batches come through a `Reader`."""

    def __init__(self, base: Any, make_iterator: Callable[[], Iterator[Any]]) -> None:
        self._base, self._make_iterator = base, make_iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __len__(self) -> int:
        return len(self._base)

    def __iter__(self) -> Iterator[Any]:
        return self._make_iterator()


class DataPosition:
    """An iterator that stands between the training loop and the iterator of each epoch.

    Attributes:
        generators: The random generators that the data pipeline may draw from.
    """

    _pipeline: Pipeline
    _place: Place  # Its `samples` are those at the start of this epoch's iterator.
    _seeker: Seeker | None

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._tracked: dict[str, Any] = {}
        self.reset()

    def track(self, name: str, generator: rng.Generator) -> None:
        """Follow a generator that the data pipeline, the training step or both draw from. Call it before an epoch."""
        self._tracked[f"tracked {name}"] = generator

    def reset(self, resumption: Resumption | None = None) -> None:
        """Start a run, or continue one."""
        self._resumption, self._seeker = resumption, None
        # The global generators at the save, until they have been restored.
        self._saved_random = resumption.saved.state.get("now") if resumption else None
        self.generators = Generators(lambda: self._tracked)
        self._reader: Reader | None = None
        self._carried: StoredSnapshots = {}  # What the stream and its workers took over from the last epoch.
        self._given: Iterator[Any] | None = None  # The iterator that the loop made for this epoch.
        self._iterator: Iterator[Any] = iter(())  # The iterator that the batches really come from.
        self._is_first_epoch = True
        self._has_started = False  # Whether the loop has asked for a batch of this epoch.
        self._batches = 0  # How many batches the loop has got from this epoch's iterator.
        self._length: int | None = None  # The batches in this epoch, if the loader has a length.
        self._exhausted = False  # Whether the iterator has run out.
        self._is_epoch_over = False  # Whether the loop has ended the epoch.

    @property
    def is_at_last_step(self) -> bool:
        """Whether the loop has just taken the last step of an epoch whose length it knows."""
        return self._reader is not None and not self._is_epoch_over and self._has_had_last_batch

    def state_dict(self) -> dict[str, Any]:
        """Return the position and the random states, for this rank's file in a checkpoint.

        It uses no collective, and nothing changes the result later.
        """
        state: dict[str, Any] = {"now": rng.capture([self._trainer.args.device])}
        if self._reader is None or (self._is_first_epoch and not self._has_started):
            return {**self._resumption.saved.state, **state} if self._resumption else state
        state["generators"] = self.generators.owned()
        place = self._place._replace(samples=self._place.samples + self._batches * self._place.per_pass)
        is_over = self._has_had_last_batch or self._trainer.control.should_epoch_stop
        if self._has_started and (is_over or (self._is_epoch_over and self._exhausted)):
            place = place._replace(epoch=place.epoch + 1, samples=0)
            state["carried"] = self._carry_over()
            if self._stream_may_go_on and not (self._has_had_last_batch or self._reader.ended):
                state["is_stream_half_read"] = True
        else:
            state["carried"] = self._carried
            if record := self._reader.record():
                state["record"] = record._asdict()
        return {**state, "place": place._asdict(), "epoch": place.epoch, "steps": place.steps}

    def begin_epoch(self) -> None:
        """Note that the loop is about to make an iterator. A resume between two epochs restores the generators here."""
        if self._reader is None:
            self._begin_run()
        else:
            self._is_first_epoch, self._carried = False, self._carry_over()
            self._place = self._place._replace(epoch=self._place.epoch + 1, samples=0)
            self._reader.begin_epoch()
            self.generators.search()
        assert self._reader
        self._batches, self._has_started, self._exhausted, self._is_epoch_over = 0, False, False, False
        self._reader.start = self.generators.capture()

    def end_epoch(self) -> None:
        """Note that the loop has left the epoch."""
        self._is_epoch_over = True
        self._given, self._iterator = None, iter(())  # Workers stop when nothing holds their iterator.
        if self._reader:
            self._reader.end_epoch(is_last=self._trainer.control.should_training_stop)
        if self._resumption:
            self._resumption.end_epoch()

    def end_step(self) -> None:
        """Correct `state.epoch` after a resume. Stock gets it wrong for a stream or a changed global batch."""
        state, place = self._trainer.state, self._place
        if self._resumption and (self._length is None or place.shift):
            length = self._length or state.max_steps * place.accumulation
            state.epoch = place.epoch + (place.steps * place.accumulation + self._batches) / length

    def restore_random_state(self) -> None:
        """Restore all random generators to their states at the save. Only the first call has an effect."""
        if self._resumption and self._saved_random:
            now, self._saved_random = self._saved_random, None
            self.generators.search()
            self.generators.restore(self._resumption.saved.state.get("generators", {}))
            if self._reader:
                self.generators.restore(of_earlier_release(now, self._pipeline))
            rng.restore(now, [self._trainer.args.device])

    @contextlib.contextmanager
    def saved_random_state(self) -> Iterator[None]:
        """Before a resumed run's first epoch, let a block draw the numbers that it would have drawn at the save."""
        assert self._resumption
        saved, devices = self._resumption.saved.state, [self._trainer.args.device]
        with rng.preserved(devices) as present:
            pipeline, at_save = self._find_generators(), saved.get("generators", {})
            make_lazy_generators(self.generators, at_save, pipeline.dataset, pipeline.parts()["collator"])
            with self.generators.preserving_owned():
                self.generators.restore(at_save)
                rng.restore(saved.get("now", present), devices)
                yield

    def follow(self, given: Iterator[Any]) -> Iterator[Any]:
        """Return the iterator to take this epoch's batches from, in place of the one that the loop made."""
        if self._reader is None:  # No training loop is calling.
            return given
        state, control = self._trainer.state, self._trainer.control
        # Stock checks for the end only after a step. Give it no batch if the run was over, or an evaluation ended it.
        if state.global_step >= state.max_steps > 0 or (self._resumption and control.should_training_stop):
            control.should_training_stop = True
            self.restore_random_state()
            return iter(())
        if given is not self._given:
            self._given, self._has_started, self._exhausted = given, True, False
            self._start_iterator(given, self._reader)
        return self

    def __iter__(self) -> "DataPosition":
        return self

    def __next__(self) -> Any:
        if self._exhausted or self._reader is None:
            raise StopIteration
        try:
            with self._reading():
                batch = next(self._iterator)
        except StopIteration:
            self._exhausted = True
            raise
        self._batches += 1
        self._reader.note_consumed(self._pipeline.reads_per_batch)
        return batch

    @property
    def _has_had_last_batch(self) -> bool:
        place = self._place
        return self._length is not None and place.steps * place.accumulation + self._batches >= self._length

    @property
    def _stream_may_go_on(self) -> bool:
        """Whether the stream may keep state in this process between epochs. Those of `datasets` never do."""
        pipeline = self._pipeline
        return pipeline.is_stream and not pipeline.workers and package_of(pipeline.dataset) != "datasets"

    @property
    def _script_has_skipped(self) -> bool:
        """Whether this epoch's iterator comes from the script's own way to resume, and so is left as it is."""
        return bool(self._resumption and self._resumption.script_skips and self._is_first_epoch and self._place.steps)

    @property
    def _repeats_head(self) -> bool:
        """Whether a resumed loader has to be given the epoch's first samples, in a batch that is then thrown away.

        A dispatching loader fills up an epoch's last batch from the first batch that it has seen.
        """
        return self._pipeline.dispatches and bool(
            self._place.samples if self._pipeline.is_stream else self._place.steps
        )

    def _find_generators(self) -> Pipeline:
        """Search the loop's loader for `generators`, and return its description."""
        pipeline = Pipeline(self._trainer.callback_handler.train_dataloader, data_parallel_size(self._trainer))
        refuse_wrong_dispatch(self._trainer, pipeline)
        parts = pipeline.parts()
        self.generators = Generators(lambda: {**self._tracked, **parts})
        self.generators.search()
        return pipeline

    def _begin_run(self) -> None:
        trainer, resumption = self._trainer, self._resumption
        pipeline = self._pipeline = self._find_generators()
        self._reader = Reader(pipeline, self.generators, self._tracked)
        if resumption is None:
            self._place = places.beginning(trainer, pipeline)
            return
        self._place = resumption.begin(pipeline, self.generators)
        saved = resumption.saved.state
        if not trainer.args.ignore_data_skip:
            self._carried = saved.get("carried", {})
        first_states = saved["record"]["start"] if "record" in saved else saved.get("generators", {})
        make_lazy_generators(self.generators, first_states, pipeline.dataset, pipeline.parts()["collator"])
        self._seeker = Seeker(pipeline, self._reader, self.generators, self._place.epoch, self._carried)
        if saved.get("is_stream_half_read") and trainer.is_world_process_zero():
            logger.warning(
                "The epoch before the checkpoint ended early, and the stream starts from its beginning. If a new "
                "iterator of it goes on where the last one stopped, the run will not go on as it would have."
            )
        if not self._place.samples:
            self._seeker.prepare_epoch()
            self.restore_random_state()

    def _start_iterator(self, given: Iterator[Any], reader: Reader) -> None:
        """Use the loop's iterator or, in a resumed epoch, a new one that does not skip batches as stock does."""
        pipeline, resumption, place = self._pipeline, self._resumption, self._place
        self._length = self._length_of_epoch()
        self._iterator = given
        resumes_here = resumption is not None and self._is_first_epoch
        # Stock has called `set_epoch` on its skipping copy of the loader only, and restarts a stream's epochs at 0.
        if resumes_here or (resumption and self._length is None):
            compat.set_epoch(pipeline.loader, place.epoch)
        if self._script_has_skipped:
            return
        if not pipeline.is_prepared:
            self._iterator = reader
            reader.adopt(given)
            if resumes_here and (place.samples or (self._length is None and self._trainer.state.global_step)):
                self._open()  # The loop's iterator skips batches by the step.
            elif self._seeker:
                self._seeker.check_start()
        elif resumes_here:
            self._iterator = iter(pipeline.loader)
            if self._repeats_head:
                with self._reading():
                    next(self._iterator, None)

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        """Return a block in which accelerate's loader reads through our `Reader`. Outside it, scripts see no change."""
        pipeline = self._pipeline
        if not pipeline.is_prepared or self._script_has_skipped:
            return contextlib.nullcontext()
        return replaced(pipeline.loader, "base_dataloader", _StandIn(pipeline.base, self._open))

    def _open(self) -> Reader:
        """Make the reader's iterator. accelerate asks for it on every rank, once it has set the epoch."""
        pipeline, reader, resumption, seeker = self._pipeline, self._reader, self._resumption, self._seeker
        assert reader
        if not (resumption and seeker and self._is_first_epoch and self._place.samples):
            if pipeline.is_prepared:
                reader.start = self.generators.capture()
            else:
                self.generators.restore(reader.start)
            reader.open()
            if seeker and (self._trainer.is_world_process_zero() or not pipeline.dispatches):
                seeker.check_start()
            return reader
        seeker.seek(resumption.record(pipeline), resumption.ranks)
        if self._repeats_head:
            reader.repeat_head()
        self.restore_random_state()
        return reader

    def _length_of_epoch(self) -> int | None:
        """Return the batches in this epoch, leaving out the `place.shift` samples. It is `None` without a length."""
        pipeline, place = self._pipeline, self._place
        if not has_length(pipeline.loader):
            return None
        if pipeline.is_stream and place.shift and place.dataset_size:
            return min(len(pipeline.loader), math.ceil((place.dataset_size - place.shift) / place.per_pass))
        return len(pipeline.loader)

    def _carry_over(self) -> StoredSnapshots:
        """Return the state that outlives this epoch: that of a stream that has ended, or of persistent workers."""
        reader = self._reader
        assert reader
        if reader.ended and self._stream_may_go_on:
            return stored({0: reader.stream.take()})
        return stored(reader.surviving_snapshots())
