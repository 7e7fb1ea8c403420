"""Decides how much of a trainer's snapshot may overlap its next step, and makes the optimizer wait for that part."""

import contextlib
import functools
from collections.abc import Iterator

from torch import nn
from transformers import Trainer, TrainerCallback

from trainer_fsdp_fix.backends.modules import hooks_of
from trainer_fsdp_fix.checkpoint.save.snapshot import Overlap
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.trainer_instance import before_updates
from trainer_fsdp_fix.hf.trainer.context import TrainerContext

# Nothing in these changes a frozen weight between a save and the optimizer's next step.
_KNOWN_PACKAGES = {"accelerate", "builtins", "deepspeed", "peft", "torch", "trainer_fsdp_fix", "transformers"}
_EVENTS_AFTER_A_SAVE = ("on_epoch_end", "on_epoch_begin", "on_step_begin", "on_substep_end", "on_pre_optimizer_step")


class OverlapPolicy:
    """Answers for one trainer. No method uses a collective, and the ranks may come to different answers."""

    def __init__(self, context: TrainerContext) -> None:
        self._context = context
        self._is_guarded = False

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Surround the training loop, so that each step of the optimizer first waits for a snapshot's late part."""
        wait = self._context.manager.snapshots.wait
        self._is_guarded = True
        try:
            with before_updates(self._context.trainer, wait):
                yield
        finally:
            self._is_guarded = False
            wait()

    def choose(self) -> Overlap:
        """Return what the save that is about to begin may leave for later."""
        if not self._is_guarded:
            return Overlap()
        # A CUDA graph replays its writes without asking torch, and needs the state to stay where it is.
        is_in_graph = any(group.get("capturable") for group in self._context.parameter_groups())
        return Overlap(optimizer=not is_in_graph, frozen=self._runs_known_code_only)

    def _runs_known_code_only(self) -> bool:
        """Return whether none of the script's code can run until the next step. It might edit a frozen weight."""
        context, trainer = self._context, self._context.trainer
        if hasattr(compat.bare_optimizer(trainer.optimizer), "train"):  # A schedule-free one changes weights there.
            return False
        code: list[object] = [*context.user_class.__mro__, trainer.compute_loss_func]
        code += [value for name, value in vars(trainer).items() if callable(getattr(Trainer, name, None))]
        for callback in trainer.callback_handler.callbacks:
            code += [getattr(callback, event, TrainerCallback) for event in _EVENTS_AFTER_A_SAVE]
        for module in context.wrapped.modules():
            code += _code_of(module)
        return {_package_of(one) for one in code if one is not None} <= _KNOWN_PACKAGES


def _code_of(module: nn.Module) -> list[object]:
    return [type(module).forward, vars(module).get("forward"), *hooks_of(module)]


def _package_of(code: object) -> str:
    while isinstance(code, functools.partial):
        code = code.func
    return (getattr(code, "__module__", None) or "").partition(".")[0]
