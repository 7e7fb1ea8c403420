"""Puts a checkpoint back into a trainer, part by part, as stock's training loop asks for the parts."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, Trainer
from transformers.trainer_callback import ExportableState

from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.checkpoint.load import migration
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint
from trainer_fsdp_fix.checkpoint.load.source import LiveParameters
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.checkpoint.state.frozen_base import FrozenBase
from trainer_fsdp_fix.checkpoint.state.master_weights import MasterWeights
from trainer_fsdp_fix.checkpoint.state.module_state import ModuleState
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState, no_state
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import trainer_state
from trainer_fsdp_fix.formats.filenames import SCALER, TRAINER_STATE
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.trainer_instance import evaluating_on_start
from trainer_fsdp_fix.hf.trainer import best_model
from trainer_fsdp_fix.hf.trainer.added_parameters import AddedParameters
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.data.global_batch import SavedBatch
from trainer_fsdp_fix.hf.trainer.data.place import SavedRun
from trainer_fsdp_fix.hf.trainer.data.resumption import Resumption
from trainer_fsdp_fix.hf.trainer.overridden_settings import OverriddenSettings
from trainer_fsdp_fix.hf.trainer.remote import Remote
from trainer_fsdp_fix.hf.trainer.scheduler import SchedulerState
from trainer_fsdp_fix.hf.weights.optimizer_names import describe_parameters
from trainer_fsdp_fix.hf.weights.state_items import weights_to_load
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER


class Resume:
    """One resume. Making it checks that the checkpoint can continue a run.

    Every rank must call each method. The training loop calls them in the order in which they stand here.

    Attributes:
        has_optimizer: Whether the optimizer's state has been restored.
        owes_evaluation: Whether the checkpoint was saved ahead of an evaluation that was due, and has yet to run.
        batch: The saved global batch. Its `rescaled` says what `keep_global_batch` has changed.
        data: The saved place in the data.
    """

    def __init__(self, context: TrainerContext, checkpoint: OpenCheckpoint, remote: Remote) -> None:
        self._context, self.checkpoint, self._remote = context, checkpoint, remote
        self.has_optimizer = False
        self._weights_loaded = False
        self._added = AddedParameters((), ())
        self._optimizer_is_postponed = False
        self._until_evaluated = contextlib.ExitStack()
        self.owes_evaluation = checkpoint.source.info.owes_evaluation and context.trainer.args.eval_strategy != "no"
        self._settings: OverriddenSettings | None = None
        with checkpoint.loading():
            self._check_can_continue()
            source, trainer = checkpoint.source, context.trainer
            source.set_parallelism(*compat.parallel_sizes(trainer.accelerator))
            saved = SavedRun(
                rng.read_own(source) or {}, source.info, trainer_state.read(source.files.path_of(TRAINER_STATE))
            )
        self.batch = SavedBatch(
            trainer, saved.global_batch(trainer), saved.place.generation_batch if saved.place else None
        )
        self.data = Resumption(trainer, saved, context.ranks, script_skips=context.overrides("get_resumed_dataloader"))

    @property
    def has_model(self) -> bool:
        """Whether we can read the checkpoint's weights. If not, a subclass has written them in its own way."""
        return self.checkpoint.source.holds(MODEL)

    @property
    def skips_evaluation_on_start(self) -> bool:
        """Whether `eval_on_start` is passed over. Early stopping would count an evaluation for each restart."""
        return self._context.config.auto_resume and not self.owes_evaluation

    @property
    def had_stopped_early(self) -> bool:
        """Under `auto_resume`, whether early stopping had ended the run. Ask once the callbacks are restored."""
        callbacks = self._context.trainer.callback_handler.callbacks
        stoppers = [one for one in callbacks if isinstance(one, EarlyStoppingCallback)]
        is_over = any(0 < one.early_stopping_patience <= one.early_stopping_patience_counter for one in stoppers)
        return is_over and self._context.config.auto_resume

    def is_at(self, folder: str | Path | None) -> bool:
        """Return whether `folder` is the checkpoint's."""
        return folder is not None and Path(folder).resolve() == self.checkpoint.folder.resolve()

    def is_in_our_format(self, loader: str) -> bool:
        """Return whether this package wrote what a method of `Trainer`, such as `_load_rng_state`, loads."""
        source = self.checkpoint.source
        return source.has_manifest and (loader != "_load_optimizer_and_scheduler" or source.holds(OPTIMIZER))

    @contextlib.contextmanager
    def catching_up_on_evaluation(self) -> Iterator[None]:
        """Surround `train()`. If an evaluation is owed, the loop begins with one."""
        with self._until_evaluated:
            if self.owes_evaluation:
                self._until_evaluated.enter_context(evaluating_on_start(self._context.trainer))
            yield

    def load_weights(self) -> None:
        """Load the weights. Depending on the backend, the loop asks for them before or after it wraps the model."""
        context = self._context
        with self.checkpoint.loading():
            context.manager.load(self.checkpoint, [weights_to_load(MODEL, context.model(), context.files_cache)])
        self._weights_loaded = True

    def finish_model(self) -> None:
        """Load the rest of the model once it is wrapped. DDP's constructor would overwrite each rank's buffers."""
        if not self._weights_loaded:
            self.load_weights()
        self._weights_loaded = False  # auto_find_batch_size may start the loop again, after a few steps.
        context = self._context
        with self.checkpoint.loading():
            model = context.model()
            base = FrozenBase(MODEL, model.weights, context.base)
            rest = [base, MasterWeights(MODEL, model.backend), ModuleState(MODEL, model.backend)]
            context.manager.load(self.checkpoint, rest)

    def load_optimizer_and_scheduler(self) -> None:
        """Load both, or leave that to `finish_optimizer` if the optimizer lacks parameters that a callback adds."""
        with self.checkpoint.loading():
            self._settings = OverriddenSettings(self._context, self.checkpoint.source)
            self._added = AddedParameters.of(self.checkpoint.source)
            self._optimizer_is_postponed = self._added.are_missing_from(self._context.optimizer())
            if not self._optimizer_is_postponed:
                self._load_optimizer()

    def load_scaler(self) -> None:
        """Load the state of the loss scaler, if both the checkpoint and this run have one."""
        scaler = getattr(self._context.trainer.accelerator, "scaler", None)
        with self.checkpoint.loading():
            if scaler is not None and (state := self.checkpoint.source.read_state(SCALER)):
                scaler.load_state_dict(state)

    def load_position(self) -> None:
        """Return to the saved place in the data, and complete what the loop has read from `trainer_state.json`."""
        context, checkpoint = self._context, self.checkpoint
        with checkpoint.loading():
            recorded = trainer_state.read(checkpoint.folder / TRAINER_STATE).get("best_model_checkpoint")
            best_model.find_again(context, checkpoint, recorded, self._remote)
        _restore_callback_attributes(context.trainer)
        if context.ranks.is_main:
            self.batch.warn_if_changed()
        self.data.steer_loop()

    def restored(self) -> list[str]:
        """Return the names of the restored parts, for the log."""
        parts = {
            "weights": self.has_model,
            "optimizer and schedule": self.has_optimizer or self._optimizer_is_postponed,
            "random state": "now" in self.data.saved.state,
            "position in the data": not self._context.trainer.args.ignore_data_skip,
        }
        return [name for name, is_restored in parts.items() if is_restored] + self._context.registry.restored

    def note_owed_evaluation(self, metrics: dict[str, float]) -> None:
        """Record the metrics of the evaluation that was owed. They may make the resumed checkpoint the best so far."""
        trainer = self._context.trainer
        self.owes_evaluation = False
        self._until_evaluated.close()
        if trainer._determine_best_metric(metrics=metrics, trial=None) and trainer.args.save_strategy != "no":
            trainer.state.best_model_checkpoint = str(self.checkpoint.folder)
        trainer.control.should_save = False

    def finish_optimizer(self) -> None:
        """Load a postponed optimizer. Call it before each forward pass and each save; only the first call may load."""
        context = self._context
        if self._optimizer_is_postponed:
            self._optimizer_is_postponed = False
            with self.checkpoint.loading():
                self._added.add_to(context.optimizer(), context.model().backend)
                self._load_optimizer()
        self._added.trim_schedule(context.trainer.lr_scheduler)
        if self._settings:
            self._settings.warn()

    def _check_can_continue(self) -> None:
        context, trainer, source = self._context, self._context.trainer, self.checkpoint.source
        if trainer.is_deepspeed_enabled and trainer.model is not None:  # The engine will make all weights contiguous.
            migration.refuse_unknown_memory_format(source, MODEL, ReplicatedBackend(trainer.model))
        if TRAINER_STATE not in source.files:
            raise CheckpointError(f"it has no {TRAINER_STATE}. If save_state wrote it, read it with load_state.")
        script_loads_it = context.overrides("_load_optimizer_and_scheduler") or not self.has_model
        script_loads_it &= not source.lost_optimizer
        if not (source.holds(OPTIMIZER) or context.config.allow_fresh_optimizer or script_loads_it):
            raise no_state(source)

    def _load_optimizer(self) -> None:
        context, live, scheduler = self._context, self._context.optimizer(), self._context.trainer.lr_scheduler
        optimizer = OptimizerState(
            OPTIMIZER,
            live,
            allow_fresh=context.config.allow_fresh_optimizer,
            describe_parameters=lambda: self._describe_parameters(live),
            may_load_whole_file=not context.model().backend.sharded,
        )
        context.manager.load(self.checkpoint, [SchedulerState(scheduler, optimizer, self._added), optimizer])
        if optimizer.is_continued:
            self._added.check_schedule(scheduler)
            self.has_optimizer = True
            if self._settings:
                self._settings.note_load(optimizer.regrouped)

    def _describe_parameters(self, live: LiveOptimizer) -> LiveParameters:
        model = self._context.model()
        stock_groups = compat.decay_groups(model.unwrapped().module, self._context.trainer)
        return describe_parameters(live, {"": model}, [stock_groups])


def _restore_callback_attributes(trainer: Trainer) -> None:
    """Restore what callbacks have counted. Their arguments are settings, and stay as the script has them now."""
    live = defaultdict(list)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            live[type(callback).__name__].append(callback)
    states: Any = trainer.state.stateful_callbacks  # Annotated as a list, but a dict once the state is made.
    for name, saved in states.items():
        for callback, state in zip(live[name], saved if isinstance(saved, list) else [saved], strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)
