"""Subclasses and callbacks keep their files and their behaviour."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from tests.support import models
from tests.support.faults import assert_all_whole
from tests.support.ranks import failure, rank, run
from tests.support.training import (
    At,
    assert_opens,
    assert_same,
    best_at,
    check_exact_resume,
    names_in,
    reference,
    train,
    trained,
)
from trainer_fsdp_fix import CheckpointError, FSDPSafeMixin, FSDPSafeTrainer

pytestmark = pytest.mark.training


class WritesAround(Trainer):
    def _save_checkpoint(self, model, trial):
        name = f"checkpoint-{self.state.global_step}"
        folder = Path(self._get_output_dir(trial), name)
        folder.mkdir(exist_ok=True)
        (folder / f"before-{rank()}.txt").write_text("before")
        super()._save_checkpoint(model, trial)
        if self.args.should_save:
            folder = Path(self.args.output_dir, name)
            (folder / "after.txt").write_text((folder / "config.json").read_text())
            Path(self.args.output_dir, "README.md").write_text(Path(self.args.output_dir).name)


class MixinFirst(FSDPSafeMixin, WritesAround):
    pass


class MixinLast(WritesAround, FSDPSafeMixin):
    pass


@pytest.mark.core
@pytest.mark.parametrize("cls", [MixinFirst, MixinLast])
@pytest.mark.slow_cases("MixinLast")
def test_files_written_around_super_are_part_of_the_checkpoint(tmp_path, cls):
    check_exact_resume(tmp_path, "fsdp2", cls=cls)
    folder = tmp_path / "whole/checkpoint-3"
    assert {"before-0.txt", "before-1.txt", "after.txt"} <= json.loads((folder / "fsdp_safe.json").read_text())[
        "files"
    ].keys()
    assert names_in(tmp_path / "whole") == ["README.md", "checkpoint-3", "checkpoint-6"]
    assert (tmp_path / "whole/README.md").read_text() == "whole"
    assert torch.load(folder / "training_args.bin", weights_only=False).output_dir == str(tmp_path / "whole")


def test_a_subclass_that_fails_leaves_no_checkpoint(tmp_path):
    class Fails(MixinFirst):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            if rank() == 1 and self.state.global_step == 6:
                raise KeyError("projector")

    error = failure(lambda: train(tmp_path, "fsdp1", cls=Fails))
    assert f"rank 1 on {os.uname().nodename}: KeyError: 'projector'" in error
    assert "checkpoint-3 is intact" in error
    assert names_in(tmp_path) == ["README.md", "checkpoint-3"]


@pytest.mark.core
def test_a_copy_of_stocks_method_gets_safe_checkpoints(tmp_path):
    class Copied(FSDPSafeTrainer):
        def _save_checkpoint(self, model, trial):
            Trainer._save_checkpoint(self, model, trial)

    check_exact_resume(tmp_path, "fsdp2", cls=Copied, crash=True, save_total_limit=2, **best_at(2))
    assert names_in(tmp_path / "whole") == ["checkpoint-2", "checkpoint-4"]
    state = json.loads((tmp_path / "whole/checkpoint-4/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(tmp_path / "whole/checkpoint-2")


def test_a_subclass_may_save_nothing_or_only_its_own_files(tmp_path):
    class Projector(FSDPSafeTrainer):
        def _save_checkpoint(self, model, trial):
            if self.state.global_step == 6 and self.args.should_save:
                Path(self._get_output_dir(trial), "checkpoint-6", "projector.bin").write_bytes(b"weights")

    trained(tmp_path, "fsdp2", cls=Projector)
    assert names_in(tmp_path) == ["checkpoint-6"]
    assert names_in(tmp_path / "checkpoint-6") == ["fsdp_safe.json", "projector.bin"]


@pytest.mark.core
@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1", "ddp", "zero3"])
@pytest.mark.slow_cases("fsdp1", "ddp")
def test_an_override_of_save_gets_the_whole_model(tmp_path, backend):
    class OwnSave(FSDPSafeTrainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            torch.save(
                (state_dict or self.model.state_dict())["model.norm.weight"].clone(), Path(output_dir, "norm.pt")
            )

    whole = check_exact_resume(tmp_path, backend, cls=OwnSave)
    folder = tmp_path / "whole/checkpoint-6"
    assert torch.equal(torch.load(folder / "norm.pt"), load_file(folder / "model.safetensors")["model.norm.weight"])
    torch.testing.assert_close(models.logits_of(AutoModelForCausalLM.from_pretrained(folder)), whole[0].logits)
    assert not list(folder.glob(".*"))


def test_an_override_of_save_model_that_runs_on_one_rank(tmp_path):
    class MainOnly(FSDPSafeTrainer):
        def save_model(self, output_dir=None, _internal_call=False):
            if self.is_world_process_zero():
                super().save_model(output_dir, _internal_call)

    whole = check_exact_resume(tmp_path, "ddp", cls=MainOnly)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-6")
    torch.testing.assert_close(models.logits_of(loaded), whole[0].logits)


def test_on_save_sees_the_finished_folder_and_may_edit_it(tmp_path):
    class Edits(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            assert {"fsdp_safe.json", "model.safetensors", "trainer_state.json", "optimizer"} <= set(names_in(folder))
            if state.is_world_process_zero:
                (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
                (folder / "notes.txt").write_text("added")

    check_exact_resume(tmp_path, "fsdp2", given={"callbacks": [Edits()]})


@pytest.mark.parametrize("async_save", [False, True])
def test_files_that_were_there_before_the_save_stay_and_old_weights_go(tmp_path, async_save):
    def write(_):
        (tmp_path / "checkpoint-3/samples").mkdir(parents=True)
        for name in ("samples/model.safetensors", "config.json", "pytorch_model.bin", "optimizer.pt"):
            (tmp_path / "checkpoint-3" / name).write_text("early")

    trained(tmp_path, "single", safe={"async_save": async_save}, given={"callbacks": [At(3, write)]})
    assert (tmp_path / "checkpoint-3/samples/model.safetensors").read_text() == "early"
    assert names_in(tmp_path / "checkpoint-3") == sorted([*names_in(tmp_path / "checkpoint-6"), "samples"])
    assert_all_whole(tmp_path)


@pytest.mark.parametrize("change", [None, "dtype", "weights"])
def test_save_model_into_a_checkpoint_leaves_it_resumable(tmp_path, change):
    folder = tmp_path / "parts/checkpoint-3"

    def job():
        trainers, safe = [], {"export_dtype": "bf16" if change == "dtype" else None}
        logits = train(folder.parent, "fsdp2", stop=3, before=trainers.append, safe=safe).logits
        (trainer,) = trainers
        trainer.model.config.note = "edited"
        if change == "weights":
            trainer.model.model.layers[0].input_layernorm.weight.detach().mul_(2)
        if change is None:
            trainer.save_model(folder)
        else:
            with pytest.raises(CheckpointError, match="write its own version of the model to another folder"):
                trainer.save_model(folder)
        return logits

    assert_opens(folder, run(job)[0])
    assert ("edited" in (folder / "config.json").read_text()) == (change is None)
    assert_same(trained(folder.parent, "fsdp2", resume=True), reference(tmp_path / "whole", "fsdp2"), resumed_at=3)
