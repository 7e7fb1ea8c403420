"""Which checkpoints are pruned."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.training import names_in, trained
from trainer_fsdp_fix.checkpoint.lifecycle.retention import Retention


@pytest.mark.training
def test_rotation_leaves_other_files_alone(tmp_path):
    theirs = [".fsdp_safe-staging-notes", "checkpoint-1.tmp", "checkpoint-99", "checkpoint-final"]
    for name in theirs:
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("mine")
    (tmp_path / f".fsdp_safe-staging-{'a' * 16}/checkpoint-7").mkdir(parents=True)
    trained(tmp_path, "fsdp2", save_steps=1, save_total_limit=2)
    assert names_in(tmp_path) == sorted([*theirs, "checkpoint-5", "checkpoint-6"])


@given(st.lists(st.integers(0, 9), unique=True), st.integers(1, 5), st.sets(st.integers(0, 9), max_size=2))
def test_retention_keeps_the_protected_and_the_newest(names, limit, protected):
    old = Retention(limit, protected).expired(names)
    kept = [name for name in names if name not in old]
    assert protected & set(names) <= set(kept)
    assert len(kept) == max(min(limit, len(names)), len(protected & set(names)))
    assert old == [name for name in names if name not in protected][: len(old)]
