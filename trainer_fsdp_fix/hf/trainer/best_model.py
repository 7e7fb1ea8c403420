"""Finds and loads the best checkpoint. Every rank must call each function, and all get the same answer."""

import os
from collections.abc import Sequence
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry
from trainer_fsdp_fix.checkpoint.catalog.naming import step_of
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint
from trainer_fsdp_fix.checkpoint.state.module_state import ModuleState
from trainer_fsdp_fix.errors import NoCheckpointError, UnreadableCheckpointError
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.remote import Remote
from trainer_fsdp_fix.hf.weights.state_items import weights_to_load
from trainer_fsdp_fix.sharding.names import MODEL


def path_after_saving(context: TrainerContext, target: Path) -> str | None:
    """Return what `best_model_checkpoint` should be once `target` is committed."""
    state = context.trainer.state
    is_best = context.ranks.broadcast("is best", state.best_global_step == state.global_step)
    return str(target) if is_best else state.best_model_checkpoint


def find_again(context: TrainerContext, resumed: OpenCheckpoint, recorded: str | None, remote: Remote) -> None:
    """Set `best_model_checkpoint` after a resume. The `recorded` path is rank 0's, and the run may have moved since."""
    if recorded is None:
        return
    roots = [resumed.folder.parent, context.output_dir.root, Path(recorded).parent]
    name = Path(recorded).name
    if (step := step_of(name)) is None:  # A subclass has named it.
        path = _first_on_any_disk([root / name for root in roots], context)
    else:
        path = next(filter(None, (_find_in_same_run(context, root, step, resumed.entry) for root in roots)), None)
        if resumed.entry:
            path = remote.find_best(resumed, step, path)
    if path is None and context.trainer.args.load_best_model_at_end:
        raise NoCheckpointError(
            f"the best checkpoint so far, {recorded}, is on no node, or another run has saved over it, so "
            f"load_best_model_at_end could not load it. Put it beside {resumed.folder.name}, or turn "
            "load_best_model_at_end off."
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


def _find_in_same_run(context: TrainerContext, root: Path, step: int, resumed: Entry | None) -> Path | None:
    """Return the checkpoint of a step in `root`, unless it is known to be of another run or branch than `resumed`."""
    try:
        history = context.manager.folders.history(root)
    except UnreadableCheckpointError:  # A folder may be usable, although it cannot be listed.
        return _first_on_any_disk([root / f"checkpoint-{step}"], context)
    # Stock Trainer may have continued from one of our checkpoints.
    origins = [resumed, history.tip] if resumed and history.tip and history.tip.was_continued_by(resumed) else [resumed]
    for entry in history.entries:
        is_related = entry.lineage is None or any(origin is None or origin.continues(entry) for origin in origins)
        if entry.number == step and is_related:
            return root / entry.name
    return None


def _first_on_any_disk(candidates: Sequence[Path], context: TrainerContext) -> Path | None:
    seen = context.ranks.gather("best", [os.path.isdir(path) for path in candidates])
    return next((path for index, path in enumerate(candidates) if any(report[index] for report in seen)), None)
