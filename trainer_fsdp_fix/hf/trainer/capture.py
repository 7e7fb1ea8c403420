"""Captures a trainer's whole state on each rank by itself, so that all else of a save can go on in the background.

That is possible if none of the script's code takes part in the save, and the model, the optimizer and the configs are
still as they were last described. Any other save goes step by step through the trainer's methods.
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

from transformers import Trainer, TrainerState

from trainer_fsdp_fix.backends.base import BackendKind
from trainer_fsdp_fix.backends.detect import backend_of, optimizer_over
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.save.plan import Captured
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite, Write
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.filenames import SCALER
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer import save_model
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.finished_step import callback_states
from trainer_fsdp_fix.hf.trainer.scheduler import SchedulerState
from trainer_fsdp_fix.hf.trainer.trainer_state import copy_of_state, write_trainer_state
from trainer_fsdp_fix.hf.weights.hub_files import ModelFiles
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.hf.weights.state_items import items_to_save
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER

# A captured save calls none of these, so the script must not have its own version of any.
_STEPS_OF_A_SAVE = (
    "_save_checkpoint",
    "save_model",
    "_save",
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "_save_rng_state",
    "store_flos",
)


class CapturedState(NamedTuple):
    """One rank's part of a checkpoint, as copies. Only the snapshot's late part still reads live memory."""

    items: list[Captured]
    rendered: Mapping[str, bytes]
    trainer_state: TrainerState

    def add_to(self, pending: PendingSave) -> None:
        """Add this state to a pending save. Every rank must call it."""
        pending.add(self.items)
        if pending.ranks.is_main:
            save_model.write_rendered(self.rendered, pending.folder)
            write_trainer_state(self.trainer_state, pending)


class _Traced(NamedTuple):
    """A cached `LiveOptimizer`, which is valid for as long as `outline` stays the same."""

    outline: object
    objects: object
    """The objects whose ids are in `outline`, kept alive so that Python cannot reuse those ids."""
    optimizer: LiveOptimizer


class Capturer:
    """Takes this rank's snapshot of a trainer, reusing the model's files as the ranks last agreed on them."""

    def __init__(self, context: TrainerContext) -> None:
        self._context = context
        self._described: tuple[object, ModelFiles] | None = None
        self._traced: _Traced | None = None

    def note(self, model: LiveModel, model_files: ModelFiles) -> None:
        """Remember the files that the ranks have agreed on for a model."""
        self._described = model.outline, model_files

    def forget(self) -> None:
        """Drop the cached files and optimizer, which may keep live tensors from being freed."""
        self._described = self._traced = None

    def rehearse(self, model: LiveModel, model_files: ModelFiles) -> None:
        """Take a snapshot that is never written, so that its memory is allocated and the frozen weights are in it."""
        context = self._context
        items = items_to_save(MODEL, model, model_files, context.base)
        if not context.trainer.args.save_only_model:
            optimizer = OptimizerState(OPTIMIZER, context.optimizer())
            if optimizer.can_be_captured():
                items.append(optimizer)
        for item in items:
            item.capture(context.manager.snapshots, context.ranks)

    def capture(self, first_trained: Set[str] | None) -> CapturedState | None:
        """Take a snapshot, or return `None` if this save cannot be captured. It uses no collective.

        `first_trained` are the parameters that the optimizer had as training began.
        """
        context, trainer, ranks = self._context, self._context.trainer, self._context.ranks
        if self._described is None or context.registry.entries or self._has_own_steps():
            return None
        (outline, model_files), model = self._described, LiveModel(backend_of(context.wrapped))
        model.remember_trained()
        rendered = context.rendered.if_current(trainer, model) if ranks.is_main else {}
        if model.outline != outline or not model_files.streamable or rendered is None:
            return None
        items = items_to_save(MODEL, model, model_files, context.base)
        small: list[Write] = [BytesWrite(path, text) for path, text in model_files.indexes.items() if ranks.is_main]
        if not trainer.args.save_only_model:
            live = self._optimizer_of(model)
            optimizer = OptimizerState(OPTIMIZER, live, live.names - first_trained if first_trained else ())
            if not optimizer.can_be_captured():
                return None
            items += [optimizer, SchedulerState(trainer.lr_scheduler, optimizer)]
            small += [*scaler_writes(trainer, ranks), rng.write_for(ranks.rank, context.data_position.state_dict())]
        if model.backend.has_masters and model.backend.has_diverged():
            return None
        captured = [item.capture(context.manager.snapshots, ranks) for item in items]
        trainer.state.stateful_callbacks = callback_states(trainer)
        return CapturedState([*captured, Captured(lambda _: small)], rendered, copy_of_state(trainer.state))

    def _has_own_steps(self) -> bool:
        members = vars(type(self._context.trainer))
        if "_user_class" not in members:  # The script has given the trainer another class since it was made.
            return True
        return any(name in members or self._context.overrides(name) for name in _STEPS_OF_A_SAVE)

    def _optimizer_of(self, model: LiveModel) -> LiveOptimizer:
        """Return the optimizer with its parameters' names, from the cache if no parameter or shard has changed."""
        optimizer, backend = compat.bare_optimizer(self._context.trainer.optimizer), model.backend
        if backend.kind is BackendKind.ZERO:  # Between steps, its groups need not list the parameters.
            return optimizer_over(optimizer, {"": backend})
        objects = [optimizer, *backend.model.parameters()]
        for group in optimizer.param_groups:
            objects += [group, *group["params"]]
        outline = [*map(id, objects), *((one.names, one.spec, one.tile, one.region) for one in model.weights)]
        if self._traced is None or self._traced.outline != outline:
            self._traced = _Traced(outline, objects, optimizer_over(optimizer, {"": backend}))
        return self._traced.optimizer


def scaler_writes(trainer: Trainer, ranks: Ranks) -> list[BytesWrite]:
    """Return the write of the loss scaler's state, if there is one and this is rank 0."""
    scaler = getattr(trainer.accelerator, "scaler", None)
    if not ranks.is_main or scaler is None:
        return []
    return [BytesWrite.pickled(SCALER, scaler.state_dict(), "the loss scaler's state")]
