"""The best checkpoint: where it is, and loading it. Each is one decision for all ranks."""

import time
from collections.abc import Sequence
from pathlib import Path

from trainer_fsdp_fix.checkpoint.load import migration, opening
from trainer_fsdp_fix.checkpoint.state.model_weights import load_weights
from trainer_fsdp_fix.checkpoint.state.module_state import load_own_state
from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.weights.external_names import required_weights
from trainer_fsdp_fix.sharding.names import MODEL


def path_after_saving(context: TrainerContext, target: Path) -> str | None:
    """A collective: what `best_model_checkpoint` should be once `target` is committed."""
    state = context.trainer.state
    is_best = context.ranks.broadcast("is best", state.best_global_step == state.global_step)
    return str(target) if is_best else state.best_model_checkpoint  # type: ignore[no-any-return]


def find_again(context: TrainerContext, resumed: Path, recorded: str | None) -> None:
    """A collective. The path in a resumed state is rank 0's, from before the folder may have been moved."""
    state = context.trainer.state
    if recorded is None:
        return
    name = Path(recorded).name
    path = _first_seen([resumed.parent / name, context.root / name, Path(recorded)], context)
    if path is None and context.trainer.args.load_best_model_at_end:
        raise NoCheckpointError(
            f"the best checkpoint so far, {recorded}, is on no node, so load_best_model_at_end could not load it. "
            f"Put it beside {resumed.name}, or turn load_best_model_at_end off."
        )
    state.best_model_checkpoint = path and str(path)


def load_weights_from(context: TrainerContext, folder: Path, what: str = "the weights of ") -> bool:
    """A collective. False if a subclass wrote that checkpoint in its own way."""
    ranks = context.ranks
    context.saver.wait()
    checkpoint = opening.open_checkpoint(folder, ranks, copy_count=None, item=MODEL)
    if not checkpoint.holds(MODEL):
        return False
    began = time.perf_counter()
    with ranks.together(f"load {what}{checkpoint.folder.name}"):
        if not context.layout_is_checked:
            context.check_layout(with_optimizer=False)
        model = context.model()
        migration.migrate(checkpoint, {MODEL: model.backend})
        load_weights(checkpoint, MODEL, model.backend, required_weights(checkpoint, MODEL, model, context.files_cache))
        load_own_state(checkpoint, MODEL, model.backend, rank=0)
    checkpoint.seconds += time.perf_counter() - began
    checkpoint.log_load(what)
    return True


def _first_seen(candidates: Sequence[Path], context: TrainerContext) -> Path | None:
    seen = context.ranks.gather("best", [path.is_dir() for path in candidates])
    return next((path for index, path in enumerate(candidates) if any(report[index] for report in seen)), None)
