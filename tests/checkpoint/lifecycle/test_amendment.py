"""Accepting changes to the files of a checkpoint."""

import pytest
import torch
from torch import nn

from tests.support.faults import DAMAGES
from trainer_fsdp_fix import CheckpointError
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.catalog.sighting import look_at
from trainer_fsdp_fix.checkpoint.lifecycle.amendment import accept_edits, check_edits
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats import manifest

WEIGHTS = "model_state/rank-00000.safetensors"


@pytest.fixture
def folder(tmp_path):
    with CheckpointManager(Ranks()).saving(tmp_path / "checkpoint-1") as pending:
        pending.add([ModelWeights("model", backend_of(nn.Linear(3, 2)))])
        for name in ("config.json", "trainer_state.json"):
            (pending.folder / name).write_text('{"global_step": 1}')
        torch.save({"scale": torch.ones(3)}, pending.folder / "pytorch_model.bin")
    return tmp_path / "checkpoint-1"


def is_damaged(folder):
    return look_at(folder, checksums=True).is_corrupt


@pytest.mark.parametrize("change", [lambda path: path.write_text("{}"), DAMAGES["delete"]], ids=["edit", "delete"])
def test_an_accepted_change_to_a_config_is_no_damage(folder, change):
    before = manifest.read(folder)
    change(folder / "config.json")
    assert is_damaged(folder)
    assert accept_edits(folder).accepted == ["config.json"]
    after = manifest.read(folder)
    assert not is_damaged(folder)
    assert (after.save_id, after.tensors) == (before.save_id, before.tensors)
    assert (before.revision, after.revision) == (0, 1)


@pytest.mark.parametrize("change", DAMAGES.values(), ids=DAMAGES)
def test_a_change_to_tensors_is_never_accepted(folder, change):
    change(folder / WEIGHTS)
    assert accept_edits(folder).accepted == []
    with pytest.raises(CheckpointError, match="a resume needs weight"):
        check_edits(folder, manifest.read(folder), [WEIGHTS])


def test_the_loss_of_the_trainers_state_stays_damage(folder):
    (folder / "trainer_state.json").unlink()
    assert accept_edits(folder).accepted == []
    assert is_damaged(folder)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("trainer_state.json", DAMAGES["truncate"]),
        ("trainer_state.json", lambda path: path.write_text("[]")),
        ("config.json", DAMAGES["truncate"]),
        ("pytorch_model.bin", lambda path: torch.save({"scale": torch.zeros(3)}, path)),
        ("pytorch_model.bin", DAMAGES["delete"]),
    ],
)
def test_what_cannot_have_been_meant_is_refused_by_name(folder, name, change):
    change(folder / name)
    accepted, (objection,) = accept_edits(folder)
    assert (accepted, is_damaged(folder)) == ([], True)
    assert name in objection
