"""What hangs on training events: the checks at the start, the data position, reports and the last pruning."""

from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from typing_extensions import override

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.hf.trainer import dry_run, preflight, save_checkpoint
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.signals import SaveOnSignalCallback
from trainer_fsdp_fix.messages import logger


class FSDPSafeCallback(TrainerCallback):
    """Refuses before step 1 what could not be saved, and reports what is live. A safe trainer adds it by itself."""

    def __init__(self, trainer: Trainer) -> None:
        if not isinstance(context := getattr(trainer, "_run", None), TrainerContext):
            raise TypeError("FSDPSafeCallback needs an FSDPSafeTrainer, which adds the callback by itself.")
        self._run = context
        self._first_step = 0
        self._did_dry_run = False

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        context = self._run
        self._first_step, self._did_dry_run = state.global_step + 1, False
        if context.resume:
            context.resume.checkpoint.log_load()
        preflight.check_start(context)
        if context.ranks.is_main:
            self._report_backend()

    @override
    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._did_dry_run:
            self._did_dry_run = True
            dry_run.dry_run_save(self._run)
        self._run.data_position.begin_epoch()

    @override
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._run.data_position.end_step()
        self._run.saver.poll()
        if state.global_step == self._first_step:
            preflight.check_optimizer_state(self._run)

    @override
    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._run.data_position.end_epoch()

    @override
    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._run.saver.wait()
        callbacks = self._run.trainer.callback_handler.callbacks
        to_be_resumed = any(isinstance(other, SaveOnSignalCallback) and other.stopped for other in callbacks)
        if args.save_total_limit == 1 and state.best_model_checkpoint and not to_be_resumed:
            save_checkpoint.keep_only_the_best(self._run)

    def _report_backend(self) -> None:
        context = self._run
        live = backend_of(context.wrapped).label()
        logger.info("Training with %s on %d ranks", live, context.ranks.size)
        plugin = getattr(context.trainer.accelerator.state, "fsdp_plugin", None)
        asked = getattr(getattr(plugin, "reshard_after_forward", None), "name", None)
        if asked and live.startswith("FSDP1") and live != f"FSDP1 {asked}":
            logger.warning(
                "The settings ask for %s, but the model is %s. accelerate takes FSDP1's strategy from the variable "
                "FSDP_SHARDING_STRATEGY: set it to %s.",
                asked,
                live,
                asked,
            )
