"""`_save_checkpoint`: what goes into a Trainer's checkpoint, and what happens around it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from transformers import TrainerState
from transformers.trainer import SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from trainer_fsdp_fix.checkpoint.lifecycle.retention import rotate
from trainer_fsdp_fix.checkpoint.save.file_index import Saved
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.checkpoint.state.optimizer import save_optimizer_state
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf.trainer import async_policy, best_model, save_model
from trainer_fsdp_fix.hf.trainer.context import Run
from trainer_fsdp_fix.hf.weights.state_items import model_to_save, save_weights
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER
from trainer_fsdp_fix.storage import folders


@contextlib.contextmanager
def checkpointing(run: Run) -> Iterator[None]:
    """A collective. The block writes into staging; the result is committed, old ones are pruned, and it is pushed."""
    trainer, args, root = run.trainer, run.trainer.args, run.root
    target = root / f"checkpoint-{trainer.state.global_step}"
    if not run.layout_is_checked:  # The script saves by itself, in a run that was not expected to.
        run.check_layout(with_optimizer=False)
    before, connection = run.saver.last, async_policy.connection(run)

    def tidy(saved: Saved, ranks: Ranks) -> None:
        run.damaged.discard(target.name)
        keep = [target.name, Path(best_path or target).name]
        rotate(root, args.save_total_limit, keep, run.damaged, saved.domains, ranks)

    with run.saver.checkpoint(
        target, model_everywhere=args.save_on_each_node, background=connection, then=tidy
    ) as draft:
        existed = target.exists()
        trainer.state.best_model_checkpoint = best_path = best_model.path_after_saving(run, target)
        draft.info.update(step=trainer.state.global_step, global_batch=trainer.get_total_train_batch_size(args))
        run.draft = draft
        try:
            with run.redirect.into(draft, root) if run.overrides("_save_checkpoint") else contextlib.nullcontext():
                yield
        finally:
            run.draft = None
        draft.ranks.barrier("trainer done")
        if draft.domains.is_leader and not existed and target.is_dir():  # The script worked the path out by itself.
            folders.merge(target, draft.folder)
            folders.remove(target)
        if run.redirect.names_mirror(trainer.state.best_model_checkpoint):
            trainer.state.best_model_checkpoint = best_path
            write_trainer_state(run, draft)
        best_path = trainer.state.best_model_checkpoint
    if args.push_to_hub and run.saver.last is not before:
        trainer._push_from_checkpoint(str(target))


def keep_only_the_best(run: Run) -> None:
    """A collective."""
    if saved := run.saver.last:
        keep = [Path(run.trainer.state.best_model_checkpoint).name]
        rotate(saved.folder.parent, 1, keep, run.damaged, saved.domains, run.ranks)


def write_checkpoint(run: Run, draft: Draft) -> None:
    """A collective. Goes through the trainer's methods, so that a subclass's versions of them take part."""
    trainer, folder = run.trainer, str(draft.folder)
    if trainer.hp_search_backend is None and run.trial is None:
        trainer.store_flos()
    trainer.save_model(folder, _internal_call=True)
    if not draft.holds(MODEL):
        model = model_to_save(run.wrapped, draft.ranks)
        save_weights(draft, MODEL, model, run.layouts.of(model, draft.ranks).by_other_means(), run.base)
    if not trainer.args.save_only_model:
        trainer._save_optimizer_and_scheduler(folder)
        trainer._save_scaler(folder)
        trainer._save_rng_state(folder)
    write_trainer_state(run, draft)


def write_model(run: Run, draft: Draft) -> None:
    """`save_model` into a checkpoint. Where the script has a say in the files, an exact copy is kept beside them."""
    if run.overrides("save_model") and not run.model_to_export().backend.sharded:  # It may call this on one rank only.
        save_model.write_model(run, run.model_to_export(), draft.folder, None)
        return
    model = model_to_save(run.wrapped, draft.ranks)
    layout = save_model.layout_of(run, model, draft.ranks)
    if not draft.holds(MODEL):
        save_weights(draft, MODEL, model, layout, run.base)
    if layout.streamable:
        save_model.write_description(run, model, layout, draft)
        draft.ranks.barrier("described")
    else:
        save_model.write_model(run, run.model_to_export(), draft.folder, None)


def write_optimizer_and_scheduler(run: Run, draft: Draft) -> None:
    """A collective."""
    if not draft.holds(OPTIMIZER):
        live = run.optimizer()
        save_optimizer_state(draft, OPTIMIZER, live, added=live.names - (run.first_trained or live.names))
    if draft.ranks.is_main and run.trainer.lr_scheduler is not None:
        draft.write_object(SCHEDULER_NAME, run.trainer.lr_scheduler.state_dict(), "the scheduler's state")


def write_scaler(run: Run, draft: Draft) -> None:
    scaler = getattr(run.trainer.accelerator, "scaler", None)
    if draft.ranks.is_main and scaler is not None:
        draft.write_object(SCALER_NAME, scaler.state_dict(), "the loss scaler's state")


def write_random_state(run: Run, draft: Draft) -> None:
    draft.write_object(rng.file_of(draft.ranks.rank), run.cursor.state_dict(), "the random state")


def write_trainer_state(run: Run, draft: Draft) -> None:
    trainer = run.trainer
    stateful = [
        item for item in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(item, ExportableState)
    ]
    # Made anew, because stock appends the states of two callbacks of one class, and a resume then reads the oldest.
    trainer.state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks  # type: ignore[arg-type]
    if draft.ranks.is_main:
        trainer.state.save_to_json(str(draft.folder / TRAINER_STATE_NAME))
