"""Finds, loads and keeps the best checkpoint. Every rank must call each function, and all get the same answer."""

from collections.abc import Sequence
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.retention import Retention
from trainer_fsdp_fix.checkpoint.state.module_state import ModuleState
from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.weights.state_items import weights_to_load
from trainer_fsdp_fix.sharding.names import MODEL


def path_after_saving(context: TrainerContext, target: Path) -> str | None:
    """Return what `best_model_checkpoint` should be once `target` is committed."""
    state = context.trainer.state
    is_best = context.ranks.broadcast("is best", state.best_global_step == state.global_step)
    return str(target) if is_best else state.best_model_checkpoint


def find_again(context: TrainerContext, resumed: Path, recorded: str | None) -> None:
    """Set `best_model_checkpoint` after a resume. The `recorded` path is rank 0's, and the run may have moved since."""
    if recorded is None:
        return
    name = Path(recorded).name
    path = _first_on_any_disk([resumed.parent / name, context.output_dir.root / name, Path(recorded)], context)
    if path is None and context.trainer.args.load_best_model_at_end:
        raise NoCheckpointError(
            f"the best checkpoint so far, {recorded}, is on no node, so load_best_model_at_end could not load it. "
            f"Put it beside {resumed.name}, or turn load_best_model_at_end off."
        )
    context.trainer.state.best_model_checkpoint = str(path) if path else None


def load_weights_from(context: TrainerContext, folder: Path, subject: str = "the weights of ") -> bool:
    """Load only the model from a checkpoint. Returns false if a subclass wrote that checkpoint in its own way."""
    checkpoint = context.manager.open_weights(folder, MODEL, subject)
    if not checkpoint.source.holds(MODEL):
        return False
    with checkpoint.loading():
        context.check_layout()
        model = context.model()
        items = [weights_to_load(MODEL, model, context.files_cache), ModuleState(MODEL, model.backend, from_rank=0)]
        context.manager.load(checkpoint, items)
    checkpoint.log_load()
    return True


def delete_all_but_the_best(context: TrainerContext) -> None:
    """Apply `save_total_limit=1` at the end of training. Until then, the last checkpoint is kept too."""
    if best := context.trainer.state.best_model_checkpoint:
        context.manager.prune(Retention(1, protected=[Path(best).name]))


def _first_on_any_disk(candidates: Sequence[Path], context: TrainerContext) -> Path | None:
    seen = context.ranks.gather("best", [path.is_dir() for path in candidates])
    return next((path for index, path in enumerate(candidates) if any(report[index] for report in seen)), None)
