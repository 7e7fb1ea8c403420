"""Tracks the position in the training data, and the random state that it takes to return there exactly.

Skipping batches is not enough. The order of an epoch may be drawn from the global generators at its start, and
accelerate's loaders collate one batch ahead, so the first batch after a save was masked or augmented before that save.
So the random state is recorded at three moments of each epoch, beside the one at the save (`now`):

- `before_iter`: before the loader's iterator is made;
- `before_first`: before the epoch's first batch is fetched;
- `before_last`: before the latest batch is fetched.

A resume skips all but two batches, and fetches those two again with the last two of these states.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from accelerate import skip_first_batches
from transformers import Trainer
from transformers.trainer_utils import has_length

from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.hf import compat

_State = dict[str, Any]


class _Place(NamedTuple):
    epoch: int
    steps: int
    """The optimizer steps that have been taken in that epoch."""


class DataPosition:
    """An iterator that stands between the training loop and the iterator of each epoch."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.reset()

    def reset(self, saved: _State | None = None, *, own_skipping: bool = False) -> None:
        """Start a run, or continue from what `state_dict` gave. With `own_skipping`, the script finds the position."""
        self._saved, self._own_skipping = saved, own_skipping
        self._given: Iterator[Any] | None = None  # The iterator that the loop made for this epoch.
        self._iterator: Iterator[Any] = iter(())  # The one that batches come from. It differs after a resume.
        self._epoch = -1
        self._first_step = 0  # The global step at which this epoch began.
        self._batches = 0  # How many of this epoch's batches have been fetched or skipped.
        self._exhausted = False  # Whether the epoch's iterator has run out.
        self._closed = False  # Whether the loop has ended the epoch.
        self._renumbered = False  # Whether the loop's count of epochs lags behind ours.
        self._rng_snapshots: dict[str, _State] = {}

    @property
    def is_at_last_step(self) -> bool:
        """Whether the loop has just taken the last step of an epoch whose length it knows."""
        return not self._closed and has_length(self._loader) and self._batches >= len(self._loader)

    def state_dict(self) -> _State:
        """Return the position and the random states, for this rank's file in a checkpoint."""
        if self._closed and self._exhausted:
            place = _Place(self._epoch + 1, 0)
        else:
            place = _Place(max(self._epoch, 0), self._trainer.state.global_step - self._first_step)
        return {"now": self._capture([self._trainer.args.device]), **place._asdict(), **self._rng_snapshots}

    def begin_epoch(self) -> None:
        """Record the random state before the loop makes its iterator. A resume between two epochs restores it here."""
        if self._saved and self._epoch < 0 and getattr(self._loader, "persistent_workers", False):
            iter(getattr(self._loader, "base_dataloader", self._loader))  # Draws a seed, as only the first epoch did.
        if self._saved and self._place(self._saved).steps == 0:
            self.restore_random_state()
        self._rng_snapshots = {"before_iter": self._capture()}
        self._closed = False

    def end_epoch(self) -> None:
        """Note that the loop has left the epoch."""
        self._closed = True

    def end_step(self) -> None:
        """Correct the epoch in the logs. After a resume, the loop counts the epochs of a stream from 0 again."""
        state, args = self._trainer.state, self._trainer.args
        if self._renumbered:
            state.epoch = self._epoch + self._batches / (state.max_steps * args.gradient_accumulation_steps)

    def restore_random_state(self) -> None:
        """Return to the state at the save, unless that has been done."""
        if self._saved and "now" in self._saved:
            self._restore(self._saved["now"])
            self._saved = {name: value for name, value in self._saved.items() if name != "now"}

    def follow(self, given: Iterator[Any]) -> Iterator[Any]:
        """Return the iterator to take this epoch's batches from, in place of the one that the loop made."""
        if given is not self._given:
            self._given = self._iterator = given
            self._first_step, self._batches, self._exhausted = self._trainer.state.global_step, 0, False
            if self._epoch < 0 and self._saved:
                self._return_to(self._saved)
            else:
                self._epoch += 1
                if self._renumbered:
                    compat.set_epoch(self._loader, self._epoch)
        state = self._trainer.state
        if state.global_step >= state.max_steps > 0:  # Stock takes a step before it looks whether the run is over.
            self._trainer.control.should_training_stop = True
            return iter(())
        return self

    def __iter__(self) -> "DataPosition":
        return self

    def __next__(self) -> Any:
        if self._exhausted:
            raise StopIteration
        before = self._capture()
        try:
            batch = next(self._iterator)
        except StopIteration:
            self._exhausted = True
            raise
        self._rng_snapshots.setdefault("before_first", before)
        self._rng_snapshots["before_last"] = before
        self._batches += 1
        return batch

    @property
    def _loader(self) -> Any:
        return self._trainer.callback_handler.train_dataloader

    def _place(self, saved: _State) -> _Place:
        """Return where to go on. If the loader has a length, the step decides, as it does for stock."""
        args = self._trainer.args
        epoch, steps = saved.get("epoch", 0), saved.get("steps", self._trainer.state.global_step)
        if has_length(self._loader):
            steps_per_epoch = max(1, math.ceil(len(self._loader) / args.gradient_accumulation_steps))
            epoch, steps = divmod(self._trainer.state.global_step, steps_per_epoch)
        return _Place(epoch, 0 if args.ignore_data_skip else steps)

    def _return_to(self, saved: _State) -> None:
        """Bring a new iterator, and the random generators, to where they were at the save."""
        loader = self._loader
        self._epoch, steps = self._place(saved)
        self._first_step -= steps
        batches = steps * self._trainer.args.gradient_accumulation_steps
        if self._own_skipping or (has_length(loader) and not steps):
            self._batches = batches
            return
        self._renumbered = not has_length(loader) and self._epoch > 0
        compat.set_epoch(loader, self._epoch)
        if batches > 2:
            loader = skip_first_batches(loader, batches - 2)
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(self._epoch)
        if batches:
            self._rng_snapshots = {
                name: saved[name] for name in ("before_iter", "before_first", "before_last") if name in saved
            }
            self._restore(saved.get("before_iter"))
        self._iterator = iter(loader)
        for moment in ("before_first", "before_last")[: min(batches, 2)]:
            self._restore(saved.get(moment))
            next(self._iterator, None)
        self._batches = batches
        self.restore_random_state()

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(self._loader, name, None) for name in ("generator", "synchronized_generator"))
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _capture(self, devices: Sequence[torch.device] = ()) -> _State:
        return {**rng.capture(devices), "loader": [generator.get_state() for generator in self._generators()]}

    def _restore(self, state: _State | None) -> None:
        if state:
            rng.restore(state, [self._trainer.args.device])
            for generator, saved in zip(self._generators(), state.get("loader", ()), strict=False):
                generator.set_state(saved)
