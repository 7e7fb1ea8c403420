"""`Place`: where a run is in its data, counted in samples so that it holds for any batch size."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import has_length

from trainer_fsdp_fix.checkpoint.load.source import RunInfo
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer.data import global_batch
from trainer_fsdp_fix.hf.trainer.data.pipeline import Pipeline


class Place(NamedTuple):
    """A position, and how the data was cut into batches there."""

    epoch: int
    samples: int
    """How many samples of that epoch all ranks together have trained on."""
    ranks: int
    """The data-parallel size: ranks that share a batch count as one."""
    per_pass: int
    """How many samples all ranks together take in one forward pass."""
    accumulation: int
    dataset_size: int | None
    epoch_size: int | None
    """The samples of an epoch, after the last batch has been filled up or dropped."""
    extra_steps: int = 0
    """How many more steps the epochs up to this one take than they would at the present batch size."""
    group_size: int | None = None
    """With `group_by_length`, the batch size of the `LengthGroupedSampler`, on which its order depends."""
    generation_batch: int | None = None
    """The samples in a rollout of TRL's online trainers."""

    @property
    def global_batch(self) -> int:
        return self.per_pass * self.accumulation

    @property
    def steps(self) -> int:
        """How many whole optimizer steps `samples` amounts to."""
        return self.samples // self.global_batch

    @property
    def shift(self) -> int:
        """The samples beyond the last whole step. It is 0 unless the global batch has changed in this epoch."""
        return self.samples % self.global_batch

    def has_batches_of(self, other: "Place") -> bool:
        """Return whether each rank gets the same batches and steps as at `other`."""
        return (self.ranks, self.per_pass, self.accumulation) == (other.ranks, other.per_pass, other.accumulation)


class SavedRun(NamedTuple):
    """What a checkpoint says about the data."""

    state: Mapping[str, Any]
    """What `DataPosition.state_dict` gave. Those of earlier releases and of stock `Trainer` have fewer keys."""
    info: RunInfo
    trainer_state: Mapping[str, Any]

    @property
    def step(self) -> int:
        return int(self.trainer_state.get("global_step", 0))

    @property
    def place(self) -> Place | None:
        return Place(**self.state["place"]) if "place" in self.state else None

    def global_batch(self, trainer: Trainer) -> int | None:
        """Return the samples in a step. `info` has stock's figure, which overlooks `split_batches`."""
        if self.place:
            return self.place.global_batch
        if self.info.global_batch and global_batch.splits_batches(trainer):
            return self.info.global_batch // self.info.data_parallel_size
        return self.info.global_batch


def beginning(trainer: Trainer, pipeline: Pipeline) -> Place:
    """Return the place of a run that starts now."""
    per_pass = compat.per_device_batch(trainer) * global_batch.replicas(trainer)
    size = len(pipeline.dataset) if has_length(pipeline.dataset) else None
    return Place(
        epoch=0,
        samples=0,
        ranks=pipeline.ranks,
        per_pass=per_pass,
        accumulation=trainer.args.gradient_accumulation_steps,
        dataset_size=size,
        epoch_size=_epoch_size(trainer, pipeline, pipeline.ranks, per_pass),
        group_size=pipeline.sampler.batch_size if isinstance(pipeline.sampler, LengthGroupedSampler) else None,
        generation_batch=global_batch.generation_batch(trainer),
    )


def at_save(saved: SavedRun, trainer: Trainer, pipeline: Pipeline, now: Place) -> Place:
    """Return the place of a checkpoint. If it has none, work it out from the step."""
    if saved.place and saved.place.dataset_size == now.dataset_size:
        return saved.place
    # A saved place is of no use if the dataset's size has changed. Then go by the step, as stock does.
    then = now if saved.place else _with_saved_batches(saved, trainer, pipeline, now)
    if not has_length(pipeline.loader):
        epoch, steps = saved.state.get("epoch", 0), saved.state.get("steps", saved.step)
    elif then.global_batch == now.global_batch:
        epoch, steps = divmod(saved.step, max(1, math.ceil(len(pipeline.loader) / now.accumulation)))
    else:
        size = then.epoch_size or len(pipeline.loader) * now.per_pass
        epoch, steps = divmod(saved.step, max(1, math.ceil(size / then.global_batch)))
    return then._replace(epoch=epoch, samples=steps * then.global_batch)


def _with_saved_batches(saved: SavedRun, trainer: Trainer, pipeline: Pipeline, now: Place) -> Place:
    """Return `now` with the batch sizes of the run that saved, for a checkpoint that records no place."""
    size, ranks = saved.global_batch(trainer), saved.info.data_parallel_size
    if not size or (size, ranks) == (now.global_batch, now.ranks):
        return now
    per_device = saved.trainer_state.get("train_batch_size") or 1
    per_pass = math.gcd(size, per_device if global_batch.splits_batches(trainer) else per_device * ranks)
    return now._replace(
        ranks=ranks,
        per_pass=per_pass,
        accumulation=size // per_pass,
        epoch_size=_epoch_size(trainer, pipeline, ranks, per_pass),
        group_size=now.group_size and per_device * size // per_pass,
    )


def _epoch_size(trainer: Trainer, pipeline: Pipeline, ranks: int, per_pass: int) -> int | None:
    """Return how many samples accelerate makes of a dataset with indices, or `None` if that is not known."""
    batches = pipeline.batch_sampler
    if pipeline.is_stream or not pipeline.is_prepared or not _cuts_evenly(batches, compat.per_device_batch(trainer)):
        return None
    size = len(batches.sampler)
    if batches.drop_last:
        return size - size % per_pass
    if ranks > 1 and trainer.accelerator.even_batches and not pipeline.dispatches:
        return math.ceil(size / per_pass) * per_pass
    return size


def _cuts_evenly(batches: Any, size: int) -> bool:
    """Return whether a batch sampler does nothing but cut its sampler's order into batches of `size`."""
    is_plain = type(batches).__name__ == "BatchSampler" and type(batches).__module__.startswith("torch")
    return is_plain and batches.batch_size == size and has_length(batches.sampler)
