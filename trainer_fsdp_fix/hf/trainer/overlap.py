"""Decides how much of a trainer's snapshot may overlap its next step, and makes the optimizer wait for that part."""

import contextlib
from collections.abc import Iterator

from transformers import Trainer

from trainer_fsdp_fix.backends.modules import global_hooks, hooks_of
from trainer_fsdp_fix.checkpoint.save.snapshot import Overlap
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.trainer_instance import before_updates
from trainer_fsdp_fix.hf.trainer.code_origin import is_library_code
from trainer_fsdp_fix.hf.trainer.context import TrainerContext

_EVENTS_AFTER_A_SAVE = ("on_epoch_end", "on_epoch_begin", "on_step_begin", "on_substep_end", "on_pre_optimizer_step")


class OverlapPolicy:
    """Chooses the `Overlap` of one trainer's saves. It uses no collective, and ranks may choose differently."""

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
        """Return which parts of the next snapshot may be taken while training goes on."""
        if not self._is_guarded:
            return Overlap()
        # A CUDA graph writes to fixed addresses and bypasses copy-on-write, so lazy clones of the state are unsafe.
        is_in_graph = any(group.get("capturable") for group in self._context.parameter_groups())
        return Overlap(optimizer=not is_in_graph, frozen=self._leaves_frozen_weights_alone)

    def _leaves_frozen_weights_alone(self) -> bool:
        """Return whether nothing that might edit a frozen weight can run until the next step."""
        context, trainer = self._context, self._context.trainer
        modules = list(context.wrapped.modules())
        # Weights can change with the mode: RWKV rescales its own, and a schedule-free optimizer swaps them.
        if not context.wrapped.training or hasattr(compat.bare_optimizer(trainer.optimizer), "train"):
            return False
        # An embedding with `max_norm` rescales the rows that it reads.
        if any(vars(module).get("max_norm") for module in modules):
            return False
        code: list[object] = [*type(trainer).__mro__, trainer.compute_loss_func, *global_hooks()]
        code += [value for name, value in vars(trainer).items() if callable(getattr(Trainer, name, None))]
        for callback in trainer.callback_handler.callbacks:
            code += [getattr(callback, event, None) for event in _EVENTS_AFTER_A_SAVE]
        for kind in {type(module) for module in modules}:
            code += [kind.forward, kind.train]
        for module in modules:
            code += [vars(module).get("forward"), vars(module).get("train"), *hooks_of(module)]
        return is_library_code(code)
