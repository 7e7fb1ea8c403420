"""Puts a checkpoint back into a trainer, part by part, as the stock loop asks for them."""

import contextlib
import functools
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.checkpoint.load import migration
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.state import param_groups, rng
from trainer_fsdp_fix.checkpoint.state.master_weights import load_masters
from trainer_fsdp_fix.checkpoint.state.model_weights import load_weights
from trainer_fsdp_fix.checkpoint.state.module_state import load_own_state
from trainer_fsdp_fix.checkpoint.state.optimizer import NO_STATE, saved_optimizer, whole_file_summary
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, OptimizerMismatchError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer import best_model
from trainer_fsdp_fix.hf.trainer.added_parameters import AddedParameters
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.weights import external_names
from trainer_fsdp_fix.hf.weights.state_items import check_base
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER


class Resume:
    """Making one checks that the checkpoint can continue a run. Every method is a collective."""

    def __init__(self, context: TrainerContext, checkpoint: Checkpoint) -> None:
        self._run, self.checkpoint = context, checkpoint
        self._weights_loaded = False
        self.has_optimizer = False
        """Whether the optimizer's state has been restored."""
        self._added = AddedParameters((), ())
        self._optimizer_waits = False
        with self._loading():
            if (
                context.trainer.is_deepspeed_enabled and context.trainer.model is not None
            ):  # An engine makes all row-major.
                migration.refuse_unknown_memory_format(checkpoint, MODEL, ReplicatedBackend(context.trainer.model))
            if TRAINER_STATE_NAME not in checkpoint.locations:
                raise CheckpointError(
                    f"it has no {TRAINER_STATE_NAME}. If save_state wrote it, read it with load_state."
                )
            own_way = context.overrides("_load_optimizer_and_scheduler") or not checkpoint.holds(MODEL)
            if not (checkpoint.holds(OPTIMIZER) or context.config.allow_fresh_optimizer or own_way):
                raise OptimizerMismatchError(NO_STATE)

    def is_at(self, folder: str | Path | None) -> bool:
        return folder is not None and Path(folder).resolve() == self.checkpoint.folder.resolve()

    def load_weights(self) -> None:
        with self._loading():
            model = self._run.model()
            migration.migrate(self.checkpoint, {MODEL: model.backend})
            required = external_names.required_weights(self.checkpoint, MODEL, model, self._run.files_cache)
            load_weights(self.checkpoint, MODEL, model.backend, required)
        self._weights_loaded = True

    def finish_model(self) -> None:
        """Call once the model is wrapped: DDP's constructor overwrites each rank's buffers with rank 0's."""
        if not self._weights_loaded:
            self.load_weights()
        self._weights_loaded = False  # auto_find_batch_size may start the loop again, after a few steps.
        with self._loading():
            model = self._run.model()
            check_base(self.checkpoint, MODEL, model, self._run.base)
            load_masters(self.checkpoint, MODEL, model.backend)
            load_own_state(self.checkpoint, MODEL, model.backend)

    def load_optimizer_and_scheduler(self) -> None:
        """If the optimizer lacks parameters that a callback had added, this is left for `finish_optimizer`."""
        with self._loading():
            summary = self.checkpoint.read(f"{OPTIMIZER}/state.pt") or {}
            self._added = AddedParameters(summary.get("added", ()), summary.get("groups", ()))
            self._optimizer_waits = bool(summary.get("added") and self._added.missing_from(self._run.optimizer()))
            if not self._optimizer_waits:
                self._restore_optimizer()

    def finish_optimizer(self) -> None:
        """Call before each forward pass and each save. Only the first call can be a collective."""
        context = self._run
        if self._optimizer_waits:
            self._optimizer_waits = False
            with self._loading():
                self._added.add_to(context.optimizer(), context.model().backend)
                self._restore_optimizer()
        self._added.trim_schedule(context.trainer.lr_scheduler)

    def _restore_optimizer(self) -> None:
        context, checkpoint = self._run, self.checkpoint
        live, scheduler = context.optimizer(), context.trainer.lr_scheduler
        prepare = functools.partial(self._name_optimizer, live)
        saved = saved_optimizer(
            checkpoint, OPTIMIZER, live, allow_fresh=context.config.allow_fresh_optimizer, prepare=prepare
        )
        if saved is None:
            return
        if (state := checkpoint.read(SCHEDULER_NAME)) is not None:
            self._added.extend_schedule(scheduler, param_groups.regrouped(state, saved.matches))
            param_groups.restore_scheduler(scheduler, state, saved.matches)
        elif checkpoint.external and checkpoint.external.optimizers:
            raise DamagedCheckpointError(f"{SCHEDULER_NAME} is missing. Resume from an earlier checkpoint.")
        saved.restore()
        self._added.check_schedule(scheduler)
        self.has_optimizer = True

    def load_scaler(self) -> None:
        scaler = getattr(self._run.trainer.accelerator, "scaler", None)
        with self._loading():
            if scaler is not None and (state := self.checkpoint.read(SCALER_NAME)):
                scaler.load_state_dict(state)

    def _name_optimizer(self, live: LiveOptimizer) -> None:
        if not self.checkpoint.external:
            return
        model = self._run.model()
        try:
            stock_groups = compat.decay_groups(model.unwrapped()[0], self._run.trainer)
            external_names.name_optimizer(self.checkpoint, OPTIMIZER, live, {"": model}, [stock_groups])
        except OptimizerMismatchError:
            if model.backend.sharded or OPTIMIZER_NAME not in self.checkpoint.locations:
                raise
            # Adafactor's state, for one, still loads as it is where nothing is sharded.
            self.checkpoint.objects[f"{OPTIMIZER}/state.pt"] = whole_file_summary(self.checkpoint, OPTIMIZER_NAME, live)

    def load_position(self) -> None:
        """Call when the loop has read `trainer_state.json`."""
        context, checkpoint = self._run, self.checkpoint
        with self._loading():
            context.data_position.reset(
                rng.read_own(checkpoint), own_skipping=context.overrides("get_resumed_dataloader")
            )
            recorded = json.loads((checkpoint.folder / TRAINER_STATE_NAME).read_bytes()).get("best_model_checkpoint")
            best_model.find_again(context, checkpoint.folder, recorded)
        self._restore_callback_attributes()
        self._compare_batch_sizes()

    def _restore_callback_attributes(self) -> None:
        """What callbacks have counted is state. Their arguments are settings, and stay as the script has them now."""
        trainer = self._run.trainer
        live = defaultdict(list)
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                live[type(callback).__name__].append(callback)
        for name, saved in trainer.state.stateful_callbacks.items():
            for callback, state in zip(live[name], saved if isinstance(saved, list) else [saved], strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)

    def _compare_batch_sizes(self) -> None:
        trainer = self._run.trainer
        then, now = self.checkpoint.manifest.info.get("global_batch"), trainer.get_total_train_batch_size(trainer.args)
        if then and then != now and self.checkpoint.ranks.is_main:
            per_device = compat.per_device_batch(trainer)
            replicas = now // (per_device * trainer.args.gradient_accumulation_steps)
            logger.warning(
                "The global batch size was %d and is now %d, so this run will differ from the one that was saved. %s",
                then,
                now,
                batch_advice(then, per_device, replicas),
            )

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        began = time.perf_counter()
        with self.checkpoint.ranks.together(f"load {self.checkpoint.folder.name}"):
            yield
        self.checkpoint.seconds += time.perf_counter() - began


def batch_advice(wanted: int, per_device: int, replicas: int) -> str:
    """The settings that give a global batch of `wanted`, with no larger batch on a device than now."""
    if wanted % replicas:
        return f"No setting gives {wanted} on {replicas} ranks: use a number of ranks that divides it."
    share = wanted // replicas
    size = max(size for size in range(1, per_device + 1) if share % size == 0)
    also = "" if size == per_device else f"per_device_train_batch_size={size} and "
    return f"Set {also}gradient_accumulation_steps={share // size} to restore it."
