"""`_save_checkpoint`: what goes into a Trainer's checkpoint, and what happens around it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from transformers import TrainerState
from transformers.trainer import SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from trainer_fsdp_fix.checkpoint.lifecycle.retention import prune
from trainer_fsdp_fix.checkpoint.save.file_index import SavedCheckpoint
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.checkpoint.state.optimizer import save_optimizer_state
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf.trainer import async_policy, best_model, save_model
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.weights.state_items import model_to_save, save_weights
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER
from trainer_fsdp_fix.storage import folders


@contextlib.contextmanager
def checkpointing(context: TrainerContext) -> Iterator[None]:
    """A collective. The block writes into staging; the result is committed, old ones are pruned, and it is pushed."""
    trainer, args, root = context.trainer, context.trainer.args, context.root
    target = root / f"checkpoint-{trainer.state.global_step}"
    if not context.layout_is_checked:  # The script saves by itself, in a run that was not expected to.
        context.check_layout(with_optimizer=False)
    before, connection = context.saver.last, async_policy.connection(context)

    def tidy(saved: SavedCheckpoint, ranks: Ranks) -> None:
        context.damaged.discard(target.name)
        keep = [target.name, Path(best_path or target).name]
        prune(root, args.save_total_limit, keep, context.damaged, saved.topology, ranks)

    with context.saver.checkpoint(
        target, model_everywhere=args.save_on_each_node, background=connection, then=tidy
    ) as draft:
        existed = target.exists()
        trainer.state.best_model_checkpoint = best_path = best_model.path_after_saving(context, target)
        draft.info.update(step=trainer.state.global_step, global_batch=trainer.get_total_train_batch_size(args))
        context.draft = draft
        try:
            with (
                context.redirect.into(draft, root)
                if context.overrides("_save_checkpoint")
                else contextlib.nullcontext()
            ):
                yield
        finally:
            context.draft = None
        draft.ranks.barrier("trainer done")
        if (
            draft.topology.is_first_on_disk and not existed and target.is_dir()
        ):  # The script worked the path out by itself.
            folders.merge(target, draft.folder)
            folders.remove(target)
        if context.redirect.names_mirror(trainer.state.best_model_checkpoint):
            trainer.state.best_model_checkpoint = best_path
            write_trainer_state(context, draft)
        best_path = trainer.state.best_model_checkpoint
    if args.push_to_hub and context.saver.last is not before:
        trainer._push_from_checkpoint(str(target))


def keep_only_the_best(context: TrainerContext) -> None:
    """A collective."""
    if saved := context.saver.last:
        keep = [Path(context.trainer.state.best_model_checkpoint).name]
        prune(saved.folder.parent, 1, keep, context.damaged, saved.topology, context.ranks)


def write_checkpoint(context: TrainerContext, draft: Draft) -> None:
    """A collective. Goes through the trainer's methods, so that a subclass's versions of them take part."""
    trainer, folder = context.trainer, str(draft.folder)
    if trainer.hp_search_backend is None and context.trial is None:
        trainer.store_flos()
    trainer.save_model(folder, _internal_call=True)
    if not draft.holds(MODEL):
        model = model_to_save(context.wrapped, draft.ranks)
        save_weights(draft, MODEL, model, context.files_cache.of(model, draft.ranks).by_other_means(), context.base)
    if not trainer.args.save_only_model:
        trainer._save_optimizer_and_scheduler(folder)
        trainer._save_scaler(folder)
        trainer._save_rng_state(folder)
    write_trainer_state(context, draft)


def write_model(context: TrainerContext, draft: Draft) -> None:
    """`save_model` into a checkpoint. Where the script has a say in the files, an exact copy is kept beside them."""
    if (
        context.overrides("save_model") and not context.model_to_export().backend.sharded
    ):  # It may call this on one rank only.
        save_model.write_model(context, context.model_to_export(), draft.folder, None)
        return
    model = model_to_save(context.wrapped, draft.ranks)
    model_files = save_model.model_files_of(context, model, draft.ranks)
    if not draft.holds(MODEL):
        save_weights(draft, MODEL, model, model_files, context.base)
    if model_files.streamable:
        save_model.write_description(context, model, model_files, draft)
        draft.ranks.barrier("described")
    else:
        save_model.write_model(context, context.model_to_export(), draft.folder, None)


def write_optimizer_and_scheduler(context: TrainerContext, draft: Draft) -> None:
    """A collective."""
    if not draft.holds(OPTIMIZER):
        live = context.optimizer()
        save_optimizer_state(draft, OPTIMIZER, live, added=live.names - (context.first_trained or live.names))
    if draft.ranks.is_main and context.trainer.lr_scheduler is not None:
        draft.write_object(SCHEDULER_NAME, context.trainer.lr_scheduler.state_dict(), "the scheduler's state")


def write_scaler(context: TrainerContext, draft: Draft) -> None:
    scaler = getattr(context.trainer.accelerator, "scaler", None)
    if draft.ranks.is_main and scaler is not None:
        draft.write_object(SCALER_NAME, scaler.state_dict(), "the loss scaler's state")


def write_random_state(context: TrainerContext, draft: Draft) -> None:
    draft.write_object(rng.file_of(draft.ranks.rank), context.data_position.state_dict(), "the random state")


def write_trainer_state(context: TrainerContext, draft: Draft) -> None:
    trainer = context.trainer
    stateful = [
        item for item in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(item, ExportableState)
    ]
    # Made anew, because stock appends the states of two callbacks of one class, and a resume then reads the oldest.
    trainer.state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks  # type: ignore[arg-type]
    if draft.ranks.is_main:
        trainer.state.save_to_json(str(draft.folder / TRAINER_STATE_NAME))
