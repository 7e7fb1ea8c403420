"""The callback through which a safe trainer follows its training loop."""

from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from typing_extensions import override

from trainer_fsdp_fix.hf.trainer import dry_run, preflight, reporting
from trainer_fsdp_fix.hf.trainer.adapter import TrainerAdapter
from trainer_fsdp_fix.hf.trainer.retention import retention_of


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
        self._has_started = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled callback. Earlier releases kept the adapter as `_run`."""
        vars(self).update({"_adapter": state.pop("_run", None), "_has_started": False} | state)

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        context, resume = self._adapter.context, self._adapter.resume
        state.global_step = int(state.global_step)  # A resume has put a `ResumedStep` there.
        self._first_step, self._has_started = state.global_step + 1, False
        preflight.check_start(context, resume)
        self._adapter.registered_state.begin(resume.checkpoint if resume else None)
        if preflight.saves_optimizer(context):
            self._adapter.checkpointer.note_trained_parameters()
        self._adapter.supervisor.begin()
        if preflight.will_checkpoint(context):
            self._adapter.remote.begin()

    @override
    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._has_started:
            self._finish_start()
            dry_run.dry_run_save(self._adapter.context)
        self._adapter.context.data_position.begin_epoch()

    @override
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        context = self._adapter.context
        context.data_position.end_step()
        if state.global_step == self._first_step:
            preflight.check_optimizer_state(context)
            self._adapter.registered_state.check_states()
            if any(context.ranks.gather_counts("skipped", context.trainer.accelerator.optimizer_step_was_skipped)):
                self._first_step += 1  # The first steps in fp16 often overflow, and leave the optimizer without state.
            elif args.save_strategy != "no" or context.config.save_every:
                self._adapter.checkpointer.captured.warm_up()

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
        if not self._has_started:  # A run that had finished begins no epoch.
            self._finish_start()
        if self._adapter.supervisor.stopped:
            self._adapter.remote.note_stop()
        context.manager.wait()
        context.manager.folders.require_ownership()
        # With a limit of 1, the last checkpoint is kept beside the best one only while the run may still be resumed.
        keeps_only_best = args.save_total_limit == 1 and not self._adapter.supervisor.stopped
        context.manager.drain(retention_of(context, is_finished=True) if keeps_only_best else None)
        if not self._adapter.supervisor.stopped:  # The script may read the best checkpoint after `train()`.
            self._adapter.remote.offer_best()

    def _finish_start(self) -> None:
        """Do what has to wait until every callback has had `on_train_begin`."""
        adapter, self._has_started = self._adapter, True
        adapter.registered_state.close()
        if adapter.resume and adapter.resume.had_stopped_early:
            adapter.context.trainer.control.should_training_stop = True
        how_saves_work = adapter.checkpointer.async_policy.describe()
        if adapter.context.ranks.is_main:
            if adapter.resume:
                reporting.report_resume(adapter.context, adapter.resume)
            reporting.report_start(adapter.context, how_saves_work, adapter.supervisor.seconds_left)
