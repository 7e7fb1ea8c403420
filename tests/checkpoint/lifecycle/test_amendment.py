"""Accepting changes to the files of a checkpoint."""

import pytest
from torch import nn

from tests.support.faults import DAMAGES
from trainer_fsdp_fix import CheckpointError
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.lifecycle.amendment import accept_edits, check_edits
from trainer_fsdp_fix.checkpoint.lifecycle.catalog import is_damaged, peek
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.distributed.ranks import Ranks

WEIGHTS = "model_state/rank-00000.safetensors"


@pytest.fixture
def folder(tmp_path):
    with CheckpointManager(Ranks()).saving(tmp_path / "checkpoint-1") as pending:
        pending.add([ModelWeights("model", backend_of(nn.Linear(3, 2)))])
        for name in ("config.json", "trainer_state.json"):
            (pending.folder / name).write_text('{"some": "text"}')
    return tmp_path / "checkpoint-1"


@pytest.mark.parametrize("change", DAMAGES.values(), ids=DAMAGES)
def test_an_accepted_change_to_a_config_is_no_damage(folder, change):
    before = peek(folder)
    change(folder / "config.json")
    assert is_damaged(folder, before)
    assert accept_edits(folder) == ["config.json"]
    after = peek(folder)
    assert not is_damaged(folder, after)
    assert (after.save_id, after.tensors) == (before.save_id, before.tensors)
    assert after.created > before.created


@pytest.mark.parametrize("change", DAMAGES.values(), ids=DAMAGES)
def test_a_change_to_tensors_is_never_accepted(folder, change):
    change(folder / WEIGHTS)
    assert accept_edits(folder) == []
    with pytest.raises(CheckpointError, match="a resume needs weight"):
        check_edits(folder, peek(folder), [WEIGHTS])


def test_the_loss_of_the_trainers_state_stays_damage(folder):
    (folder / "trainer_state.json").unlink()
    assert accept_edits(folder) == []
    assert is_damaged(folder, peek(folder))
