"""Turns a trainer's settings and its evaluations so far into the `Retention` that says which checkpoints to keep."""

from pathlib import Path

from transformers import TrainingArguments

from trainer_fsdp_fix.checkpoint.catalog.naming import step_of
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.formats import trainer_state
from trainer_fsdp_fix.hf.trainer.context import TrainerContext


def retention_of(context: TrainerContext, *, is_finished: bool = False) -> Retention:
    """Return what to keep at this point of the run."""
    args, state, config = context.trainer.args, context.trainer.state, context.config
    limit, metric = args.save_total_limit, args.metric_for_best_model
    best = Path(state.best_model_checkpoint or "")  # After a resume from another folder, it may be there.
    return Retention(
        limit=int(limit) if limit and limit >= 1 else None,
        keep_every=config.keep_every,
        keep_best=config.keep_best,
        keep_resumable=config.keep_resumable,
        remote_limit=config.remote_limit,
        best=step_of(best.name) if best.parent.resolve() == context.output_dir.root.resolve() else None,
        metric=metric,
        greater_is_better=bool(args.greater_is_better),
        scores=trainer_state.scores(state.log_history, metric) if metric and config.keep_best else {},
        is_finished=is_finished,
    )


def refuse_keep_best_without_metric(config: FSDPSafeConfig, args: TrainingArguments) -> None:
    """Raise if `keep_best` would have nothing to go by, and so would keep nothing."""
    if config.keep_best and (args.metric_for_best_model is None or args.eval_strategy == "no"):
        raise UnsupportedSetupError(
            "keep_best ranks checkpoints by their evaluations. Set metric_for_best_model and eval_strategy, and "
            "evaluate at the steps that are saved."
        )
