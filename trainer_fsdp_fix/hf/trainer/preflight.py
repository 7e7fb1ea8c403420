"""Checks before step 1 that the first save will work, so that no training is lost to finding out."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from trainer_fsdp_fix.backends.base import BackendKind, Weight
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.layout_check import check_layout
from trainer_fsdp_fix.checkpoint.lifecycle.publish import require_replaceable
from trainer_fsdp_fix.checkpoint.save.replica_check import check_replicas
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState
from trainer_fsdp_fix.distributed.topology import DiskTopology, detect_topology
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer import late_shards, save_model
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.resume import Resume
from trainer_fsdp_fix.hf.trainer.retention import refuse_keep_best_without_metric
from trainer_fsdp_fix.hf.trainer.scheduler import SchedulerState
from trainer_fsdp_fix.hf.trainer.signals import signal_callbacks
from trainer_fsdp_fix.hf.weights.hub_files import ModelFiles
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.messages import listing, logger, readable_size
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER
from trainer_fsdp_fix.storage import files, folders

# Adam's two moments.
_SLOTS_PER_WEIGHT = 2


def will_checkpoint(context: TrainerContext) -> bool:
    """Return whether the run is set up to save checkpoints: on a schedule, by the clock, on a signal or an error."""
    config = context.config
    besides = config.save_every or config.time_limit or config.save_on_error or signal_callbacks(context.trainer)
    return context.trainer.args.save_strategy != "no" or bool(besides)


def saves_optimizer(context: TrainerContext) -> bool:
    """Return whether the run is set up to save its optimizer."""
    return will_checkpoint(context) and not context.trainer.args.save_only_model


def check_start(context: TrainerContext, resume: Resume | None) -> None:
    """Raise if the run could not be saved, and plan its first save. Every rank must call it."""
    with context.ranks.together("start training"):
        backend_of(context.wrapped).reshard()
        late_shards.synchronise(context.trainer)
        _refuse_drift(context)
        _refuse_auto_resume_without_optimizer(context)
        _check_layout(context, resume)
        if will_checkpoint(context):
            _check_checkpoints(context)
        else:
            _check_export(context)
    check_optimizer_state(context)


def check_optimizer_state(context: TrainerContext) -> None:
    """Raise if the optimizer or scheduler could not be saved. Every rank must call it, and again after step 1."""
    if saves_optimizer(context):
        with context.ranks.together("prepare to save the optimizer"):
            optimizer = OptimizerState(OPTIMIZER, context.optimizer())
            optimizer.check_saveable(context.ranks)
            SchedulerState(context.trainer.lr_scheduler, optimizer).writes(context.ranks)


def _check_layout(context: TrainerContext, resume: Resume | None) -> None:
    context.manager.forget_layouts()
    if will_checkpoint(context) or resume:
        context.check_layout(with_optimizer=saves_optimizer(context) or bool(resume and resume.has_optimizer))
    elif context.config.check_layout:  # Only what `save_model` would read.
        check_layout(backend_of(context.wrapped).for_export(), context.ranks)


def _check_checkpoints(context: TrainerContext) -> None:
    """Check the output folder and the model of a run that saves checkpoints."""
    model, root = context.model(), context.output_dir.root
    model.remember_trained()
    refuse_keep_best_without_metric(context.config, context.trainer.args)
    _try_writing(root)
    present = context.manager.folders.history(root).entries
    topology = detect_topology(root, context.ranks, must_write=False)
    if topology.is_first_on_disk and context.trainer.args.save_strategy in ("steps", "epoch"):
        _refuse_names_that_are_taken(context, present)
    model_files = _plan_weights(context, model, topology)
    context.base.read(MODEL, model.left_out(model_files.sources))  # Fingerprint them before step 1.
    if topology.is_first_on_disk:
        _check_space(context, model.to_keep(model_files.sources), topology, present)


def _check_export(context: TrainerContext) -> None:
    """Check the model of a run that saves no checkpoints, but may end with `save_model`."""
    model = context.model_to_export()
    model.remember_trained()
    if model.backend.sharded:
        _plan_weights(context, model, detect_topology(context.output_dir.root, context.ranks, must_write=False))


def _plan_weights(context: TrainerContext, model: LiveModel, topology: DiskTopology) -> ModelFiles:
    """Plan the writing of the weights, which shows whether the shards cover them, and compare the replicas."""
    model_files = save_model.model_files_of(context, model, context.ranks)
    item = ModelWeights(MODEL, model.backend, model.to_keep(model_files.sources), model_files.files)
    for tensors in context.manager.planner.plan([item], writers=topology.ranks_on[0]).tensors:
        check_replicas(tensors.shards, tensors.plan.coverage, context.ranks)
    return model_files


def _refuse_names_that_are_taken(context: TrainerContext, present: Sequence[Entry]) -> None:
    """Raise now if a scheduled save would have to replace a checkpoint that is read-only, or of a later release."""
    state = context.trainer.state
    interval = state.save_steps if context.trainer.args.save_strategy == "steps" else None
    for entry in present:
        is_due = entry.number == state.max_steps or (interval and entry.number % interval == 0)
        is_to_come = is_due and state.global_step < entry.number <= state.max_steps and not entry.is_displaced
        if is_to_come and (entry.is_protected or entry.status is Status.NEWER):
            require_replaceable(context.output_dir.root / entry.name)


def _refuse_auto_resume_without_optimizer(context: TrainerContext) -> None:
    config = context.config
    if config.auto_resume and context.trainer.args.save_only_model and not config.allow_fresh_optimizer:
        raise UnsupportedSetupError(
            "auto_resume could not go on from this run's checkpoints, because save_only_model leaves the optimizer "
            "out. Turn save_only_model off; keep_resumable=1 keeps the optimizer in the newest checkpoint only."
        )


def _refuse_drift(context: TrainerContext) -> None:
    """Raise if nothing keeps some trainable parameter the same on all ranks."""
    # Stock synchronises a model that was sharded on load by itself.
    if context.ranks.size == 1 or compat.is_sharded_on_load(context.trainer.model):
        return
    backend = backend_of(context.wrapped)
    if loose := backend.unsynchronised():
        raise UnsupportedSetupError(
            f"{listing(loose)} is trainable, but {backend.label()} does not manage it, so the ranks would drift "
            "apart. Add parameters before the first train(), or give them to a new trainer with an unwrapped model. "
            "If it is a tied weight, wrap the modules that share it in one FSDP unit."
        )
    optimizer = type(compat.bare_optimizer(context.trainer.optimizer)).__name__
    if optimizer in ("Lomo", "AdaLomo") and backend.kind is BackendKind.DDP and will_checkpoint(context):
        raise UnsupportedSetupError(
            f"the optimizer ({optimizer}) updates the weights before DDP has averaged their gradients, so the ranks "
            "would drift apart. Train in one process, or use another optimizer."
        )
    if backend.kind is BackendKind.UNSHARDED and any(weight.trainable for weight in backend.weights()):
        raise UnsupportedSetupError(
            "the model is wrapped by neither DDP, FSDP nor DeepSpeed, so the ranks would drift apart. Give the trainer "
            "a model that no Accelerator has prepared."
        )


def _try_writing(root: Path) -> None:
    path = folders.hidden(root, folders.Purpose.SCRATCH, folders.new_id())
    try:
        files.write_file(path, b"test")
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}: checkpoints need a writable output_dir", str(root)) from error
    finally:
        folders.remove(path)


def _check_space(
    context: TrainerContext, weights: Sequence[Weight], topology: DiskTopology, present: Sequence[Entry]
) -> None:
    """Warn if the checkpoints still to come will not fit on this rank's disk."""
    root, count = context.output_dir.root, _checkpoints_to_come(context, len(present))
    model, optimizer = _bytes_on_this_disk(context, weights, topology)
    resumable = min(count, context.config.keep_resumable + 1) if context.config.keep_resumable else count
    each, needed, free = model + optimizer, count * model + resumable * optimizer, shutil.disk_usage(root).free
    if needed > free:
        logger.warning(
            "The space in %s on %s will not last: %d checkpoints of about %s need %s, and %s is free. "
            "Free some space or lower save_total_limit.",
            root,
            context.ranks.host,
            count,
            *map(readable_size, (each, needed, free)),
        )


def _bytes_on_this_disk(
    context: TrainerContext, weights: Sequence[Weight], topology: DiskTopology
) -> tuple[float, float]:
    """Estimate this disk's part of one checkpoint's weights, and of its optimizer's state."""
    args, disks = context.trainer.args, len(topology.ranks_on)
    share = min(context.config.copy_count, disks) / disks
    size = float(sum(weight.spec.nbytes for weight in weights))
    if topology.my_disk != 0 and not args.save_on_each_node:
        size *= share
    trained = 0 if args.save_only_model else sum(weight.spec.nbytes for weight in weights if weight.trainable)
    return size, share * _SLOTS_PER_WEIGHT * trained


def _checkpoints_to_come(context: TrainerContext, present: int) -> int:
    """Estimate how many more checkpoints the output folder will have to hold at once."""
    args, state = context.trainer.args, context.trainer.state
    steps_left = max(0, state.max_steps - state.global_step)
    if args.save_strategy == "steps":
        count = math.ceil(steps_left / (state.save_steps or args.save_steps))
    else:
        count = math.ceil(state.num_train_epochs * steps_left / max(1, state.max_steps))
        if count > steps_left:  # A stream's epochs are not known.
            count = 1
    if context.config.save_every and args.save_total_limit:  # The clock may bring any number more.
        count = max(count, steps_left)
    if args.save_total_limit:  # A new checkpoint is whole before an old one goes.
        config = context.config
        besides = (config.keep_best or 0) + (steps_left // config.keep_every if config.keep_every else 0)
        if config.remote:  # The one that is being uploaded is not pruned.
            besides += 1
        count = min(count, max(1, args.save_total_limit + 1 - present) + besides)
    return count
