"""The two layers around the user's class: outer layer, user's class, inner layer, `Trainer`.

The outer one opens staging before a subclass writes its files, and commits after. The inner one replaces what stock
`Trainer` does when the subclass calls `super()`. Both only route; the work is in the modules that they call.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainingArguments
from typing_extensions import override

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.lifecycle.recovery import recover_root
from trainer_fsdp_fix.checkpoint.state.frozen_base import BaseFingerprints
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.accelerator import wrapping_ties_together
from trainer_fsdp_fix.hf.patches.scoped import after_each_call, replaced
from trainer_fsdp_fix.hf.patches.training_loop import patched_training_loop
from trainer_fsdp_fix.hf.trainer import best_model, construction, resume_argument, save_checkpoint, save_model, signals
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.evaluation import evaluating, generating
from trainer_fsdp_fix.hf.trainer.resume import Resume
from trainer_fsdp_fix.sharding.names import MODEL

_SAVE_METRICS = ("checkpoint_stall_seconds", "checkpoint_seconds", "checkpoint_bytes")
_CONTROL_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


@functools.cache
def layered(user_class: type) -> type:
    """`user_class` between the two layers, under its own name."""
    if issubclass(user_class, Outer):
        return user_class
    if not issubclass(user_class, Trainer):
        raise TypeError(f"{user_class.__name__} must also derive from Trainer: class Mine(FSDPSafeMixin, SomeTrainer).")
    bases = (Outer, Inner) if user_class is Trainer else (Outer, user_class, Inner)
    names = {
        "__module__": user_class.__module__,
        "__qualname__": user_class.__qualname__,
        "__doc__": user_class.__doc__,
    }
    return type(user_class.__name__, bases, {**names, "_user_class": user_class})


def _blank(user_class: type) -> object:
    return object.__new__(layered(user_class))


class Outer(Trainer):
    _user_class: type
    _run: TrainerContext

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if "safe_config" not in inspect.signature(super().__init__).parameters:
            self.safe_config = kwargs.pop("safe_config", None)
        super().__init__(*args, **kwargs)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._user_class,), vars(self)

    @override
    def _get_output_dir(self, trial: Any) -> str:
        mirror = self._run.redirect.mirror
        return super()._get_output_dir(trial) if mirror is None else str(mirror)

    @override
    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        self._run.trial = trial
        if self._run.resume:
            self._run.resume.finish_optimizer()
        with save_checkpoint.checkpointing(self._run):
            super()._save_checkpoint(model, trial, *args, **kwargs)

    @override
    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._run.draft is None:  # Otherwise it is still staging, and is pushed after the commit.
            super()._push_from_checkpoint(checkpoint_folder)

    @override
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        context, control = self._run, self.control
        # What runs at the end of an epoch may draw random numbers, and a resume at that border would skip it.
        if context.data_position.is_at_last_step and not control.should_evaluate:
            context.save_is_due, control.should_save = control.should_save, False
        elif context.save_is_due:
            context.save_is_due, control.should_save = False, True
        with (
            after_each_call(self.callback_handler, "on_save", context.saver.accept_changes),
            replaced(context, "is_planned_save", True),
        ):
            super()._maybe_log_save_evaluate(*args, **kwargs)

    @override
    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Rank 0's metrics, and what its callbacks make of them, count for all."""
        ranks, evaluate = self._run.ranks, self.evaluate

        def evaluate_as_one(*args: Any, **kwargs: Any) -> Any:
            metrics = evaluate(*args, **kwargs)
            metrics, flags = ranks.broadcast(
                "metrics", (metrics, {f: getattr(self.control, f) for f in _CONTROL_FLAGS})
            )
            vars(self.control).update(flags)
            return metrics

        with replaced(self, "evaluate", evaluate_as_one):
            return super()._evaluate(*args, **kwargs)

    @override
    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        is_best = super()._determine_best_metric(*args, **kwargs)
        if is_best and self.args.save_strategy != "no":
            self.state.best_global_step = self.state.global_step
            self.control.should_save |= self.args.load_best_model_at_end  # Even between two planned saves.
        return is_best

    @override
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if resume := _resume_at(self._run, checkpoint):
            resume.finish_model()
        super()._load_optimizer_and_scheduler(checkpoint)

    @override
    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """The figures of the last save go out with the next training log."""
        saver = self._run.saver
        if "train_runtime" in logs:
            saver.wait()
        added = {}
        if saver.timing and not saver.is_pending and logs.keys() & {"loss", "train_runtime"}:
            added, saver.timing = dict(zip(_SAVE_METRICS, saver.timing, strict=True)), None
        logs.update(added)
        super().log(logs, *args, **kwargs)
        for name in added:
            logs.pop(name, None)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._run.resume:
            self._run.resume.finish_optimizer()
        return super().training_step(*args, **kwargs)

    @override
    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with evaluating(self._run):
            return super().evaluation_loop(*args, **kwargs)

    @override
    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with generating(self._run):
            return super().prediction_step(*args, **kwargs)

    @override
    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        return super().get_batch_samples(self._run.data_position.follow(epoch_iterator), *args, **kwargs)


class Inner(Trainer):
    _user_class: type
    _run: TrainerContext

    def __init__(self, model: Any = None, args: TrainingArguments | None = None, *others: Any, **kwargs: Any) -> None:
        given = kwargs.pop("safe_config", None) or getattr(self, "safe_config", None)
        self.safe_config: FSDPSafeConfig = construction.settle_config(given)
        self._run = TrainerContext(self, self._user_class, self.safe_config)
        with construction.constructing(self._run, model, args):
            super().__init__(model, args, *others, **kwargs)

    @override
    def create_accelerator_and_postprocess(self) -> None:
        with replaced(self.args, "save_only_model", False):  # Stock refuses it beside sharding.
            super().create_accelerator_and_postprocess()

    @override
    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        context = self._run
        context.trial = trial
        context.follow_model()
        if self.model is not None:  # The script's own forward pass may have left FSDP's root gathered.
            backend_of(context.wrapped).reshard()
        context.saver.finish_quietly()
        context.base = BaseFingerprints(as_loaded=not self.state.global_step)
        recover_root(Path(self.args.output_dir or "."), context.ranks)
        checkpoint = resume_argument.choose(context, resume_from_checkpoint)
        context.resume = Resume(context, checkpoint) if checkpoint else None
        with (
            signals.restored_on_error(self.callback_handler.callbacks),
            patched_training_loop(self, resumes=bool(checkpoint and checkpoint.holds(MODEL))),
            wrapping_ties_together(self.accelerator),
        ):
            try:
                return super().train(str(checkpoint.folder) if checkpoint else None, trial, *args, **kwargs)
            finally:
                context.resume = None
                context.saver.finish_quietly()

    @override
    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        self._run.data_position.reset()
        if not (compat.IS_V5 or self.args.auto_find_batch_size):  # 4.57 would take the batch size from the checkpoint.
            batch_size = self.args.train_batch_size
        return super()._inner_training_loop(batch_size, *args, **kwargs)

    @override
    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        context = self._run
        with (
            contextlib.nullcontext() if context.draft else save_checkpoint.checkpointing(context),
            context.redirect.suspended(),
        ):
            assert context.draft
            save_checkpoint.write_checkpoint(context, context.draft)

    @override
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if draft := self._run.draft_at(output_dir):
            save_checkpoint.write_model(self._run, draft)
        else:
            save_model.save_model(self._run, Path(output_dir or self.args.output_dir or ".").expanduser())
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    @override
    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        save_model.save_on_one_rank(self._run, Path(output_dir or self.args.output_dir or "."), state_dict)

    @override
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if draft := self._run.draft_at(output_dir):
            save_checkpoint.write_optimizer_and_scheduler(self._run, draft)
        else:
            super()._save_optimizer_and_scheduler(output_dir)

    @override
    def _save_scaler(self, output_dir: str) -> None:
        if draft := self._run.draft_at(output_dir):
            save_checkpoint.write_scaler(self._run, draft)
        else:
            super()._save_scaler(output_dir)

    @override
    def _save_rng_state(self, output_dir: str) -> None:
        if draft := self._run.draft_at(output_dir):
            save_checkpoint.write_random_state(self._run, draft)
        else:
            super()._save_rng_state(output_dir)

    @override
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if resume := _resume_at(self._run, resume_from_checkpoint):
            resume.load_weights()
        elif not best_model.load_weights_from(self._run, Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    @override
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if resume := _resume_at(self._run, checkpoint):
            resume.load_optimizer_and_scheduler()
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    @override
    def _load_scaler(self, checkpoint: str | None) -> None:
        if resume := _resume_at(self._run, checkpoint):
            resume.load_scaler()
        else:
            super()._load_scaler(checkpoint)

    @override
    def _load_rng_state(self, checkpoint: str | None) -> None:
        if _resume_at(self._run, checkpoint):
            self._run.data_position.restore_random_state()
        else:
            super()._load_rng_state(checkpoint)

    @override
    def _load_callback_state(self) -> None:
        super()._load_callback_state()
        if self._run.resume:
            self._run.resume.load_position()

    @override
    def _load_best_model(self) -> None:
        if not best_model.load_weights_from(
            self._run, Path(self.state.best_model_checkpoint or ""), "the best model from "
        ):
            super()._load_best_model()


def _resume_at(context: TrainerContext, folder: str | None) -> Resume | None:
    """`None` too for a checkpoint that a subclass wrote in its own way, and so is left to load in its own way."""
    resume = context.resume
    return resume if resume and resume.is_at(folder) and resume.checkpoint.holds(MODEL) else None
