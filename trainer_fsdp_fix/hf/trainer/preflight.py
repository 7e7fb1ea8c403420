"""Checks before step 1 that the first save will work, so that no training is lost to finding out."""

import math
import shutil
from pathlib import Path

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.layout_check import check_layout
from trainer_fsdp_fix.checkpoint.lifecycle.catalog import refuse_newer
from trainer_fsdp_fix.checkpoint.save.replica_check import check_replicas
from trainer_fsdp_fix.checkpoint.state.model_weights import checkpoint_contents
from trainer_fsdp_fix.checkpoint.state.optimizer import check_optimizer
from trainer_fsdp_fix.distributed.topology import Domains, probe
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer import save_model
from trainer_fsdp_fix.hf.trainer.context import Run
from trainer_fsdp_fix.hf.trainer.signals import SaveOnSignalCallback
from trainer_fsdp_fix.messages import listing, logger, readable_size
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER
from trainer_fsdp_fix.storage import files, folders

# Adam's two moments.
_SLOTS_PER_WEIGHT = 2


def will_checkpoint(run: Run) -> bool:
    on_signal = any(isinstance(callback, SaveOnSignalCallback) for callback in run.trainer.callback_handler.callbacks)
    return bool(run.trainer.args.save_strategy != "no" or on_signal)


def check_start(run: Run) -> None:
    """A collective."""
    ranks, saves = run.ranks, will_checkpoint(run)
    with ranks.together("start training"):
        backend_of(run.wrapped).settle()
        _refuse_drift(run)
        _check_layout(run)
        model = run.model() if saves else run.model_to_export()
        model.remember_trained()
        if not (saves or model.backend.sharded):
            return
        if saves:
            _try_writing(run.root)
        domains = probe(run.root, ranks, must_write=False)
        if domains.is_leader and run.trainer.args.save_strategy == "steps":
            _refuse_newer_checkpoints(run)
        layout = save_model.layout_of(run, model, ranks)
        kept = model.to_keep(layout.sources)
        for contents in checkpoint_contents(MODEL, kept, layout.files, ranks.rank):
            plan = run.saver.planner.plan(contents, domains.members[0])
            check_replicas({piece.key: piece for piece in contents.pieces}, plan.coverage, ranks)
        if saves:
            run.base.fingerprints(MODEL, model.left_out(layout.sources), ranks)  # Before training can touch them.
            trained = 0 if run.trainer.args.save_only_model else sum(w.spec.nbytes for w in kept if w.trainable)
            _check_space(run, sum(weight.spec.nbytes for weight in kept), _SLOTS_PER_WEIGHT * trained, domains)
        if _saves_optimizer(run):
            run.first_trained = run.optimizer().names
    check_optimizer_state(run)


def check_optimizer_state(run: Run) -> None:
    """A collective. Worth repeating after the first step, which creates the state."""
    trainer = run.trainer
    if _saves_optimizer(run):
        with run.ranks.together("prepare to save the optimizer"):
            check_optimizer(OPTIMIZER, run.optimizer(), run.ranks)
            if trainer.lr_scheduler is not None:
                safe_pickle.encode(trainer.lr_scheduler.state_dict(), "the scheduler's state")


def _saves_optimizer(run: Run) -> bool:
    return will_checkpoint(run) and not run.trainer.args.save_only_model


def _check_layout(run: Run) -> None:
    run.layout_is_checked = False
    if will_checkpoint(run) or run.resume:
        run.check_layout(with_optimizer=_saves_optimizer(run) or bool(run.resume and run.resume.has_optimizer))
    elif run.config.check_layout:  # Only what `save_model` would read.
        check_layout(backend_of(run.wrapped).for_export(), run.ranks)


def _refuse_newer_checkpoints(run: Run) -> None:
    """Raise now if a planned save would find its name taken by a checkpoint that a later release wrote."""
    state = run.trainer.state
    for path in folders.checkpoints_in(run.root):
        step = folders.step_of(path.name) or 0
        if state.global_step < step <= state.max_steps and step % (state.save_steps or 1) == 0:
            refuse_newer(path)


def _refuse_drift(run: Run) -> None:
    """Call once the model has settled."""
    backend = backend_of(run.wrapped)
    alone = run.ranks.size == 1 or compat.is_sharded_on_load(run.trainer.model)  # Stock synchronises that by itself.
    if not alone and (loose := backend.unsynchronised()):
        raise UnsupportedSetupError(
            f"{listing(loose)} is trainable, but {backend.describe()} does not manage it, so the ranks would drift "
            "apart. Add parameters before the first train(), or give them to a new trainer with an unwrapped model. "
            "If it is a tied weight, wrap the modules that share it in one FSDP unit."
        )
    optimizer = type(compat.bare_optimizer(run.trainer.optimizer)).__name__
    if not alone and optimizer in ("Lomo", "AdaLomo") and backend.describe() == "DDP" and will_checkpoint(run):
        raise UnsupportedSetupError(
            f"the optimizer ({optimizer}) updates the weights before DDP has averaged their gradients, so the ranks "
            "would drift apart. Train in one process, or use another optimizer."
        )
    if not alone and backend.describe() == "unsharded" and any(weight.trainable for weight in backend.weights()):
        raise UnsupportedSetupError(
            "the model is wrapped by neither DDP, FSDP nor DeepSpeed, so the ranks would drift apart. Give the trainer "
            "a model that no Accelerator has prepared."
        )


def _try_writing(root: Path) -> None:
    path = folders.hidden(root, "scratch", folders.new_id())
    try:
        files.write_file(path, b"test")
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}: checkpoints need a writable output_dir", str(root)) from error
    finally:
        folders.remove(path)


def _check_space(run: Run, weights: int, state: int, domains: Domains) -> None:
    if not domains.is_leader:
        return
    args, progress = run.trainer.args, run.trainer.state
    count = len(domains.members)
    spread = min(run.config.copy_count, count) / count
    holds_model = domains.mine == 0 or args.save_on_each_node
    each = (weights if holds_model else weights * spread) + state * spread
    steps_left = max(0, progress.max_steps - progress.global_step)
    if args.save_strategy == "steps":
        to_come = math.ceil(steps_left / (progress.save_steps or args.save_steps))
    else:
        to_come = math.ceil(progress.num_train_epochs * steps_left / max(1, progress.max_steps))
        to_come = 1 if to_come > steps_left else to_come  # A stream's epochs are not known.
    if args.save_total_limit:  # A new checkpoint is whole before an old one goes.
        to_come = min(to_come, max(1, args.save_total_limit + 1 - len(folders.checkpoints_in(run.root))))
    free = shutil.disk_usage(run.root).free
    if each * to_come > free:
        logger.warning(
            "The space in %s on %s will not last: %d checkpoints of about %s need %s, and %s is free. "
            "Free some space or lower save_total_limit.",
            run.root,
            run.ranks.host,
            to_come,
            *map(readable_size, (each, each * to_come, free)),
        )
