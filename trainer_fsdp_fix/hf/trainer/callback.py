"""The callback through which a safe trainer follows its training loop."""

from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from typing_extensions import override

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.fsdp1 import FSDP1Backend
from trainer_fsdp_fix.hf.trainer import dry_run, preflight
from trainer_fsdp_fix.hf.trainer.adapter import TrainerAdapter
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.retention import retention_of
from trainer_fsdp_fix.hf.trainer.signals import SaveOnSignalCallback
from trainer_fsdp_fix.messages import logger


class FSDPSafeCallback(TrainerCallback):
    """Refuses before step 1 what could not be saved, and logs the backend. A safe trainer adds it by itself.

    Args:
        trainer: The safe trainer that it belongs to.

    Raises:
        TypeError: If `trainer` is not a safe trainer.
    """

    def __init__(self, trainer: Trainer) -> None:
        if not isinstance(adapter := getattr(trainer, "_fsdp_safe", None), TrainerAdapter):
            raise TypeError("FSDPSafeCallback needs an FSDPSafeTrainer, which adds the callback by itself.")
        self._adapter = adapter
        self._first_step = 0
        self._did_dry_run = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled callback. Earlier releases kept the adapter as `_run`."""
        vars(self).update({"_adapter": state.pop("_run", None), "_did_dry_run": False} | state)

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        context, resume = self._adapter.context, self._adapter.resume
        self._first_step, self._did_dry_run = state.global_step + 1, False
        if resume:
            resume.checkpoint.log_load()
        preflight.check_start(context, resume)
        if preflight.saves_optimizer(context):
            self._adapter.checkpointer.note_trained_parameters()
        if context.ranks.is_main:
            _report_backend(context)

    @override
    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._did_dry_run:
            self._did_dry_run = True
            dry_run.dry_run_save(self._adapter.context)
        self._adapter.context.data_position.begin_epoch()

    @override
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        context = self._adapter.context
        context.data_position.end_step()
        context.manager.background.poll()
        if state.global_step == self._first_step:
            preflight.check_optimizer_state(context)

    @override
    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._adapter.context.data_position.end_epoch()

    @override
    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        context = self._adapter.context
        context.manager.wait()
        context.manager.folders.require_ownership()
        callbacks = context.trainer.callback_handler.callbacks
        to_be_resumed = any(isinstance(other, SaveOnSignalCallback) and other.stopped for other in callbacks)
        if args.save_total_limit == 1 and not to_be_resumed:  # Until now, the last was kept beside the best.
            context.manager.prune(retention_of(context, is_finished=True))


def _report_backend(context: TrainerContext) -> None:
    """Log the live backend, and warn if FSDP1's strategy is not the one in the settings."""
    backend = backend_of(context.wrapped)
    logger.info("Training with %s on %d ranks", backend.label(), context.ranks.size)
    plugin = getattr(context.trainer.accelerator.state, "fsdp_plugin", None)
    asked = getattr(getattr(plugin, "reshard_after_forward", None), "name", None)
    if asked and isinstance(backend, FSDP1Backend) and backend.strategy != asked:
        logger.warning(
            "The settings ask for %s, but the model is %s. accelerate takes FSDP1's strategy from the variable "
            "FSDP_SHARDING_STRATEGY: set it to %s.",
            asked,
            backend.label(),
            asked,
        )
