"""Cuts an epoch into batches anew, after a resume with other ranks or another batch size."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from trainer_fsdp_fix.hf.trainer.data.pipeline import Pipeline
from trainer_fsdp_fix.hf.trainer.data.place import Place


class RecutBatches:
    """Takes the place of a loader's batch sampler, and gives an epoch the size that `place` has for it.

    Attributes:
        unwrapped: The batch sampler that it replaces.
        shift: How many samples to leave out at the start of the epoch. The training loop can skip only whole steps, so
            this is the remainder of the samples that were trained on.
    """

    def __init__(self, pipeline: Pipeline, place: Place, rank: int) -> None:
        self.unwrapped = getattr(pipeline.base, pipeline.indices_attribute)
        self.shift = 0
        self._place, self._sampler = place, pipeline.sampler
        self._drops_last = getattr(pipeline.batch_sampler, "drop_last", False)
        self._readers, self._rank = pipeline.readers, 0 if pipeline.dispatches else rank
        self._reads_per_pass = pipeline.reads_per_batch
        self._per_read = place.per_pass // pipeline.reads_per_batch  # For all the readers together.
        self._per_step = self._per_read if pipeline.dispatches else place.global_batch

    def __getattr__(self, name: str) -> Any:
        if name == "unwrapped":  # It is being unpickled.
            raise AttributeError(name)
        return getattr(self.unwrapped, name)

    def __len__(self) -> int:
        if self._place.epoch_size is None:
            return len(self.unwrapped) - self._shifted_batches
        return math.ceil(self._size / self._per_read)

    def __iter__(self) -> Iterator[Any]:
        if self._place.epoch_size is None:  # The script's own batches cannot be cut.
            return itertools.islice(self.unwrapped, self._shifted_batches, None)
        return self._cut()

    @property
    def _shifted_batches(self) -> int:
        return self.shift // self._place.per_pass * self._reads_per_pass

    @property
    def _size(self) -> int:
        if not self.shift:
            return self._place.epoch_size or 0
        rest = len(self._sampler) - self.shift
        return rest - rest % self._place.per_pass if self._drops_last else rest

    def _cut(self) -> Iterator[list[Any]]:
        order = iter(self._sampler)
        first = list(itertools.islice(order, self._place.global_batch))
        # Like accelerate, fill up with the epoch's first samples.
        indices = itertools.islice(itertools.chain(first, order, itertools.cycle(first)), self.shift, None)
        for start in range(0, self._size, self._per_step):
            # Each rank needs as many batches as the others, and none may be empty. So those of a last step are smaller.
            size = min(self._per_step, self._size - start)
            batches = math.ceil(size / self._per_read) * self._readers
            step = list(itertools.islice(indices, max(size, batches)))
            for index in range(self._rank, batches, self._readers):
                yield step[index * len(step) // batches : (index + 1) * len(step) // batches]
        next(order, None)  # A sampler may draw or count at its end.


def install(pipeline: Pipeline, place: Place, rank: int) -> RecutBatches:
    """Give the loader a `RecutBatches` until `uninstall`. A `DataLoader` does not let its samplers be assigned."""
    recut = vars(pipeline.base)[pipeline.indices_attribute] = RecutBatches(pipeline, place, rank)
    return recut


def uninstall(pipeline: Pipeline) -> None:
    """Undo `install`, in case the script gives the same loader to another run."""
    if not pipeline.is_stream and isinstance(recut := getattr(pipeline.base, pipeline.indices_attribute), RecutBatches):
        vars(pipeline.base)[pipeline.indices_attribute] = recut.unwrapped
