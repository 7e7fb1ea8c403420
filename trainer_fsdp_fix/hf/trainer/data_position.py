"""The position in the training data, and the random state that it takes to return there exactly.

Skipping batches is not enough. The order of an epoch may be drawn from the global generators at its start, and
accelerate's loaders collate one batch ahead, so the first batch after a save was masked or augmented before that save.
A resume therefore starts the epoch with the state that it first started with, and fetches the last two batches again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate import skip_first_batches
from transformers import Trainer
from transformers.trainer_utils import has_length

from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.hf import compat

_State = dict[str, Any]


class DataPosition:
    """Stands between the training loop and each epoch's iterator."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self.reset()

    def reset(self, saved: _State | None = None, *, own_skipping: bool = False) -> None:
        """Start a run, or continue from what `state_dict` gave. With `own_skipping`, the script finds the position."""
        self._saved, self._own_skipping = saved, own_skipping
        self._given: Iterator[Any] | None = None
        self._iterator: Iterator[Any] = iter(())
        self._epoch, self._batches, self._first_step = -1, 0, 0
        self._renumbered = self._exhausted = self._closed = False
        self._rng_snapshots: dict[str, _State] = {}

    @property
    def is_at_last_step(self) -> bool:
        """Whether the loop has just taken the last step of an epoch whose length it knows."""
        return not self._closed and has_length(self._loader) and self._batches >= len(self._loader)

    def state_dict(self) -> _State:
        steps = self._trainer.state.global_step - self._first_step
        place = (self._epoch + 1, 0) if self._closed and self._exhausted else (max(self._epoch, 0), steps)
        return {
            "now": self._capture([self._trainer.args.device]),
            "epoch": place[0],
            "steps": place[1],
            **self._rng_snapshots,
        }

    def begin_epoch(self) -> None:
        if self._saved and self._epoch < 0 and getattr(self._loader, "persistent_workers", False):
            iter(getattr(self._loader, "base_dataloader", self._loader))  # Draws a seed, as only the first epoch did.
        if self._saved and self._place(self._saved)[1] == 0:
            self.restore_random_state()
        self._rng_snapshots = {"before_iter": self._capture()}
        self._closed = False

    def end_epoch(self) -> None:
        self._closed = True

    def end_step(self) -> None:
        """The loop counts the epochs of a stream from 0 after a resume; logs should show the true ones."""
        state, args = self._trainer.state, self._trainer.args
        if self._renumbered:
            state.epoch = self._epoch + self._batches / (state.max_steps * args.gradient_accumulation_steps)

    def restore_random_state(self) -> None:
        """Return to the state at the save, unless that has been done."""
        if self._saved and "now" in self._saved:
            self._restore(self._saved["now"])
            self._saved = {name: value for name, value in self._saved.items() if name != "now"}

    def follow(self, given: Iterator[Any]) -> Iterator[Any]:
        """The iterator to take this epoch's batches from, in place of the one that the loop made."""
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
        mark = self._capture()
        try:
            batch = next(self._iterator)
        except StopIteration:
            self._exhausted = True
            raise
        self._rng_snapshots.setdefault("before_first", mark)
        self._rng_snapshots["before_last"] = mark
        self._batches += 1
        return batch

    @property
    def _loader(self) -> Any:
        return self._trainer.callback_handler.train_dataloader

    def _place(self, saved: _State) -> tuple[int, int]:
        """The epoch, and the steps taken in it."""
        args = self._trainer.args
        epoch, steps = saved.get("epoch", 0), saved.get("steps", self._trainer.state.global_step)
        if has_length(self._loader):
            steps_per_epoch = max(1, -(-len(self._loader) // args.gradient_accumulation_steps))
            epoch, steps = divmod(self._trainer.state.global_step, steps_per_epoch)
        return epoch, 0 if args.ignore_data_skip else steps

    def _return_to(self, saved: _State) -> None:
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
        for mark in ("before_first", "before_last")[: min(batches, 2)]:
            self._restore(saved.get(mark))
            next(self._iterator, None)
        self._batches = batches
        self.restore_random_state()

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(self._loader, name, None) for name in ("generator", "synchronized_generator"))
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _capture(self, devices: Any = ()) -> _State:
        return {**rng.capture(devices), "loader": [generator.get_state() for generator in self._generators()]}

    def _restore(self, state: _State | None) -> None:
        if state:
            rng.restore(state, [self._trainer.args.device])
            for generator, saved in zip(self._generators(), state.get("loader", ()), strict=False):
                generator.set_state(saved)
