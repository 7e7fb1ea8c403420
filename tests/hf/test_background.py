"""Saves in the background, and frozen weights that are written once."""

import inspect
import os
import sys
import threading
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, TrainerCallback
from transformers.integrations.integration_utils import MLflowCallback, WandbCallback, WandbLogModel

from tests.support import models
from tests.support.faults import assert_all_whole, flip_a_byte
from tests.support.ranks import rank, run
from tests.support.training import At, assert_same, catch_logs, make_trainer, names_in, train, trained
from trainer_fsdp_fix import FSDPSafeTrainer
from trainer_fsdp_fix.checkpoint.state import model_weights
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer import async_policy


def before_each_write(action):
    """Runs `action` in the thread that is about to write a file of tensors."""

    def hook(event, arguments):
        if (
            event == "open"
            and str(arguments[0]).endswith(".safetensors")
            and threading.current_thread() is not threading.main_thread()
        ):
            action()

    sys.addaudithook(hook)


@pytest.mark.core
@pytest.mark.parametrize("backend", ["fsdp2", "zero3"])
def test_steps_during_the_write_do_not_leak_in_and_it_ends_by_itself(tmp_path, backend):
    def job():
        go = threading.Event()
        before_each_write(go.wait)

        def release(_):
            assert not (tmp_path / "checkpoint-3").exists()
            torch.distributed.barrier()
            go.set()
            while not (tmp_path / "checkpoint-3").exists():  # With no further step or save to push it.
                time.sleep(0.01)

        return train(tmp_path, backend, given={"callbacks": [At(5, release)]})

    whole = run(job)
    assert_same(trained(tmp_path, backend, resume=tmp_path / "checkpoint-3"), whole, resumed_at=3)


def test_a_failure_is_raised_on_all_ranks_at_the_same_step(tmp_path):
    def job():
        before_each_write(lambda: 1 / (1 - rank()))
        trainer = make_trainer(tmp_path, "fsdp2", max_steps=900, save_strategy="no")
        trainer.add_callback(At(1, lambda control: setattr(control, "should_save", True)))
        with pytest.raises(RuntimeError, match=r"checkpoint-1: rank 1 on .* ZeroDivisionError"):
            trainer.train()
        return trainer.state.global_step

    first, second = run(job)
    assert first == second < 900


class Reads(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        assert os.path.exists(f"{args.output_dir}/checkpoint-{state.global_step}/fsdp_safe.json")


class Overrides(FSDPSafeTrainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)


@pytest.mark.parametrize(
    ("options", "share", "line"),
    [
        ({}, 0.5, "Saves go on in the background."),
        ({}, 1e-9, "Saves block, because snapshots would take"),
        ({"given": {"callbacks": [Reads()]}, "safe": {"async_save": True}}, 0.5, "Saves block, because Reads.on_save"),
        ({"cls": Overrides}, 0.5, "Saves block, because the script's _save_checkpoint"),
        ({"cls": Overrides, "safe": {"async_save": True}}, 1e-9, "Saves go on in the background."),
    ],
)
def test_the_choice_is_logged_once(tmp_path, monkeypatch, options, share, line):
    monkeypatch.setattr(async_policy, "_MEMORY_SHARE", share)

    def job():
        lines = catch_logs("INFO")
        make_trainer(tmp_path, "single", **options).train()
        return lines

    lines = run(job, 1)[0]
    (choice,) = (text for text in lines if text.startswith("Saves "))
    assert choice.startswith(line)
    assert sum("training waited" in text for text in lines) == 2 * ("background" in line)
    assert_all_whole(tmp_path)


@pytest.mark.core
@pytest.mark.parametrize(
    ("kind", "name", "off", "on"),
    [
        (WandbCallback, "_log_model", WandbLogModel.END, WandbLogModel.CHECKPOINT),
        (MLflowCallback, "_log_artifacts", False, True),
    ],
)
def test_a_tracker_blocks_saves_only_if_it_uploads_them(kind, name, off, on):
    assert f"self.{name}" in inspect.getsource(kind.on_save)
    callback = object.__new__(kind)  # Its constructor needs the tracker's own library.
    callback._auto_end_run = False  # MLflow's destructor reads it.
    assert not compat.uploads_nothing(callback)
    setattr(callback, name, off)
    assert compat.uploads_nothing(callback)
    setattr(callback, name, on)
    assert not compat.uploads_nothing(callback)


def test_the_interpreter_waits_before_it_exits(tmp_path):
    def job():
        leaving = threading.Event()
        before_each_write(lambda: (leaving.wait(), time.sleep(0.5)))
        trainer = make_trainer(tmp_path, "single", max_steps=1, save_strategy="no")
        trainer.train()
        trainer._run.is_planned_save = True
        trainer._save_checkpoint(trainer.model, None)
        assert not (tmp_path / "checkpoint-1").exists()
        leaving.set()
        threading._shutdown()  # What Python does on its way out. A forked rank leaves by `_exit`, which does not.

    run(job, 1)
    assert names_in(tmp_path) == ["checkpoint-1"]


def test_tensorboard_gets_stall_duration_and_size(tmp_path):
    trained(tmp_path, "single", report_to=["tensorboard"])
    (events,) = tmp_path.rglob("events.out.*")
    log = EventAccumulator(str(events)).Reload()
    stall, seconds, size = (
        log.Scalars(f"train/checkpoint_{name}")[-1].value for name in ("stall_seconds", "seconds", "bytes")
    )
    assert 0 < stall < seconds
    on_disk = sum(
        path.stat().st_size for path in (tmp_path / "checkpoint-6").rglob("*.*") if path.name != "fsdp_safe.json"
    )
    assert size == on_disk


def mostly_frozen():
    model = models.llama().requires_grad_(False)
    model.model.layers[1].mlp.requires_grad_(True)
    return model


class TestFrozenWeights:
    FILE = "model-00002-of-00002.safetensors"

    @pytest.fixture(autouse=True)
    def any_size(self, monkeypatch):
        monkeypatch.setattr(model_weights, "MIN_FROZEN", 1)

    def inodes(self, root):
        return [(folder / self.FILE).stat().st_ino for folder in sorted(root.glob("checkpoint-*"))]

    @pytest.mark.parametrize(("backend", "async_save"), [("fsdp1", True), ("zero3", False)])
    def test_are_linked_on_every_node_and_outlive_the_first_checkpoint(self, disks, backend, async_save):
        options = {"model": mostly_frozen, "save_steps": 2, "save_total_limit": 2, "safe": {"async_save": async_save}}
        whole = run(lambda: train(disks.here(), backend, **options), **disks.on(0, 1))
        for index in (0, 1):
            assert names_in(disks[index]) == ["checkpoint-4", "checkpoint-6"]
            assert len(set(self.inodes(disks[index]))) == 1
        torch.testing.assert_close(
            models.logits_of(AutoModelForCausalLM.from_pretrained(disks[0] / "checkpoint-6")), whole[0].logits
        )
        resumed = run(
            lambda: train(disks.here(), backend, resume=disks.here() / "checkpoint-4", **options), **disks.on(0, 1)
        )
        assert_same(resumed, whole, resumed_at=4)

    def test_are_written_again_if_one_rank_changed_them(self, tmp_path):
        def edit(trainer):
            trainer.add_callback(At(5, lambda _: rank() and trainer.model.model.norm.weight.to_local().mul_(2)))

        whole = trained(tmp_path, "fsdp2", model=mostly_frozen, save_steps=2, before=edit)
        first, second, third = self.inodes(tmp_path)
        assert first == second != third
        torch.testing.assert_close(
            models.logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")), whole[0].logits
        )

    def test_damage_is_not_handed_on(self, tmp_path):
        damage = At(5, lambda _: flip_a_byte(tmp_path / "checkpoint-3" / self.FILE))
        trained(tmp_path, "single", model=mostly_frozen, safe={"async_save": False}, given={"callbacks": [damage]})
        (tmp_path / "checkpoint-3").rename(tmp_path / "old")
        assert_all_whole(tmp_path)

    def test_are_copied_where_links_are_not_possible(self, tmp_path):
        def forbid(event, _):
            if event == "os.link":
                raise PermissionError

        trained(tmp_path, "single", model=mostly_frozen, before=lambda _: sys.addaudithook(forbid))
        assert len(set(self.inodes(tmp_path))) == 2
        assert_all_whole(tmp_path)
