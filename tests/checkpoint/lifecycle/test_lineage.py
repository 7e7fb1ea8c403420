"""A trainer in a folder with a past: earlier runs, rollbacks, backups, wrong clocks and divergence."""

import json
import os
import shutil
import time

import pytest
import torch

from tests.support import models
from tests.support.commands import cli
from tests.support.faults import flip_a_byte
from tests.support.ranks import failure, rank, run
from tests.support.stock import train_stock
from tests.support.training import At, assert_opens, assert_same, best_at, names_in, reference, train, trained

pytestmark = pytest.mark.training


def count(warnings, text):
    return sum(text in warning for warning in warnings)


@pytest.mark.core
def test_the_same_command_again_spares_the_earlier_runs_furthest_until_it_is_passed(tmp_path):
    options = {"save_steps": 2, "save_total_limit": 1, "max_steps": 8}
    first = trained(tmp_path, "fsdp2", stop=4, **options)
    other = options | {"learning_rate": 3e-3}
    again = trained(tmp_path, "fsdp2", stop=2, **other)
    assert [count(result.warnings, "an earlier run (checkpoint-4)") for result in again] == [1, 0]
    assert count(again[0].warnings, f"resume_from_checkpoint='{tmp_path}/checkpoint-4'") == 1
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-4"]

    level = trained(tmp_path, "fsdp2", resume=True, stop=4, **other)
    assert (level[0].first_step, count(level[0].warnings, "came further: checkpoint-4")) == (2, 1)
    own, earlier = names_in(tmp_path)
    assert_opens(tmp_path / own, level[0].logits)
    assert_opens(tmp_path / earlier, first[0].logits)

    resumed = trained(tmp_path, "fsdp2", resume=True, **other)
    assert names_in(tmp_path) == ["checkpoint-8"]
    assert_same(resumed, reference(tmp_path / "whole", "fsdp2", **other), resumed_at=4)


def test_fresh_starts_do_not_pile_up(tmp_path):
    def job():
        for _ in range(4):
            train(tmp_path, "single", max_steps=3)

    run(job, 1)
    assert [name[:20] for name in names_in(tmp_path)] == ["checkpoint-3", "earlier-checkpoint-3"]


def test_an_earlier_run_is_resumed_with_its_own_best_checkpoint(tmp_path):
    options = {"save_total_limit": 1, "max_steps": 5}
    whole = run(lambda: train(tmp_path / "whole", "single", **best_at(2) | options), 1)
    trained(tmp_path / "out", "single", stop=4, **best_at(2) | options)
    trained(tmp_path / "out", "single", stop=2, learning_rate=1.0, **best_at(2) | options)
    resumed = trained(tmp_path / "out", "single", resume=tmp_path / "out/checkpoint-4", **best_at(2) | options)
    assert torch.equal(resumed[0].logits, whole[0].logits)
    assert count(resumed[0].warnings, "checkpoint-4 is not on the line that was trained last") == 1


def test_after_a_rollback_the_newest_is_the_line_that_was_trained_last(tmp_path, tmp_path_factory):
    options = {"max_steps": 12}
    whole = reference(tmp_path, "fsdp2", **options)
    trained(tmp_path, "fsdp2", resume=tmp_path / "checkpoint-6", stop=9, **options)
    rows = json.loads(cli("inspect", tmp_path, "--json"))
    assert [row["line"] for row in rows] == ["trained last"] * 3 + ["other branch"]
    assert (rows[2]["continues"], len({row["run"] for row in rows})) == (rows[1]["save"], 1)
    assert json.loads(cli("export", tmp_path, tmp_path / "model", "--json"))["checkpoint"] == "checkpoint-9"
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    resumed = trained(tmp_path, "fsdp2", resume=True, **options)
    assert_same(resumed, whole, resumed_at=9)
    assert count(resumed[0].warnings, "came further: checkpoint-12") == 1
    flip_a_byte(copy / "checkpoint-9/model.safetensors")
    assert trained(copy, "single", resume=True, **options)[0].first_step == 6


def test_neither_clocks_nor_file_times_decide(tmp_path, monkeypatch):
    options = {"save_steps": 1, "save_total_limit": 2}
    trained(tmp_path, "single", stop=3, **options)
    for path in tmp_path.rglob("*"):
        os.utime(path, (2e9, 2e9))
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() - 3600)
    trained(tmp_path, "single", resume=True, **options)
    assert names_in(tmp_path) == ["checkpoint-5", "checkpoint-6"]


def test_stock_and_ours_take_turns(tmp_path):
    run(lambda: train_stock(tmp_path, "single", max_steps=9, save_steps=3) and None, 1)
    shutil.move(tmp_path / "checkpoint-9", tmp_path / "later")
    assert trained(tmp_path, "single", resume=tmp_path / "checkpoint-3", max_steps=4)[0].first_step == 3
    assert trained(tmp_path, "single", resume=True, max_steps=4)[0].first_step == 4
    shutil.move(tmp_path / "later", tmp_path / "checkpoint-9")
    assert trained(tmp_path, "single", resume=True, max_steps=9)[0].first_step == 9


def test_a_backup_is_put_back_beside_its_own_trash(tmp_path):
    whole = reference(tmp_path, "single")
    shutil.rmtree(tmp_path / "checkpoint-6")
    save_id = json.loads((tmp_path / "checkpoint-3/fsdp_safe.json").read_text())["save_id"]
    shutil.copytree(tmp_path / "checkpoint-3", tmp_path / f".fsdp_safe-trash-{save_id}")
    assert_same(trained(tmp_path, "single", resume=True), whole, resumed_at=3)
    assert names_in(tmp_path) == ["checkpoint-3", "checkpoint-6"]


def test_a_node_that_brings_another_run_is_refused_and_both_runs_stay(disks):
    for order, rate in (((0, 1), 1e-2), ((2, 3), 1.0)):
        run(lambda rate=rate: train(disks.here(), "fsdp2", stop=3, learning_rate=rate), **disks.on(*order))
    before = {path: path.read_bytes() for index in (0, 3) for path in disks[index].rglob("*") if path.is_file()}
    for resume in (lambda: True, lambda: disks.here() / "checkpoint-3"):
        error = failure(lambda resume=resume: train(disks.here(), "fsdp2", resume=resume()), **disks.on(0, 3))
        assert "come from different runs" in error
    assert {path: path.read_bytes() for index in (0, 3) for path in disks[index].rglob("*") if path.is_file()} == before


def test_two_disks_are_lost_one_restart_apart(tmp_path, disks):
    def on(order, **more):
        return run(lambda: train(disks.here(), "fsdp2", save_total_limit=2, **best_at(1), **more), **disks.on(*order))

    on((0, 1), stop=2)
    on((2, 1), resume=True, stop=3)
    last = on((2, 3), resume=True)
    assert last[0].best.endswith("checkpoint-1")
    assert_opens(disks[2] / "checkpoint-1", last[0].logits)
    assert torch.equal(last[0].logits, trained(tmp_path / "one step", "fsdp2", stop=1, **best_at(1))[0].logits)


@pytest.mark.parametrize(("backend", "async_save"), [("fsdp2", True), ("zero2", False)])
def test_the_last_finite_checkpoint_is_kept_and_resumed(tmp_path, backend, async_save):
    def poison(trainer):
        def on_one_rank(_):
            optimizer = getattr(trainer.optimizer.optimizer, "optimizer", trainer.optimizer.optimizer)
            moment = next(iter(optimizer.state.values()))["exp_avg"]
            if rank() == 1:
                getattr(moment, "_local_tensor", moment).view(-1)[0] = torch.nan

        trainer.add_callback(At(4, on_one_rank))

    options = {"save_steps": 1, "save_total_limit": 2, "safe": {"async_save": async_save}}
    diverged = trained(tmp_path / "out", backend, before=poison, max_steps=6, **options)
    assert count(diverged[0].warnings, "has values that are not finite") == 1
    assert names_in(tmp_path / "out") == ["checkpoint-3", "checkpoint-5", "checkpoint-6"]
    report = json.loads(cli("export", tmp_path / "out", tmp_path / "model", "--json"))
    assert (report["checkpoint"], len(report["skipped"])) == ("checkpoint-3", 2)
    resumed = trained(tmp_path / "out", backend, resume=True, **options)
    assert_same(resumed, reference(tmp_path / "whole", backend), resumed_at=3)
    assert count(resumed[0].warnings, "checkpoint-6 has values that are not finite") == 1
    assert_opens(tmp_path / "out/checkpoint-6", resumed[0].logits)


@pytest.mark.parametrize("name", ["scheduler.pt", "rng_state.pth", "trainer_state.json", "optimizer.pt"])
def test_a_cut_file_in_stocks_newest_checkpoint(tmp_path, name):
    (logits,) = run(lambda: models.logits_of(train_stock(tmp_path, "single").model), 1)
    os.truncate(tmp_path / "checkpoint-6" / name, (tmp_path / "checkpoint-6" / name).stat().st_size // 2)
    assert name in cli("verify", tmp_path, status=1)
    assert name in cli("export", tmp_path / "checkpoint-6", tmp_path / "back", "--resumable", status=1)
    (resumed,) = trained(tmp_path, "single", resume=True)
    assert (resumed.first_step, count(resumed.warnings, name)) == (3, 1)
    torch.testing.assert_close(resumed.logits, logits)


def test_a_fresh_start_spares_the_last_good_checkpoint_of_stock_and_its_best(tmp_path):
    options = {"max_steps": 5}
    (logits,) = run(lambda: models.logits_of(train_stock(tmp_path, "single", **best_at(1) | options).model), 1)
    os.truncate(tmp_path / "checkpoint-5/model.safetensors", 100)
    (again,) = trained(tmp_path, "single", stop=2, save_steps=1, save_total_limit=1)
    assert count(again.warnings, f"resume_from_checkpoint='{tmp_path}/checkpoint-4'") == 1
    (resumed,) = trained(tmp_path, "single", resume=tmp_path / "checkpoint-4", **best_at(1) | options)
    assert torch.equal(resumed.logits, logits)


def test_the_best_is_found_after_stock_has_continued_the_run(tmp_path):
    trained(tmp_path / "out", "single", stop=2, **best_at(1))
    cli("export", tmp_path / "out", tmp_path / "back", "--resumable")
    run(lambda: train_stock(tmp_path / "out", "single", resume=tmp_path / "back", **best_at(1)) and None, 1)
    (resumed,) = trained(tmp_path / "out", "single", resume=True, **best_at(1) | {"max_steps": 5})
    assert resumed.first_step == 4
    cli("export", tmp_path / "out", tmp_path / "best", "--best")
    assert_opens(tmp_path / "best", resumed.logits)


def test_a_resume_into_a_used_folder_does_not_take_its_checkpoint_for_the_best(tmp_path):
    trained(tmp_path / "a", "single", stop=3, **best_at(2))
    trained(tmp_path / "b", "single", max_steps=2)
    trained(tmp_path / "b", "single", resume=tmp_path / "a/checkpoint-3", save_total_limit=1, **best_at(2))
    assert names_in(tmp_path / "b") == ["checkpoint-4"]


def test_ranks_whose_folders_differ_resume_from_one_of_them(tmp_path):
    def job(**options):
        options |= {"save_strategy": "no", "given": {"callbacks": [At(step, save) for step in (2, 4)]}}
        return train(tmp_path / f"node-{rank()}", "fsdp2", **options)

    def save(control):
        control.should_save = True

    whole = run(job)
    assert_same(run(lambda: job(resume=tmp_path / "node-0/checkpoint-2")), whole, resumed_at=2)
