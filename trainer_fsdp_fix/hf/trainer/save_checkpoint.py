"""Saves a trainer's checkpoints: what `_save_checkpoint` and the methods that it calls do instead of stock's."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState

from trainer_fsdp_fix.checkpoint.manager import SaveOptions
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.trainer_instance import after_save_callbacks, call_on_save
from trainer_fsdp_fix.hf.trainer import best_model, output_dir, save_model
from trainer_fsdp_fix.hf.trainer.async_policy import AsyncPolicy
from trainer_fsdp_fix.hf.trainer.capture import scaler_writes
from trainer_fsdp_fix.hf.trainer.captured_save import CapturedSaves
from trainer_fsdp_fix.hf.trainer.checkpoint_hooks import CheckpointHooks
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.finished_step import FinishedStep, callback_states
from trainer_fsdp_fix.hf.trainer.overlap import OverlapPolicy
from trainer_fsdp_fix.hf.trainer.retention import retention_of
from trainer_fsdp_fix.hf.trainer.scheduler import SchedulerState
from trainer_fsdp_fix.hf.trainer.trainer_state import write_trainer_state
from trainer_fsdp_fix.hf.weights.state_items import items_to_save, model_to_save
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER
from trainer_fsdp_fix.storage import folders


class Checkpointer:
    """Gives the state of one trainer to its `CheckpointManager`. Every rank must call each method that saves.

    A subclass may override any step of stock's save, so the state is added step by step: `checkpoint` opens a save,
    `add_all` calls the trainer's own methods, and each of those comes back to an `add_` method here.

    Attributes:
        pending: The checkpoint that is being written.
        owes_evaluation: Whether the evaluation that is due at this step is left to the job that resumes from it.
        starting_point: Under `auto_resume`, the checkpoint that `train()` was given. Each manifest records it.
    """

    def __init__(self, context: TrainerContext) -> None:
        self.pending: PendingSave | None = None
        self.owes_evaluation = False
        self.starting_point: str | None = None
        self.async_policy = AsyncPolicy(context)
        self.hooks = CheckpointHooks(context)
        self.overlap = OverlapPolicy(context)
        self.captured = CapturedSaves(context, self.async_policy, self.hooks)
        self._context = context
        self._finished: FinishedStep | None = None
        self._is_scheduled = False
        self._is_postponed = False
        self._first_trained: set[str] | None = None

    @contextlib.contextmanager
    def scheduled(self) -> Iterator[None]:
        """Let the training loop log, evaluate and save in the block.

        Only such a save may go on in the background, because any other caller expects a finished folder.
        """
        context, control, manager = self._context, self._context.trainer.control, self._context.manager
        manager.snapshots.wait()  # The optimizer's step waits for it, but none precedes the call at an epoch's end.
        # A save at an epoch's last step waits for the end of the epoch. What runs there may draw random numbers, and a
        # resume would skip it.
        if context.data_position.is_at_last_step and not control.should_evaluate:
            self._is_postponed, control.should_save = control.should_save, False
        elif self._is_postponed:
            self._is_postponed, control.should_save = False, True
        was_scheduled, self._is_scheduled = self._is_scheduled, True
        try:
            with (
                self.hooks.scheduled(),
                after_save_callbacks(context.trainer, each=manager.note_edits_locally, last=manager.accept_later_edits),
            ):
                yield
                manager.hand_over()  # No `on_save` follows a save that a callback has made.
        finally:
            self._is_scheduled = was_scheduled

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Surround the steps of the training loop."""
        try:
            with self.overlap.guarding():
                yield
        finally:
            self.captured.capturer.forget()

    def save_if_captured(self) -> bool:
        """Make a scheduled save with one exchange between the ranks, or return false if it has to go step by step."""
        if not self._is_scheduled or self._finished or self.pending:
            return False
        step = self._context.trainer.state.global_step
        return self.captured.try_to_save(self.overlap.choose(), self._info(step), self._first_trained)

    def save_finished_step(self, finished: FinishedStep) -> None:
        """Save the last finished step while the training thread is in the next, unless it has been saved.

        It uses no collective of training, and commits nothing if the weights have changed since that step.
        """
        manager = self._context.manager
        manager.background.wait_quietly()
        if not (manager.last and manager.last.folder.name == f"checkpoint-{finished.trainer_state.global_step}"):
            self._save_step(finished)
        if manager.remote:
            manager.remote.note_stop()
        try:
            manager.drain()  # The ranks that are stuck will end without waiting for any thread.
        except CheckpointError as error:  # The error of the step is the one that is raised.
            if self._context.ranks.is_main:
                logger.error("The step is saved on the job's disks, but %s", error)

    def _save_step(self, finished: FinishedStep) -> None:
        context, trainer, manager = self._context, self._context.trainer, self._context.manager
        state = finished.trainer_state
        state.total_flos += sum(context.ranks.gather("flos", finished.flos))
        self._finished = finished
        try:
            with finished.presented():
                trainer._save_checkpoint(trainer.model_wrapped, None)
                call_on_save(trainer, manager.note_edits_locally, trainer.args, state, copy.copy(trainer.control))
                manager.accept_later_edits()
        finally:
            self._finished = None
            manager.log.flush()

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[PendingSave]:
        """Save what the block adds as the checkpoint of this step. Then prune old ones, and run its hooks."""
        context, trainer, manager = self._context, self._context.trainer, self._context.manager
        state = self._finished.trainer_state if self._finished else trainer.state
        step = state.global_step
        target = context.output_dir.root / f"checkpoint-{step}"
        context.check_layout()  # Only does something in a run that was not expected to save.
        background = self.async_policy.background_ranks() if self._is_scheduled and not self._finished else None
        options = SaveOptions(
            model_on_every_disk=trainer.args.save_on_each_node,
            background=background,
            overlap=self.overlap.choose(),
            awaits_edits=not background and (self._is_scheduled or self._finished is not None),  # In `on_save`.
        )
        before = manager.last
        with manager.saving(target, options) as pending:
            pending.info |= self._info(step)
            with self._tracking_best(pending, target), self._collecting(pending, target):
                yield pending
            if self._finished:
                self._finished.require_unchanged()
            pending.retention = retention_of(context)
            self.hooks.prepare(target, state, pending.topology, pending.retention, in_background=bool(background))
        if not background and manager.last is not before:
            self.hooks.after_blocking_save(target)
        if not (self._is_scheduled or self._finished):
            self.hooks.keep_up()

    def pending_at(self, folder: str | Path | None) -> PendingSave | None:
        """Return the checkpoint that is being written, if `folder` is its temporary directory or its target."""
        if self.pending is None or folder is None:
            return None
        names = (self.pending.folder, self._context.output_dir.root / self.pending.folder.name)
        return self.pending if Path(folder).resolve() in [name.resolve() for name in names] else None

    def add_all(self, pending: PendingSave) -> None:
        """Add the whole state, through the trainer's methods, so that a subclass's versions of them take part."""
        context, trainer, folder = self._context, self._context.trainer, str(pending.folder)
        if trainer.hp_search_backend is None and context.output_dir.trial is None and not self._finished:
            trainer.store_flos()
        trainer.save_model(folder, _internal_call=True)
        if not pending.holds(MODEL):  # The script has written the model in its own way. A resume needs an exact copy.
            model = model_to_save(context.wrapped, pending.ranks)
            model_files = context.files_cache.of(model, pending.ranks).by_other_means()
            pending.add(items_to_save(MODEL, model, model_files, context.base))
        if not trainer.args.save_only_model:
            trainer._save_optimizer_and_scheduler(folder)
            trainer._save_scaler(folder)
            trainer._save_rng_state(folder)
            for module in context.registry.models().values():
                context.manager.check_layout(module)  # Only does something in a run that was not expected to save.
            context.registry.add_to(pending, self._finished.registered if self._finished else context.registry.states())
        write_trainer_state(self._trainer_state(), pending)

    def add_model(self, pending: PendingSave) -> None:
        """Add the weights, config and tokenizer. If the script writes those files, an exact copy goes beside them."""
        context = self._context
        if context.overrides("save_model") and not context.model_to_export().backend.sharded:
            # The override may call this on one rank only. `add_all` adds the exact copy afterwards.
            save_model.write_model(context, context.model_to_export(), pending.folder, None)
            return
        model = model_to_save(context.wrapped, pending.ranks)
        model_files = save_model.model_files_of(context, model, pending.ranks)
        has_own_save, is_sharded = context.overrides("_save"), model.backend.for_export().sharded
        if has_own_save and model_files.streamable:
            model_files = context.own_save.write_metadata(model, model_files, pending, is_given=is_sharded)
        if not pending.holds(MODEL):
            pending.add(items_to_save(MODEL, model, model_files, context.base))
        if not model_files.streamable:
            save_model.write_model(context, context.model_to_export(), pending.folder, None)
        elif not has_own_save:
            self.captured.capturer.note(model, model_files)
            if pending.ranks.is_main:
                save_model.write_rendered(save_model.rendered_files(context, model, pending.folder), pending.folder)
                model_files.write_indexes(pending)
            pending.ranks.barrier("metadata written")

    def add_optimizer_and_scheduler(self, pending: PendingSave) -> None:
        """Add the optimizer's state, unless a subclass has added it already, and the scheduler's."""
        live = self._context.optimizer()
        added = live.names - self._first_trained if self._first_trained else set()
        optimizer = OptimizerState(OPTIMIZER, live, added)
        if not pending.holds(OPTIMIZER):
            pending.add([optimizer])
        pending.add([SchedulerState(self._context.trainer.lr_scheduler, optimizer)])

    def add_random_state(self, pending: PendingSave) -> None:
        """Add this rank's random generators and its position in the data."""
        position = self._finished.data_position if self._finished else self._context.data_position.state_dict()
        pending.add_write(rng.write_for(pending.ranks.rank, position))

    def note_trained_parameters(self) -> None:
        """Remember what the optimizer steps as training begins, so that checkpoints can list what is added later."""
        self._first_trained = self._context.optimizer().names

    def _info(self, step: int) -> dict[str, Any]:
        """Return what the manifest says about the run."""
        trainer = self._context.trainer
        info: dict[str, Any] = {"step": step, "global_batch": trainer.get_total_train_batch_size(trainer.args)}
        info["ranks_per_batch"] = compat.ranks_per_batch(trainer.accelerator)
        if self.starting_point:
            info["starting_point"] = self.starting_point
        owes_evaluation = self._finished.owes_evaluation if self._finished else self.owes_evaluation
        if owes_evaluation:
            info["owes_evaluation"] = True
        return info

    def _trainer_state(self) -> TrainerState:
        trainer = self._context.trainer
        if self._finished is None:
            return present_state(trainer)
        self._finished.trainer_state.best_model_checkpoint = trainer.state.best_model_checkpoint
        return self._finished.trainer_state

    @contextlib.contextmanager
    def _collecting(self, pending: PendingSave, target: Path) -> Iterator[None]:
        """Make all that the block writes to `target`, by whichever path, a part of the pending save."""
        context, existed = self._context, target.exists()
        self.pending = pending
        try:
            with contextlib.ExitStack() as stack:
                if context.overrides("_save_checkpoint"):
                    stack.enter_context(context.output_dir.mirrored(pending))
                yield
        finally:
            self.pending = None
        pending.ranks.barrier("trainer done")
        if pending.topology.is_first_on_disk and not existed and target.is_dir():  # The script bypassed the mirror.
            folders.merge(target, pending.folder)
            folders.remove(target)

    @contextlib.contextmanager
    def _tracking_best(self, pending: PendingSave, target: Path) -> Iterator[None]:
        """Set `best_model_checkpoint` for the block, and correct it if a subclass leaves a temporary path there."""
        trainer = self._context.trainer
        trainer.state.best_model_checkpoint = best = best_model.path_after_saving(self._context, target)
        yield
        if output_dir.is_temporary(trainer.state.best_model_checkpoint):
            trainer.state.best_model_checkpoint = best
            write_trainer_state(self._trainer_state(), pending)


def write_scaler(trainer: Trainer, pending: PendingSave) -> None:
    """Add the state of the loss scaler, if there is one."""
    for write in scaler_writes(trainer, pending.ranks):
        pending.add_write(write)


def present_state(trainer: Trainer) -> TrainerState:
    """Return the trainer's state, brought up to date with the state of the callbacks."""
    trainer.state.stateful_callbacks = callback_states(trainer)
    return trainer.state
