"""What a trainer prunes, thins and keeps."""

import json
import shutil

import pytest
import torch

from tests.support.commands import cli
from tests.support.faults import assert_all_whole
from tests.support.ranks import failure, run
from tests.support.training import (
    At,
    CrashAfter,
    assert_opens,
    assert_same,
    best_at,
    names_in,
    reference,
    train,
    trained,
)

pytestmark = pytest.mark.training


def states_in(*folders):
    return {row["step"]: row["state"] for row in json.loads(cli("inspect", *folders, "--json"))}


def test_rotation_leaves_other_files_alone(tmp_path):
    theirs = [".fsdp_safe-staging-notes", "checkpoint-1.tmp", "checkpoint-99", "checkpoint-final"]
    for name in theirs:
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("mine")
    (tmp_path / f".fsdp_safe-staging-{'a' * 16}/checkpoint-7").mkdir(parents=True)
    trained(tmp_path, "fsdp2", save_steps=1, save_total_limit=2)
    assert names_in(tmp_path) == sorted([*theirs, "checkpoint-5", "checkpoint-6"])


@pytest.mark.core
def test_the_three_settings_across_a_resume_on_private_disks(tmp_path, disks):
    def job(**more):
        options = best_at(2) | {"max_steps": 8, "load_best_model_at_end": False, "save_total_limit": 2}
        return train(
            disks.here(), "fsdp2", safe={"keep_every": 5, "keep_best": 2, "keep_resumable": 1}, **options, **more
        )

    stopped = run(lambda: job(stop=5), **disks.on(0, 1))
    resumed = run(lambda: job(resume=True), **disks.on(0, 1))
    assert_opens(disks[0] / "checkpoint-5", stopped[0].logits)
    assert torch.equal(resumed[0].logits, reference(tmp_path / "whole", "fsdp2", max_steps=8)[0].logits)
    rows = json.loads(cli("inspect", disks[0], disks[1], "--json"))
    assert [(row["step"], row["state"], row["kept"]) for row in rows] == [
        (1, "weights only", ["keep_best"]),
        (2, "weights only", ["keep_best", "best"]),
        (5, "weights only", ["keep_every"]),
        (7, "weights only", ["within the limit"]),
        (8, "whole", ["newest"]),
    ]
    for disk in (0, 1):
        assert_all_whole(disks[disk])
        assert [path.parent.name for path in disks[disk].glob("*/optimizer")] == ["checkpoint-8"]


def test_keep_best_without_a_metric_is_refused_before_step_1(tmp_path):
    error = failure(lambda: train(tmp_path, "fsdp2", safe={"keep_best": 2}, given={"callbacks": [CrashAfter(0)]}))
    assert "Set metric_for_best_model" in error


def test_a_callback_that_deletes_older_optimizers(tmp_path):
    def delete(_):
        for path in [*tmp_path.glob("checkpoint-*/optimizer"), *tmp_path.glob("checkpoint-*/rng")]:
            shutil.rmtree(path)

    callbacks = [At(step, delete) for step in range(1, 11)]
    options = {"max_steps": 10, "save_steps": 1, "save_total_limit": 3, "safe": {"async_save": False}}
    trained(tmp_path, "single", given={"callbacks": callbacks}, **options)
    assert len(names_in(tmp_path)) == 3
    assert states_in(tmp_path) == {8: "weights only", 9: "weights only", 10: "whole"}
    assert cli("verify", tmp_path).count("good (weights only)") == 2


def test_resuming_after_the_optimizer_was_deleted(tmp_path):
    whole = reference(tmp_path / "out", "fsdp2")
    shutil.rmtree(tmp_path / "out/checkpoint-6/optimizer")
    error = failure(lambda: train(tmp_path / "out", "fsdp2", resume=tmp_path / "out/checkpoint-6"))
    assert error.startswith("OptimizerMismatchError") and "allow_fresh_optimizer" in error
    fresh = trained(tmp_path / "out", "zero2", resume=True, safe={"allow_fresh_optimizer": True})
    assert fresh[0].first_step == 6
    torch.testing.assert_close(fresh[0].logits, whole[0].logits)
    resumed = trained(tmp_path / "out", "fsdp2", resume=True)
    assert_same(resumed, whole, resumed_at=3)
    assert any("checkpoint-6 has lost its optimizer" in text for text in resumed[0].warnings)


def test_a_read_only_checkpoint_stays_as_it_is(tmp_path):
    options = {"save_steps": 1, "save_total_limit": 1, "safe": {"keep_resumable": 1}}
    trained(tmp_path, "single", stop=3, **options)
    for path in (tmp_path / "checkpoint-3", *(tmp_path / "checkpoint-3").rglob("*")):
        path.chmod(path.stat().st_mode & ~0o222)
    trained(tmp_path, "single", resume=True, **options)
    assert (len(names_in(tmp_path)), states_in(tmp_path)) == (2, {3: "whole", 6: "whole"})
    error = failure(lambda: train(tmp_path, "single", given={"callbacks": [CrashAfter(0)]}, **options), 1)
    assert "checkpoint-3 is read-only" in error
