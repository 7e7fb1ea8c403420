"""Saving where something has been saved before, or while something else is going on there."""

import contextlib
import errno
import json
import shutil
import signal
import threading
import time

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, TrainerCallback

from tests.support import models
from tests.support.commands import cli
from tests.support.faults import DAMAGES, assert_all_whole, fail_to_open
from tests.support.loops import Loop
from tests.support.ranks import failure, launch, node, rank, run
from tests.support.training import (
    At,
    CrashAfter,
    CrashError,
    assert_opens,
    assert_same,
    make_trainer,
    names_in,
    reference,
    result_of,
    train,
    trained,
)
from trainer_fsdp_fix import CheckpointError, FSDPSafeConfig, FSDPSafeTrainer, save_state
from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode, TempDir
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.checkpoint.save import pending
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.hf.trainer import save_model
from trainer_fsdp_fix.hf.weights import hub_files
from trainer_fsdp_fix.storage.folders import Purpose

pytestmark = pytest.mark.training


def loop_saves(folder, **options):
    loop = Loop("fsdp2", [models.llama])
    loop.epoch()
    save_state(loop.accelerator, folder, **options)
    return models.logits_of(loop.parts[0][0])


def test_save_state_over_a_model_in_another_number_of_files(tmp_path, monkeypatch):
    models.llama().save_pretrained(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.setattr(hub_files, "MAX_FILE_SIZE", 4000)
    assert_opens(tmp_path, run(lambda: loop_saves(tmp_path))[0])
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_node_that_gets_no_weights_keeps_no_old_ones(tmp_path):
    models.llama().save_pretrained(tmp_path / "node-1")
    logits = run(lambda: loop_saves(tmp_path / f"node-{node()}", safe_config=FSDPSafeConfig(copies=1)), nodes=2)[0]
    assert_opens(tmp_path / "node-0", logits)
    assert not (tmp_path / "node-1/model.safetensors").exists()


def test_a_lora_run_and_a_full_run_in_turn_in_one_folder(tmp_path):
    def job(**options):
        trainer = make_trainer(tmp_path, "fsdp2", max_steps=3, **options)
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return result_of(trainer, "fsdp2").logits

    run(lambda: job(model=models.lora, given={"processing_class": models.tokenizer()}))
    (tmp_path / "checkpoint-3/notes.txt").write_text("mine")
    logits = run(job)[0]
    for name in ("checkpoint-3", "final"):
        assert_opens(tmp_path / name, logits)
    assert not [name for name in names_in(tmp_path / "checkpoint-3") if name.startswith(("adapter", "token"))]
    assert {"adapter_config.json.old", "adapter_model.safetensors"} <= set(names_in(tmp_path / "final"))
    run(lambda: job(model=models.lora))
    assert {"config.json", "model.safetensors"}.isdisjoint(names_in(tmp_path / "checkpoint-3"))
    assert (tmp_path / "checkpoint-3/notes.txt").read_text() == "mine"
    assert peft.PeftConfig.from_pretrained(tmp_path / "checkpoint-3").r == 3


class OwnSave(FSDPSafeTrainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, {name: tensor.clone() for name, tensor in state_dict.items()})


class OwnPickle(FSDPSafeTrainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.config.save_pretrained(output_dir)
        torch.save(state_dict, f"{output_dir}/pytorch_model.bin")


def test_a_scripts_own_save_over_a_model_and_an_adapter(tmp_path):
    def job():
        models.llama().save_pretrained(tmp_path / "final")
        models.lora(init_lora_weights=False).save_pretrained(tmp_path / "final")
        trainer = make_trainer(tmp_path, "fsdp2", cls=OwnPickle, max_steps=2, save_strategy="no")
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return result_of(trainer, "fsdp2").logits

    assert_opens(tmp_path / "final", run(job)[0])
    assert {"adapter_config.json.old", "model.safetensors.old"} <= set(names_in(tmp_path / "final"))


def test_a_merged_model_is_not_saved_into_its_adapters_checkpoint(tmp_path):
    def job():
        trainer = make_trainer(tmp_path, "single", model=models.lora, max_steps=3)
        trainer.train()
        trainer.model = trainer.model.merge_and_unload()
        trainer.save_model(tmp_path / "checkpoint-3")

    assert "Save the model to another folder" in failure(job, 1)
    assert_all_whole(tmp_path)


@pytest.mark.parametrize("cls", [FSDPSafeTrainer, OwnSave])
def test_save_model_into_an_earlier_checkpoint(tmp_path, cls):
    def job():
        trainer = make_trainer(tmp_path, "fsdp2", cls=cls)
        trainer.train()
        if cls is OwnSave:  # The weights that a resume reads lie beside the files that `_save` writes.
            trainer.save_model(tmp_path / "checkpoint-3")
        else:
            with pytest.raises(CheckpointError, match="write its own version of the model to another folder"):
                trainer.save_model(tmp_path / "checkpoint-3")
        return result_of(trainer, "fsdp2")

    whole = run(job)
    assert_all_whole(tmp_path)
    assert_same(trained(tmp_path / "new", "fsdp2", cls=cls, resume=tmp_path / "checkpoint-3"), whole, resumed_at=3)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_callback_may_rewrite_the_weights_but_not_change_them(tmp_path, factor):
    class Rewrites(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            path = tmp_path / "checkpoint-3/model.safetensors"
            save_file({name: factor * tensor for name, tensor in load_file(path).items()}, path, {"by": "me"})

    def job():
        return train(tmp_path, "single", stop=3, given={"callbacks": [Rewrites()]})

    if factor == 1:
        assert_opens(tmp_path / "checkpoint-3", run(job, 1)[0].logits)
        assert_all_whole(tmp_path)
    else:
        assert "a resume needs model.embed_tokens.weight" in failure(job, 1)


def test_two_trainers_in_turn_wait_for_their_own_save_model(tmp_path, monkeypatch):
    write_model = save_model.write_model
    monkeypatch.setattr(save_model, "write_model", lambda *args: (time.sleep(0.5), write_model(*args)))

    def job():
        found = []
        for name in ("first", "second"):
            trainer = make_trainer(tmp_path / name, "ddp", max_steps=1, save_strategy="no")
            trainer.train()
            if name == "first" and rank() == 0:
                trainer.save_model(tmp_path / "extra")
            trainer.save_model()
            found.append((tmp_path / name / "model.safetensors").exists())
        return found

    assert [found[1] for found in run(job)] == [True, True]


def after_the_weights(monkeypatch, step, action):
    """Call `action(temp_dir)` in the save of one step, just after the model's file is written."""
    write_files = pending.write_files

    def write(plan, shards, folder, ranks):
        digests = write_files(plan, shards, folder, ranks)
        if folder.name == f"checkpoint-{step}" and "model.safetensors" in digests:
            action(folder)
        return digests

    monkeypatch.setattr(pending, "write_files", write)


@pytest.mark.parametrize("new_trainer", [False, True])
def test_train_again_after_ctrl_c_twice_in_a_slow_save(tmp_path, monkeypatch, new_trainer):
    def interrupt_twice(_):
        for _ in range(2):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.7)

    after_the_weights(monkeypatch, 6, interrupt_twice)

    def job():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        options = {"save_total_limit": 1, "max_steps": 8, "safe": {"async_save": True}}
        trainer = make_trainer(tmp_path, "single", given={"callbacks": [At(7, lambda _: time.sleep(20))]}, **options)
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        trainer.remove_callback(At)
        trainer = make_trainer(tmp_path, "single", **options) if new_trainer else trainer
        trainer.add_callback(CrashAfter(6))
        with pytest.raises(CrashError):
            trainer.train(True)
        return trainer.state.global_step

    assert run(job, 1) == [6]
    assert names_in(tmp_path) == ["checkpoint-6"]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6").config.hidden_size == 12


def take_over(root):
    with CheckpointManager(Ranks()).folders.owning(root):
        pass


@pytest.mark.parametrize(
    ("action", "async_save"),
    [
        (lambda temp_dir: DAMAGES["truncate"](temp_dir / "model.safetensors"), False),
        (lambda temp_dir: DAMAGES["delete"](temp_dir / "config.json"), True),
        (lambda temp_dir: DAMAGES["truncate"](temp_dir / "trainer_state.json"), True),
    ],
)
def test_a_save_that_has_lost_a_file_is_not_committed(tmp_path, monkeypatch, action, async_save):
    after_the_weights(monkeypatch, 6, action)
    error = failure(lambda: train(tmp_path, "single", save_total_limit=1, safe={"async_save": async_save}), 1)
    assert "CheckpointError: could not write checkpoint-6" in error
    assert "checkpoint-3 is intact" in error
    assert names_in(tmp_path) == ["checkpoint-3"]
    assert_all_whole(tmp_path)


def test_a_file_that_goes_during_the_commit(tmp_path, monkeypatch):
    write = manifest.write

    def write_and_lose(record, folder):
        if folder.name == "checkpoint-6":
            shutil.rmtree(folder)
        write(record, folder)

    monkeypatch.setattr(manifest, "write", write_and_lose)
    assert "is gone" in failure(lambda: train(tmp_path, "fsdp2", save_total_limit=1))
    assert names_in(tmp_path) == ["checkpoint-3"]


def test_a_newer_format_is_left_alone_and_named(tmp_path):
    reference(tmp_path, "single", stop=3)
    newer = (tmp_path / "checkpoint-3").rename(tmp_path / "checkpoint-5")
    (newer / "fsdp_safe.json").write_text(json.dumps({"format": manifest.FORMAT + 1}))
    staged = shutil.copytree(newer, tmp_path / f".fsdp_safe-staging-{'a' * 16}/checkpoint-7")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    trained(tmp_path, "single", save_total_limit=1)
    assert names_in(tmp_path) == [staged.parent.name, "checkpoint-5", "checkpoint-6"]
    texts = [
        failure(lambda: train(tmp_path, "single", resume=newer), 1),
        failure(lambda: train(tmp_path, "single", save_steps=5, given={"callbacks": [CrashAfter(0)]}), 1),
        failure(lambda: make_trainer(tmp_path, "single").save_model(newer), 1),
        failure(lambda: save_state(Loop("single", [models.llama]).accelerator, newer), 1),
        cli("inspect", newer, status=2),
        cli("verify", newer, status=2),
        cli("export", newer, tmp_path / "out", status=2),
    ]
    for text in texts:
        assert "newer" in text.replace(str(tmp_path), "")
        assert "damaged" not in text.lower()
    assert {path: path.read_bytes() for path in before} == before
    assert torch.load(newer / "scheduler.pt")["last_epoch"] == 3


def test_a_read_error_does_not_cost_a_save_that_waits_for_its_name(tmp_path):
    logits = reference(tmp_path, "single", stop=3)[0].logits
    target = tmp_path / "checkpoint-3"
    temp_dir = TempDir(target, Mode.REPLACE, Purpose.SAVE, manifest.read(target).save_id).path
    temp_dir.parent.mkdir()
    weights = target.rename(temp_dir) / "model.safetensors"
    kept = weights.rename(tmp_path / "kept")
    weights.symlink_to(weights.name)  # Reading it fails, but not with "no such file".
    with pytest.raises(CheckpointError, match="symbolic links"):
        take_over(tmp_path)
    kept.replace(next(tmp_path.glob(".*/checkpoint-3")) / weights.name)
    take_over(tmp_path)
    assert_opens(target, logits)


@pytest.mark.parametrize(("reopens", "is_used"), [(False, False), (True, False), (False, True)])
def test_lines_that_a_callback_streams_into_a_checkpoint_survive_its_commit(tmp_path, monkeypatch, reopens, is_used):
    log, go = tmp_path / "checkpoint-3/samples.txt", threading.Event()
    if is_used:
        reference(tmp_path, "single")
    after_the_weights(monkeypatch, 3, lambda _: go.wait())

    def stream(trainer):
        log.parent.mkdir(exist_ok=True)
        with log.open("a", buffering=1) as kept_open:
            for line in range(20):
                with log.open("a") if reopens else contextlib.nullcontext(kept_open) as file:
                    print(line, file=file)
                go.set()
                if line == 15:
                    trainer._fsdp_safe.context.manager.background.wait_locally()
                time.sleep(0.002)

    def before(trainer):
        trainer.add_callback(At(4, lambda _: stream(trainer)))

    trained(tmp_path, "single", before=before, stop=4, safe={"async_save": True})
    assert log.read_text().split() == [str(line) for line in range(20)]
    assert_all_whole(tmp_path)


@pytest.mark.parametrize("then", ["copies", "raises"])
def test_what_one_callback_edits_is_whole_for_the_next(tmp_path, then):
    out = tmp_path / "out"

    class Edits(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if rank() == 0:
                (out / "checkpoint-3/config.json").write_text((out / "checkpoint-3/config.json").read_text() + "\n")

    class Next(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if then == "raises":
                raise CrashError
            if rank() == 0:
                shutil.copytree(out / "checkpoint-3", tmp_path / "copy")

    trained(out, "fsdp2", stop=3, given={"callbacks": [Edits(), Next()]})
    resumed = trained(out, "fsdp2", resume=tmp_path / "copy" if then == "copies" else True)
    assert_same(resumed, reference(tmp_path / "whole", "fsdp2"), resumed_at=3)


@pytest.mark.parametrize("times", [1, None], ids=["once", "for good"])
def test_a_read_error_on_a_manifest_in_recovery(tmp_path, times):
    logits = reference(tmp_path, "single", stop=3)[0].logits
    target = tmp_path / "checkpoint-3"
    temp_dir = TempDir(target, Mode.REPLACE, Purpose.SAVE, manifest.read(target).save_id).path
    temp_dir.parent.mkdir()
    target.rename(temp_dir)
    (outcome,) = launch(lambda: (fail_to_open("fsdp_safe.json", errno.ESTALE, times), take_over(tmp_path)), 1)
    assert outcome.error is None if times else outcome.error.startswith("UnreadableCheckpointError")
    take_over(tmp_path)
    assert_opens(target, logits)
