"""Checks before step 1 that the first save will work, so that no training is lost to finding out."""

import math
import shutil
from pathlib import Path

from trainer_fsdp_fix.backends.base import BackendKind
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.layout_check import check_layout
from trainer_fsdp_fix.checkpoint.lifecycle.catalog import refuse_newer
from trainer_fsdp_fix.checkpoint.save.replica_check import check_replicas
from trainer_fsdp_fix.checkpoint.state.model_weights import checkpoint_contents
from trainer_fsdp_fix.checkpoint.state.optimizer import check_optimizer
from trainer_fsdp_fix.distributed.topology import DiskTopology, detect_topology
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer import save_model
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.signals import SaveOnSignalCallback
from trainer_fsdp_fix.messages import listing, logger, readable_size
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER
from trainer_fsdp_fix.storage import files, folders

# Adam's two moments.
_SLOTS_PER_WEIGHT = 2


def will_checkpoint(context: TrainerContext) -> bool:
    on_signal = any(
        isinstance(callback, SaveOnSignalCallback) for callback in context.trainer.callback_handler.callbacks
    )
    return bool(context.trainer.args.save_strategy != "no" or on_signal)


def check_start(context: TrainerContext) -> None:
    """A collective."""
    ranks, saves = context.ranks, will_checkpoint(context)
    with ranks.together("start training"):
        backend_of(context.wrapped).reshard()
        _refuse_drift(context)
        _check_layout(context)
        model = context.model() if saves else context.model_to_export()
        model.remember_trained()
        if not (saves or model.backend.sharded):
            return
        if saves:
            _try_writing(context.root)
        topology = detect_topology(context.root, ranks, must_write=False)
        if topology.is_first_on_disk and context.trainer.args.save_strategy == "steps":
            _refuse_newer_checkpoints(context)
        model_files = save_model.model_files_of(context, model, ranks)
        kept = model.to_keep(model_files.sources)
        for contents in checkpoint_contents(MODEL, kept, model_files.files, ranks.rank):
            plan = context.saver.planner.plan(contents, topology.ranks_on[0])
            check_replicas({shard.key: shard for shard in contents.shards}, plan.coverage, ranks)
        if saves:
            context.base.fingerprints(
                MODEL, model.left_out(model_files.sources), ranks
            )  # Before training can touch them.
            trained = 0 if context.trainer.args.save_only_model else sum(w.spec.nbytes for w in kept if w.trainable)
            _check_space(context, sum(weight.spec.nbytes for weight in kept), _SLOTS_PER_WEIGHT * trained, topology)
        if _saves_optimizer(context):
            context.first_trained = context.optimizer().names
    check_optimizer_state(context)


def check_optimizer_state(context: TrainerContext) -> None:
    """A collective. Worth repeating after the first step, which creates the state."""
    trainer = context.trainer
    if _saves_optimizer(context):
        with context.ranks.together("prepare to save the optimizer"):
            check_optimizer(OPTIMIZER, context.optimizer(), context.ranks)
            if trainer.lr_scheduler is not None:
                safe_pickle.encode(trainer.lr_scheduler.state_dict(), "the scheduler's state")


def _saves_optimizer(context: TrainerContext) -> bool:
    return will_checkpoint(context) and not context.trainer.args.save_only_model


def _check_layout(context: TrainerContext) -> None:
    context.layout_is_checked = False
    if will_checkpoint(context) or context.resume:
        context.check_layout(
            with_optimizer=_saves_optimizer(context) or bool(context.resume and context.resume.has_optimizer)
        )
    elif context.config.check_layout:  # Only what `save_model` would read.
        check_layout(backend_of(context.wrapped).for_export(), context.ranks)


def _refuse_newer_checkpoints(context: TrainerContext) -> None:
    """Raise now if a planned save would find its name taken by a checkpoint that a later release wrote."""
    state = context.trainer.state
    for path in folders.checkpoints_in(context.root):
        step = folders.step_of(path.name) or 0
        if state.global_step < step <= state.max_steps and step % (state.save_steps or 1) == 0:
            refuse_newer(path)


def _refuse_drift(context: TrainerContext) -> None:
    """Call once the model has settled."""
    backend = backend_of(context.wrapped)
    alone = context.ranks.size == 1 or compat.is_sharded_on_load(
        context.trainer.model
    )  # Stock synchronises that by itself.
    if not alone and (loose := backend.unsynchronised()):
        raise UnsupportedSetupError(
            f"{listing(loose)} is trainable, but {backend.label()} does not manage it, so the ranks would drift "
            "apart. Add parameters before the first train(), or give them to a new trainer with an unwrapped model. "
            "If it is a tied weight, wrap the modules that share it in one FSDP unit."
        )
    optimizer = type(compat.bare_optimizer(context.trainer.optimizer)).__name__
    if not alone and optimizer in ("Lomo", "AdaLomo") and backend.kind is BackendKind.DDP and will_checkpoint(context):
        raise UnsupportedSetupError(
            f"the optimizer ({optimizer}) updates the weights before DDP has averaged their gradients, so the ranks "
            "would drift apart. Train in one process, or use another optimizer."
        )
    if not alone and backend.kind is BackendKind.UNSHARDED and any(weight.trainable for weight in backend.weights()):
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


def _check_space(context: TrainerContext, weights: int, state: int, topology: DiskTopology) -> None:
    if not topology.is_first_on_disk:
        return
    args, progress = context.trainer.args, context.trainer.state
    count = len(topology.ranks_on)
    spread = min(context.config.copy_count, count) / count
    holds_model = topology.my_disk == 0 or args.save_on_each_node
    each = (weights if holds_model else weights * spread) + state * spread
    steps_left = max(0, progress.max_steps - progress.global_step)
    if args.save_strategy == "steps":
        to_come = math.ceil(steps_left / (progress.save_steps or args.save_steps))
    else:
        to_come = math.ceil(progress.num_train_epochs * steps_left / max(1, progress.max_steps))
        to_come = 1 if to_come > steps_left else to_come  # A stream's epochs are not known.
    if args.save_total_limit:  # A new checkpoint is whole before an old one goes.
        to_come = min(to_come, max(1, args.save_total_limit + 1 - len(folders.checkpoints_in(context.root))))
    free = shutil.disk_usage(context.root).free
    if each * to_come > free:
        logger.warning(
            "The space in %s on %s will not last: %d checkpoints of about %s need %s, and %s is free. "
            "Free some space or lower save_total_limit.",
            context.root,
            context.ranks.host,
            to_come,
            *map(readable_size, (each, each * to_come, free)),
        )
