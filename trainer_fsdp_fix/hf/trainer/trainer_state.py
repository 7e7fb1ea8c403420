"""Copies and writes a `TrainerState`."""

import copy

from transformers import TrainerState

from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.formats.filenames import TRAINER_STATE
from trainer_fsdp_fix.storage.activity import working_on


def copy_of_state(state: TrainerState) -> TrainerState:
    """Return a copy that training will not change."""
    log = [dict(entry) for entry in state.log_history]  # `deepcopy` is slow on a long log.
    return copy.deepcopy(state, {id(state.log_history): log})


def write_trainer_state(state: TrainerState, pending: PendingSave) -> None:
    """Write `trainer_state.json` on rank 0."""
    if pending.ranks.is_main:
        with working_on("writing", pending.folder / TRAINER_STATE):
            state.save_to_json(str(pending.folder / TRAINER_STATE))
