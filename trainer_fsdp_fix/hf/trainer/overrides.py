"""The two classes around the user's. A safe trainer's methods resolve as `Outer`, the user's, `Inner`, `Trainer`.

`Outer` opens a save before a subclass writes its files, and commits it afterwards. `Inner` replaces what stock
`Trainer` does when the subclass calls `super()`. Both only pass calls on to the parts of the `TrainerAdapter`.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainingArguments
from typing_extensions import override

from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf.patches import direct_calls
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.hf.trainer import best_model, construction, override_source, save_checkpoint, save_model, signals
from trainer_fsdp_fix.hf.trainer.adapter import TrainerAdapter, attach_adapter
from trainer_fsdp_fix.hf.trainer.own_loaders import call_loader
from trainer_fsdp_fix.hf.trainer.registered_state import register_state
from trainer_fsdp_fix.hf.trainer.unattended.supervisor import EvaluationInterrupt

# The keys in the training log for the fields of a save's `Timing`.
_SAVE_METRICS = ("checkpoint_stall_seconds", "checkpoint_seconds", "checkpoint_bytes")


@functools.cache
def layered(user_class: type) -> type:
    """Return a class that has `user_class` between `Outer` and `Inner`, and has the same name."""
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
    """Return an empty safe trainer for pickle to fill. Its class is made at run time, so pickle cannot name it."""
    return object.__new__(layered(user_class))


class Outer(Trainer):
    """What happens before and after the user's version of a method."""

    _user_class: type
    _fsdp_safe: TrainerAdapter

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if "safe_config" not in inspect.signature(super().__init__).parameters:
            self.safe_config = kwargs.pop("safe_config", None)
        with direct_calls.redirected(
            direct_calls.CONSTRUCTOR, self, Inner.__init__, unless=lambda: "_fsdp_safe" in vars(self)
        ):
            super().__init__(*args, **kwargs)
        if "_fsdp_safe" not in vars(self):
            raise UnsupportedSetupError(
                f"{type(self).__name__} never calls Trainer's constructor, so its checkpoints cannot be made safe. "
                "Let it call super().__init__(), or train without --fsdp_safe."
            )

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._user_class,), vars(self)

    @override
    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as the script's class does. See `Trainer.train` for the arguments."""
        adapter = self._fsdp_safe
        with direct_calls.redirected(direct_calls.TRAIN, self, Inner.train, unless=lambda: adapter.is_training):
            return super().train(*args, **kwargs)

    @override
    def _get_output_dir(self, trial: Any) -> str:
        mirror = self._fsdp_safe.context.output_dir.mirror
        return super()._get_output_dir(trial) if mirror is None else str(mirror)

    @override
    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        adapter = self._fsdp_safe
        adapter.context.output_dir.trial = trial
        if adapter.resume:
            adapter.resume.finish_optimizer()
        with adapter.supervisor.saving():
            if not adapter.checkpointer.save_if_captured():
                with adapter.checkpointer.checkpoint():
                    super()._save_checkpoint(model, trial, *args, **kwargs)

    @override
    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._fsdp_safe.checkpointer.pending is None:  # A pending one is pushed after its commit.
            self._fsdp_safe.checkpointer.hooks.wait_for_postponed_push()
            super()._push_from_checkpoint(checkpoint_folder)

    @override
    def _finish_current_push(self) -> None:
        self._fsdp_safe.checkpointer.hooks.wait_for_postponed_push()
        super()._finish_current_push()

    @override
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        adapter = self._fsdp_safe
        with adapter.supervisor.between_steps():
            with contextlib.suppress(EvaluationInterrupt), adapter.checkpointer.scheduled():
                super()._maybe_log_save_evaluate(*args, **kwargs)
                return
            with adapter.checkpointer.scheduled():  # A signal has ended the evaluation, and only the save is left.
                super()._maybe_log_save_evaluate(*args, **kwargs)

    @override
    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        adapter = self._fsdp_safe
        if adapter.resume and kwargs.get("skip_scheduler") and adapter.resume.skips_evaluation_on_start:
            return {}
        with adapter.supervisor.evaluating(), adapter.evaluator.agreeing_on_metrics(adapter.supervisor.pause):
            if not (adapter.resume and adapter.resume.owes_evaluation):
                return super()._evaluate(*args, **kwargs)
            kwargs["skip_scheduler"] = False
            with adapter.context.data_position.saved_random_state():
                metrics = super()._evaluate(*args, **kwargs)
        adapter.resume.note_owed_evaluation(metrics)
        return metrics

    @override
    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        is_best = super()._determine_best_metric(*args, **kwargs)
        if is_best and self.args.save_strategy != "no":
            self.state.best_global_step = self.state.global_step
            if self.args.load_best_model_at_end:
                self.control.should_save = True  # Even between two scheduled saves.
        if self.args.save_strategy == "best":  # With this strategy, the loop saves only if this returns true.
            return is_best or self._fsdp_safe.supervisor.must_save
        return is_best

    @override
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if resume := self._fsdp_safe.resume_at(checkpoint):
            resume.finish_model()
        with self._ensuring_our_loader("_load_optimizer_and_scheduler", checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    @override
    def _load_scaler(self, checkpoint: str | None) -> None:
        with self._ensuring_our_loader("_load_scaler", checkpoint):
            super()._load_scaler(checkpoint)

    @override
    def _load_rng_state(self, checkpoint: str | None) -> None:
        with self._ensuring_our_loader("_load_rng_state", checkpoint):
            super()._load_rng_state(checkpoint)

    @override
    def _load_callback_state(self) -> None:
        resume, loaders = self._fsdp_safe.resume, self._fsdp_safe.own_loaders
        with loaders.followed_by("_load_callback_state", resume.load_position) if resume else contextlib.nullcontext():
            super()._load_callback_state()

    def _ensuring_our_loader(self, method: str, checkpoint: str | None) -> contextlib.AbstractContextManager[None]:
        """Surround the user's override of a `_load_*` method, and run ours afterwards if it has not called `super()`.

        Such an override looks for stock's files, which our checkpoints lack. One that never uses its `checkpoint`
        argument skips that state on purpose, so ours is not run then.
        """
        resume = self._fsdp_safe.resume_at(checkpoint)
        if not (resume and resume.is_in_our_format(method) and override_source.may_read(self._user_class, method)):
            return contextlib.nullcontext()
        return self._fsdp_safe.own_loaders.followed_by(method, lambda: getattr(Inner, method)(self, checkpoint))

    @override
    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        adapter, folder = self._fsdp_safe, resume_from_checkpoint
        theirs = functools.partial(call_loader, super()._load_from_checkpoint, folder, *args, **kwargs)
        adapter.own_loaders.load_model("_load_from_checkpoint", theirs, Path(folder), "the weights of ")

    @override
    def _load_best_model(self) -> None:
        if not self._fsdp_safe.supervisor.will_exit:
            self._fsdp_safe.remote.fetch_best()
            folder, theirs = Path(self.state.best_model_checkpoint or ""), super()._load_best_model
            self._fsdp_safe.own_loaders.load_model("_load_best_model", theirs, folder, "the best model from ")

    @override
    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        offer, state_dict = self._fsdp_safe.offer, args[0] if args else kwargs.get("state_dict")
        if offer is None or state_dict is None:
            super()._save(output_dir, *args, **kwargs)
            return
        with offer.completed(Path(output_dir or self.args.output_dir or "."), state_dict) as whole:
            if args:
                super()._save(output_dir, whole, *args[1:], **kwargs)
            else:
                super()._save(output_dir, **kwargs | {"state_dict": whole})

    @override
    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as stock does, and add the figures of the last save and of the remote to the next training log."""
        manager = self._fsdp_safe.context.manager
        if "train_runtime" in logs:
            manager.wait()
        added = {}
        if logs.keys() & {"loss", "train_runtime"} and (timing := manager.take_timing()):
            added = dict(zip(_SAVE_METRICS, timing, strict=True))
        if "loss" in logs:
            added |= self._fsdp_safe.remote.metrics()
        logs.update(added)
        super().log(logs, *args, **kwargs)
        for name in added:
            logs.pop(name, None)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if resume := self._fsdp_safe.resume:
            resume.finish_optimizer()
        return super().training_step(*args, **kwargs)

    @override
    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        for callback in signals.signal_callbacks(self):
            callback.shield_workers_of(args[0] if args else kwargs.get("dataloader"))
        with self._fsdp_safe.evaluator.evaluating():
            return super().evaluation_loop(*args, **kwargs)

    @override
    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        self._fsdp_safe.supervisor.before_evaluation_batch()
        with self._fsdp_safe.evaluator.generating():
            return super().prediction_step(*args, **kwargs)

    @override
    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        with self._fsdp_safe.running_loop(batch_size) as batch_size:
            return super()._inner_training_loop(batch_size, *args, **kwargs)

    @override
    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any, *others: Any, **kwargs: Any) -> Any:
        stock_values = functools.partial(super().set_initial_training_values, args, dataloader, *others, **kwargs)
        resume = self._fsdp_safe.resume
        return resume.data.plan(dataloader, stock_values) if resume else stock_values()

    @override
    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        return super().get_batch_samples(self._fsdp_safe.context.data_position.follow(epoch_iterator), *args, **kwargs)


class Inner(Trainer):
    """What happens in place of stock's version of a method. A folder that is not ours is left to stock."""

    _user_class: type
    _fsdp_safe: TrainerAdapter

    register_state = register_state

    def __init__(self, model: Any = None, args: TrainingArguments | None = None, *others: Any, **kwargs: Any) -> None:
        given = kwargs.pop("safe_config", None) or getattr(self, "safe_config", None)
        self.safe_config: FSDPSafeConfig = construction.resolve_config(given)
        adapter = attach_adapter(self, self._user_class, self.safe_config)
        with construction.constructing(adapter.context, model, args, kwargs):
            super().__init__(model, args, *others, **kwargs)

    @override
    def create_accelerator_and_postprocess(self) -> None:
        with replaced(self.args, "save_only_model", False):  # Stock refuses it beside sharding.
            super().create_accelerator_and_postprocess()

    @override
    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        adapter = self._fsdp_safe
        with replaced(adapter, "is_training", True), adapter.training(resume_from_checkpoint, trial) as checkpoint:
            return super().train(checkpoint, trial, *args, **kwargs)

    @override
    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._fsdp_safe.supervisor.in_stock_evaluation_loop():
            return super().evaluation_loop(*args, **kwargs)

    @override
    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        checkpointer = self._fsdp_safe.checkpointer
        with contextlib.ExitStack() as stack:
            # `Outer` has opened the save, unless the script calls this method from outside `_save_checkpoint`.
            pending = checkpointer.pending or stack.enter_context(checkpointer.checkpoint())
            stack.enter_context(self._fsdp_safe.context.output_dir.unmirrored())
            checkpointer.add_all(pending)

    @override
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        checkpointer = self._fsdp_safe.checkpointer
        if pending := checkpointer.pending_at(output_dir):
            checkpointer.add_model(pending)
        else:
            self._fsdp_safe.supervisor.release()
            folder = Path(output_dir or self.args.output_dir or ".").expanduser()
            if folder.resolve() == Path(self.args.output_dir or ".").resolve():
                checkpointer.hooks.wait_for_postponed_push()  # It would put an older model over this one.
            save_model.save_model(self._fsdp_safe.context, folder, during_checkpoint=checkpointer.pending is not None)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    @override
    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        folder = Path(output_dir or self.args.output_dir or ".")
        save_model.save_on_one_rank(self._fsdp_safe.context, folder, state_dict)

    @override
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if pending := self._fsdp_safe.checkpointer.pending_at(output_dir):
            self._fsdp_safe.checkpointer.add_optimizer_and_scheduler(pending)
        else:
            super()._save_optimizer_and_scheduler(output_dir)

    @override
    def _save_scaler(self, output_dir: str) -> None:
        if pending := self._fsdp_safe.checkpointer.pending_at(output_dir):
            save_checkpoint.write_scaler(self, pending)
        else:
            super()._save_scaler(output_dir)

    @override
    def _save_rng_state(self, output_dir: str) -> None:
        if pending := self._fsdp_safe.checkpointer.pending_at(output_dir):
            self._fsdp_safe.checkpointer.add_random_state(pending)
        else:
            super()._save_rng_state(output_dir)

    @override
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._fsdp_safe.own_loaders.note_reached("_load_from_checkpoint")
        if resume := self._fsdp_safe.resume_at(resume_from_checkpoint):
            resume.load_weights()
        elif not best_model.load_weights_from(self._fsdp_safe.context, Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    @override
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._fsdp_safe.own_loaders.note_reached("_load_optimizer_and_scheduler")
        if resume := self._fsdp_safe.resume_at(checkpoint):
            resume.load_optimizer_and_scheduler()
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    @override
    def _load_scaler(self, checkpoint: str | None) -> None:
        self._fsdp_safe.own_loaders.note_reached("_load_scaler")
        if resume := self._fsdp_safe.resume_at(checkpoint):
            resume.load_scaler()
        else:
            super()._load_scaler(checkpoint)

    @override
    def _load_rng_state(self, checkpoint: str | None) -> None:
        self._fsdp_safe.own_loaders.note_reached("_load_rng_state")
        if self._fsdp_safe.resume_at(checkpoint):
            self._fsdp_safe.context.data_position.restore_random_state()
        else:
            super()._load_rng_state(checkpoint)

    @override
    def _load_callback_state(self) -> None:
        self._fsdp_safe.own_loaders.note_reached("_load_callback_state")
        super()._load_callback_state()
        if resume := self._fsdp_safe.resume:
            resume.load_position()

    @override
    def _load_best_model(self) -> None:
        self._fsdp_safe.own_loaders.note_reached("_load_best_model")
        folder = Path(self.state.best_model_checkpoint or "")
        if not best_model.load_weights_from(self._fsdp_safe.context, folder, "the best model from "):
            super()._load_best_model()
