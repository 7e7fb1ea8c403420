"""`Resumption`: turns the saved place in the data into one for this run's ranks and batch size."""

import math
from collections.abc import Callable
from typing import Any

import xxhash
from transformers import Trainer
from transformers.trainer_utils import has_length

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer.data import place as places
from trainer_fsdp_fix.hf.trainer.data import recut
from trainer_fsdp_fix.hf.trainer.data.generators import Generators
from trainer_fsdp_fix.hf.trainer.data.global_batch import data_parallel_size
from trainer_fsdp_fix.hf.trainer.data.pipeline import Pipeline
from trainer_fsdp_fix.hf.trainer.data.place import Place, SavedRun
from trainer_fsdp_fix.hf.trainer.data.record import Record, from_count
from trainer_fsdp_fix.messages import logger


class Resumption:
    """Tells the training loop where to go on and how far. The loop calls the methods in the order that they have here.

    Attributes:
        script_skips: Whether the script has its own way to skip the batches that were trained on.
    """

    _then: Place  # The place at the save, with that run's batches.

    def __init__(self, trainer: Trainer, saved: SavedRun, ranks: Ranks, *, script_skips: bool) -> None:
        self._trainer, self.saved, self.ranks, self.script_skips = trainer, saved, ranks, script_skips
        self._ranks_per_batch = compat.ranks_per_batch(trainer.accelerator)
        self._place: Place | None = None
        self._recut: recut.RecutBatches | None = None
        self._has_length, self._steps_per_epoch = False, 1

    def plan(self, loader: Any, stock_values: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Find the place, and return the values of `set_initial_training_values` for a run that goes on from there."""
        args, pipeline = self._trainer.args, Pipeline(loader, data_parallel_size(self._trainer))
        place = self._convert(pipeline)
        values = stock_values()
        epochs, steps_per_epoch, *others, max_steps = values
        self._steps_per_epoch = steps_per_epoch
        if self._recut and not args.ignore_data_skip:
            self._recut.shift = place.shift
        if self._has_length and not place.has_batches_of(self._then):
            steps_so_far = self.saved.step - place.steps + math.ceil(len(loader) / place.accumulation)
            place = place._replace(extra_steps=steps_so_far - (place.epoch + 1) * steps_per_epoch)
        self._place = place._replace(samples=0) if args.ignore_data_skip else place
        if not place.extra_steps:
            return values
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - place.extra_steps) / steps_per_epoch)
        else:
            max_steps = max(max_steps + place.extra_steps, self.saved.step)
        return epochs, steps_per_epoch, *others, max_steps

    def steer_loop(self) -> None:
        """Make the loop begin at the place, once it has read the global step from `trainer_state.json`."""
        place, state = self._place, self._trainer.state
        if (
            place
            and self._has_length
            and divmod(state.global_step, self._steps_per_epoch) != (place.epoch, place.steps)
        ):
            state.global_step = compat.ResumedStep(state.global_step, place.epoch, place.steps)

    def begin(self, pipeline: Pipeline, generators: Generators) -> Place:
        """Return the place at which this run starts. Every rank must call it."""
        if self._place is None:  # The script has its own loop, which goes by the step.
            now = places.beginning(self._trainer, pipeline)
            self._then = self._place = places.at_save(self.saved._replace(state={}), self._trainer, pipeline, now)
        if pipeline.ranks > self.saved.info.data_parallel_size:
            # A new rank restores the states of an old rank, its donor. Generators that differ from the donor's are
            # seeded by rank, and keep their own states.
            own = {name: xxhash.xxh3_64_intdigest(repr(one).encode()) for name, one in generators.owned().items()}
            by_batch = self.ranks.gather("generators", own)[:: self._ranks_per_batch]
            donor = by_batch[self.ranks.rank // self._ranks_per_batch % self.saved.info.data_parallel_size]
            generators.leave_alone({name for name in own if own[name] != donor.get(name)})
        return self._place

    def record(self, pipeline: Pipeline) -> Record:
        """Return the `Record` that brings this rank's reader to the place, adapted to this run's batch size."""
        place, state = self._place, self.saved.state
        assert place
        is_unchanged = place.has_batches_of(self._then)
        saved = Record(**state["record"]) if "record" in state and self._then == self.saved.place else None
        if not pipeline.is_stream:
            if saved and is_unchanged:
                return saved
            return from_count(pipeline, place.steps * place.accumulation, state, reads_ahead=is_unchanged)
        can_resize = self._can_resize(pipeline)
        if saved and saved.readers == pipeline.readers:
            if saved.batch_size == pipeline.batch_size:
                return saved
            if can_resize and saved.batch_size:  # What was read ahead has the wrong size.
                sizes = (*saved.sizes, (saved.batch_size, saved.consumed))
                return saved._replace(sizes=sizes, recent=saved.recent[: saved.consumed - saved.anchor], ended=False)
        record = from_count(pipeline, place.samples // place.per_pass, state, reads_ahead=is_unchanged)
        if can_resize and pipeline.batch_size and place.samples % place.per_pass:
            reads, rest = divmod(place.samples, pipeline.batch_size)
            sizes = ((pipeline.batch_size, reads), (rest, reads + 1)) if rest else ()
            record = record._replace(consumed=reads + bool(rest), anchor=reads + bool(rest), sizes=sizes)
        if self._then.ranks != place.ranks and not pipeline.dispatches:
            problem = (
                f"{self._then.ranks} ranks read it, and now {place.ranks} do. If each rank reads shards of its own, "
                "some samples of this epoch will be repeated and others left out"
            )
            return record._replace(problem=problem)
        return record._replace(problem="its state is for another batch size") if saved else record

    def end_epoch(self) -> None:
        """Stop leaving out the samples that the resumed epoch had already trained on."""
        if self._recut:
            self._recut.shift = 0

    def _can_resize(self, pipeline: Pipeline) -> bool:
        """Return whether we can choose the sizes of a stream's batches, and so resume it at any sample."""
        is_read_whole = pipeline.readers == 1 and pipeline.is_torch_loader and not self.script_skips
        return is_read_whole and pipeline.batch_size == compat.per_device_batch(self._trainer)

    def _convert(self, pipeline: Pipeline) -> Place:
        """Return the saved place with this run's batches, and make the loader cut the data to suit it."""
        recut.uninstall(pipeline)
        self._recut = None
        now = places.beginning(self._trainer, pipeline)
        then = self._then = places.at_save(self.saved, self._trainer, pipeline, now)
        self._has_length = has_length(pipeline.loader)
        place = now._replace(epoch=then.epoch, samples=then.samples, extra_steps=then.extra_steps)
        if then.global_batch == now.global_batch and then.epoch_size and now.epoch_size:
            place = place._replace(epoch_size=then.epoch_size)  # The last step of each epoch keeps its samples.
        if then.group_size and now.group_size:
            pipeline.sampler.batch_size = then.group_size
            place = place._replace(group_size=then.group_size)
        can_cut = self._can_resize(pipeline) if pipeline.is_stream else place.epoch_size is not None
        if not can_cut and (rest := place.samples % place.per_pass):
            place = place._replace(samples=place.samples - rest)
            if self.ranks.is_main and not self._trainer.args.ignore_data_skip:
                logger.warning("This loader can only skip whole batches, so %d samples are trained on again.", rest)
        if not pipeline.is_stream and (place.shift or place.epoch_size != now.epoch_size):
            self._recut = recut.install(pipeline, place, self.ranks.rank // self._ranks_per_batch)
        return place
