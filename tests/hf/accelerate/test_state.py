"""`save_state` and `load_state` in custom accelerate loops."""

import logging
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from accelerate import DataLoaderConfiguration
from accelerate.utils import ProjectConfiguration
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.backends import shape_of
from tests.support.faults import DAMAGES
from tests.support.loops import History, Loop, resumed, through
from tests.support.ranks import failure, launch, node, rank, run
from tests.support.training import assert_opens, catch_logs, names_in
from trainer_fsdp_fix import CheckpointError, FSDPSafeConfig, OptimizerMismatchError, load_state, save_state

pytestmark = pytest.mark.training


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1-flat", "ddp", "single"])
def test_exact_in_a_folder_that_exists_and_is_then_moved(tmp_path, backend):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/notes.txt").write_text("mine")
    whole = run(lambda: through(backend, tmp_path / "saved"), **shape_of(backend))
    (tmp_path / "saved").rename(tmp_path / "moved")
    assert run(lambda: resumed(backend, tmp_path / "moved"), **shape_of(backend)) == whole
    assert (tmp_path / "moved/notes.txt").read_text() == "mine"
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "moved").config.hidden_size == 12


@pytest.mark.parametrize("backend", ["zero2", "zero3"])
def test_deepspeed(tmp_path, backend):
    whole = run(lambda: through(backend, tmp_path, builders=[models.llama]))
    assert run(lambda: resumed(backend, tmp_path, builders=[models.llama])) == whole


def test_a_folder_for_each_node_of_which_one_is_lost(tmp_path):
    whole = run(lambda: through("hybrid", tmp_path / f"node-{node()}"), **shape_of("hybrid"))
    assert names_in(tmp_path) == ["node-0", "node-1"]
    shutil.rmtree(tmp_path / "node-0")
    assert run(lambda: resumed("hybrid", tmp_path / f"node-{node()}"), **shape_of("hybrid")) == whole


def test_another_backend_and_number_of_ranks(tmp_path):
    options = {"builders": [models.llama], "dataloader_config": DataLoaderConfiguration(use_seedable_sampler=True)}
    whole = run(lambda: through("fsdp1", tmp_path, **options))
    torch.testing.assert_close(
        run(lambda: resumed("fsdp2", tmp_path, **options), 3)[0][2], whole[0][2], atol=1e-5, rtol=0
    )


def test_prepared_scheduler_scaler_hooks_and_automatic_names(tmp_path):
    def job(resume):
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=2)
        loop = Loop("fsdp2", [models.llama], project_config=project)
        accelerator, seen = loop.accelerator, []
        scheduler = accelerator.prepare(torch.optim.lr_scheduler.ConstantLR(loop.parts[0][1], total_iters=99))
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0 if resume else 8.0)
        accelerator.register_save_state_pre_hook(lambda _, __, folder: Path(folder, f"hook-{rank()}").write_text("x"))
        accelerator.register_load_state_pre_hook(lambda _, folder: seen.extend(os.listdir(folder)))
        if resume:
            load_state(accelerator)
            assert {"hook-0", "hook-1"} <= set(seen)
        for _ in range(1 if resume else 3):
            scheduler.scheduler.step()
            save_state(accelerator)
        return scheduler.scheduler.last_epoch, accelerator.scaler.get_scale()

    assert run(lambda: job(False)) == [(3, 8)] * 2
    assert run(lambda: job(True)) == [(4, 8)] * 2
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_2", "checkpoint_3"]


def test_other_objects_than_were_saved_are_refused(tmp_path):
    run(lambda: through("fsdp2", tmp_path))
    assert "also holds model_1, optimizer_1" in failure(lambda: resumed("fsdp2", tmp_path, builders=[models.llama]))

    def one_more():
        loop = Loop("fsdp2")
        loop.accelerator.register_for_checkpointing(History())
        load_state(loop.accelerator, tmp_path)

    assert "holds 3 registered objects, and this accelerator has 4" in failure(one_more)


@pytest.mark.parametrize("call", [save_state, load_state])
def test_the_timeout_in_the_environment_counts(tmp_path, monkeypatch, call):
    monkeypatch.setenv("FSDP_SAFE_TIMEOUT", "1")

    def job():
        loop = Loop("ddp", [models.llama])
        return time.sleep(2.5) if rank() else call(loop.accelerator, tmp_path)

    assert "within 1 s" in launch(job, timeout=30)[0].error


def numbered(folder, backend="fsdp2", total_limit=None):
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=total_limit)
    return Loop(backend, [models.llama], project_config=project)


def test_automatic_names_in_a_used_project(tmp_path):
    def job(epochs):
        loop, warnings = numbered(tmp_path, total_limit=1), catch_logs(logging.WARNING)
        for _ in range(epochs):
            loop.epoch()
            save_state(loop.accelerator)
        return models.logits_of(loop.parts[0][0]), sum("an earlier run" in text for text in warnings)

    first, _ = run(lambda: job(2))[0]
    second, warnings = run(lambda: job(1))[0]
    assert (warnings, names_in(tmp_path / "checkpoints")) == (1, ["checkpoint_1", "checkpoint_2"])
    assert_opens(tmp_path / "checkpoints/checkpoint_1", first)
    assert_opens(tmp_path / "checkpoints/checkpoint_2", second)
    run(lambda: job(3))
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_5"]


@pytest.mark.parametrize(("by_stock", "name"), [(False, "model.safetensors"), (True, "random_states_0.pkl")])
def test_automatic_names_pass_over_a_cut_file(tmp_path, by_stock, name):
    def save():
        loop = numbered(tmp_path, "single")
        for _ in range(2):
            loop.epoch()
            loop.accelerator.save_state() if by_stock else save_state(loop.accelerator)
        return loop.outcome()

    def resume():
        loop, warnings = numbered(tmp_path, "single"), catch_logs(logging.WARNING)
        load_state(loop.accelerator)
        assert any(name in text for text in warnings)
        loop.epoch()
        return loop.outcome()

    whole = run(save, 1)
    DAMAGES["truncate"](tmp_path / "checkpoints/checkpoint_1" / name)
    assert run(resume, 1) == whole


def test_a_thinned_checkpoint_does_not_cost_the_optimizer_in_silence(tmp_path):
    def job():
        loop, config = numbered(tmp_path, total_limit=1), FSDPSafeConfig(keep_every=2, keep_resumable=1)
        for _ in range(4):
            loop.epoch()
            save_state(loop.accelerator, safe_config=config)
        with pytest.raises(OptimizerMismatchError, match="keep_resumable"):
            load_state(loop.accelerator, tmp_path / "checkpoints/checkpoint_2")
        fresh = FSDPSafeConfig(allow_fresh_optimizer=True)
        load_state(loop.accelerator, tmp_path / "checkpoints/checkpoint_2", safe_config=fresh)
        return len(loop.history.losses), models.logits_of(loop.parts[0][0])

    steps, logits = run(job)[0]
    assert (steps, names_in(tmp_path / "checkpoints")) == (6, ["checkpoint_0", "checkpoint_2", "checkpoint_3"])
    assert_opens(tmp_path / "checkpoints/checkpoint_2", logits)


def test_values_that_are_not_finite_do_not_replace_the_only_checkpoint(tmp_path):
    def job():
        loop = Loop("single", [models.llama])
        save_state(loop.accelerator, tmp_path)
        logits = models.logits_of(model := loop.parts[0][0])
        model.lm_head.weight.data[0, 0] = torch.inf
        with pytest.raises(CheckpointError, match="not finite"):
            save_state(loop.accelerator, tmp_path)
        return logits

    assert_opens(tmp_path, run(job, 1)[0])
