"""Which checkpoints are pruned."""

import pytest

from tests.support.training import names_in, trained


@pytest.mark.training
def test_rotation_leaves_other_files_alone(tmp_path):
    theirs = [".fsdp_safe-staging-notes", "checkpoint-1.tmp", "checkpoint-99", "checkpoint-final"]
    for name in theirs:
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("mine")
    (tmp_path / f".fsdp_safe-staging-{'a' * 16}/checkpoint-7").mkdir(parents=True)
    trained(tmp_path, "fsdp2", save_steps=1, save_total_limit=2)
    assert names_in(tmp_path) == sorted([*theirs, "checkpoint-5", "checkpoint-6"])
