"""Small stand-ins for what training tools do to `Trainer`. The real tools are in tests/tools."""

import json
import logging
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import accelerate.utils
import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Trainer

from tests.support import models
from tests.support.commands import cli
from tests.support.faults import assert_all_whole
from tests.support.ranks import failure, launch, rank, run
from tests.support.training import (
    CrashError,
    assert_opens,
    assert_same,
    best_at,
    catch_logs,
    check_exact_resume,
    make_trainer,
    names_in,
    reference,
    result_of,
    train,
    trained,
)
from trainer_fsdp_fix import DamagedCheckpointError, FSDPSafeMixin, FSDPSafeTrainer, install

pytestmark = pytest.mark.training


class ThroughSuper(FSDPSafeTrainer):
    def _save(self, output_dir=None, state_dict=None):
        if state_dict is None:
            state_dict = self.model.state_dict()
        super()._save(output_dir, state_dict)
        Path(output_dir, "note.txt").write_text("mine")


class ThroughTheModel(FSDPSafeTrainer):
    """As Axolotl's."""

    def _save(self, output_dir=None, state_dict=None):
        os.makedirs(output_dir, exist_ok=True)
        self.model.save_pretrained(output_dir, state_dict=state_dict, is_main_process=self.accelerator.is_main_process)
        with open(os.path.join(output_dir, "note.txt"), "w") as file:
            file.write("mine")


def with_dropout():
    return models.llama(dropout=0.2)


@pytest.mark.core
@pytest.mark.parametrize(
    ("backend", "cls", "model"),
    [
        ("fsdp2", ThroughTheModel, models.llama),
        ("ddp", ThroughSuper, models.llama),
        ("fsdp1", ThroughTheModel, models.lora),
    ],
)
@pytest.mark.slow_cases("fsdp1-ThroughTheModel-lora")
def test_a_save_that_passes_the_weights_on_stores_them_once_in_the_background(tmp_path, backend, cls, model):
    def job():
        lines = catch_logs(logging.INFO)
        return train(tmp_path / "own", backend, cls=cls, model=model), lines

    (result, lines), _ = run(job)
    assert sum("training waited" in line for line in lines) == 2
    folder, plain = tmp_path / "own/checkpoint-6", tmp_path / "plain/checkpoint-6"
    whole = reference(plain.parent, backend, **({} if model is models.llama else {"model": model}))
    assert set(names_in(folder)) - set(names_in(plain)) == {"note.txt"}
    if model is models.llama:
        assert_opens(folder, result.logits)
    else:
        assert (folder / "adapter_model.safetensors").read_bytes() == (plain / "adapter_model.safetensors").read_bytes()
        assert peft.PeftConfig.from_pretrained(folder).r == 3
    resumed = trained(tmp_path / "new", backend, cls=cls, model=model, resume=tmp_path / "own/checkpoint-3")
    assert_same(resumed, whole, resumed_at=3)


class Doubles(FSDPSafeTrainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, {name: 2 * tensor for name, tensor in state_dict.items()})


class PicklesOne(FSDPSafeTrainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir, "more").mkdir()
        torch.save(state_dict["model.norm.weight"], Path(output_dir, "more/norm.pt"))


class LeavesOneOut(FSDPSafeTrainer):
    def _save(self, output_dir=None, state_dict=None):
        del state_dict["model.norm.weight"]
        super()._save(output_dir, state_dict)


class ListsTheFolder(FSDPSafeTrainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir, "list.txt").write_text(str(os.listdir(output_dir)))


def test_a_save_that_does_more_gets_the_real_weights(tmp_path):
    def job():
        for cls in (Doubles, PicklesOne, LeavesOneOut, ListsTheFolder):
            train(tmp_path / cls.__name__, "fsdp2", cls=cls, stop=3)

    run(job)
    whole = reference(tmp_path / "plain", "fsdp2")
    norm = load_file(tmp_path / "plain/checkpoint-3/model.safetensors")["model.norm.weight"]
    assert torch.equal(load_file(tmp_path / "Doubles/checkpoint-3/model.safetensors")["model.norm.weight"], 2 * norm)
    assert torch.equal(torch.load(tmp_path / "PicklesOne/checkpoint-3/more/norm.pt"), norm)
    assert "model.norm.weight" not in load_file(tmp_path / "LeavesOneOut/checkpoint-3/model.safetensors")
    assert "model.safetensors" in (tmp_path / "ListsTheFolder/checkpoint-3/list.txt").read_text()
    assert_same(trained(tmp_path / "Doubles", "fsdp2", cls=Doubles, resume=True), whole, resumed_at=3)


def with_card():
    model = models.llama()
    model.card = SimpleNamespace(model=model)
    return model


class WritesACard(FSDPSafeTrainer):
    """As sentence-transformers', whose model card runs the model that it was made for."""

    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir)
        torch.save(models.logits_of(self.model.card.model), Path(output_dir, "card.pt"))


class RunsItsOwnReference(FSDPSafeTrainer):
    def compute_loss(self, model, *args, **kwargs):
        self.loss = SimpleNamespace(model=model)
        return super().compute_loss(model, *args, **kwargs)

    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir, state_dict=self.loss.model.state_dict())
        torch.save(models.logits_of(self.loss.model), Path(output_dir, "card.pt"))


@pytest.mark.parametrize(
    ("backend", "cls"), [("fsdp2", WritesACard), ("zero3", WritesACard), ("fsdp1", RunsItsOwnReference)]
)
@pytest.mark.slow_cases("zero3-WritesACard")
def test_a_save_may_run_the_live_model_on_one_rank(tmp_path, backend, cls):
    results = run(lambda: train(tmp_path / "own", backend, cls=cls, model=with_card), timeout=40)
    assert_same(results, reference(tmp_path / "plain", backend), resumed_at=0)
    assert_opens(tmp_path / "own/checkpoint-6", results[0].logits)
    torch.testing.assert_close(torch.load(tmp_path / "own/checkpoint-6/card.pt"), results[0].logits)


def test_so_may_a_save_after_an_error(tmp_path):
    class Crashes(WritesACard):
        def training_step(self, *args, **kwargs):
            if self.state.global_step == 2 and rank() == 1:
                raise CrashError
            return super().training_step(*args, **kwargs)

    launch(lambda: train(tmp_path, "fsdp2", cls=Crashes, model=with_card, safe={"save_on_error": True}), timeout=40)
    assert_opens(tmp_path / "checkpoint-2", torch.load(tmp_path / "checkpoint-2/card.pt"))


class OwnLoaders(FSDPSafeMixin, Trainer):
    """The first two as sentence-transformers', the others as copies of stock's that find nothing to load."""

    def _load_from_checkpoint(self, path):
        self.model.load_state_dict(LlamaForCausalLM.from_pretrained(path).state_dict())
        self.model.loaded = Path(path).name

    def _load_best_model(self):
        try:
            self._load_from_checkpoint(self.state.best_model_checkpoint)
        except Exception as error:
            print(error)

    def _load_optimizer_and_scheduler(self, checkpoint):
        if os.path.exists(f"{checkpoint}/optimizer.pt"):
            self.optimizer.load_state_dict(torch.load(f"{checkpoint}/optimizer.pt"))

    def _load_callback_state(self):
        pass

    def _load_rng_state(self, checkpoint):
        if os.path.exists(f"{checkpoint}/rng_state.pth"):
            torch.set_rng_state(torch.load(f"{checkpoint}/rng_state.pth")["cpu"])


@pytest.mark.core
def test_loaders_that_never_call_super_resume_exactly(tmp_path):
    check_exact_resume(tmp_path, "fsdp2", cls=OwnLoaders, model=with_dropout)


def test_they_load_the_best_model(tmp_path):
    def job():
        trainers = []
        return train(tmp_path, "fsdp2", cls=OwnLoaders, before=trainers.append, **best_at(2)), trainers[0].model.loaded

    for result, loaded in run(job):
        assert loaded == "checkpoint-2"
        assert_opens(tmp_path / "checkpoint-2", result.logits)


class LoadsOtherWeights(FSDPSafeTrainer):
    """As a trainer that ends with its averaged weights."""

    factor = 0.5

    def _load_best_model(self):
        weights = load_file(Path(self.state.best_model_checkpoint, "model.safetensors"))
        self.model.load_state_dict({name: self.factor * value for name, value in weights.items()}, strict=False)


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1-flat", "zero3"])
@pytest.mark.slow_cases("zero3", "fsdp1-flat")
def test_what_such_a_loader_changes_reaches_the_shards(tmp_path, backend):
    results = trained(tmp_path, backend, cls=LoadsOtherWeights, **best_at(2))
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    for param in expected.parameters():
        param.data /= 2
    torch.testing.assert_close(results[1].logits, models.logits_of(expected))


def test_ranks_that_load_different_weights_are_refused(tmp_path):
    def job():
        LoadsOtherWeights.factor = rank()
        train(tmp_path, "fsdp2", cls=LoadsOtherWeights, **best_at(2))

    assert "gave the ranks different weights" in failure(job)


def test_a_loader_that_ignores_the_checkpoint_keeps_its_fresh_optimizer(tmp_path):
    class Fresh(FSDPSafeTrainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            print("Starting with a new optimizer.")

    reference(tmp_path, "fsdp2")
    result = trained(tmp_path / "new", "fsdp2", cls=Fresh, resume=tmp_path / "checkpoint-3")[0]
    assert {slots["step"].item() for slots in result.state["slots"]} == {3}


class NamesItsBase(Trainer):
    """As LLaMA-Factory's DPO trainer."""

    def __init__(self, **kwargs):
        Trainer.__init__(self, **kwargs)

    def train(self, **kwargs):
        return Trainer.train(self, **kwargs)


def test_a_class_that_calls_trainers_methods_by_name(tmp_path):
    class Safe(FSDPSafeMixin, NamesItsBase):
        pass

    def job():
        before = Trainer.__init__, Trainer.train
        result = train(tmp_path / "new", "fsdp2", cls=Safe, resume=tmp_path / "checkpoint-3")
        assert (Trainer.__init__, Trainer.train) == before
        return result

    whole = reference(tmp_path, "fsdp2")
    assert_same(run(job), whole, resumed_at=3)


def alpaca_ending(trainer, folder, convert=lambda tensor: tensor.cpu()):
    state_dict = trainer.model.state_dict()
    if trainer.args.should_save:
        trainer._save(str(folder), state_dict={name: convert(value) for name, value in state_dict.items()})


@pytest.mark.core
def test_the_alpaca_ending(tmp_path):
    def job():
        trainer = make_trainer(tmp_path / "run", "fsdp2", max_steps=2, save_strategy="no")
        trainer.train()
        alpaca_ending(trainer, tmp_path / "first")
        first = result_of(trainer, "fsdp2").logits
        trainer.train()
        alpaca_ending(trainer, tmp_path / "second")
        alpaca_ending(trainer, tmp_path / "half", lambda tensor: tensor.bfloat16())
        return first, result_of(trainer, "fsdp2").logits

    first, second = run(job, 3)[0]
    assert_opens(tmp_path / "first", first)
    assert_opens(tmp_path / "second", second)
    whole, half = (load_file(tmp_path / name / "model.safetensors") for name in ("second", "half"))
    torch.testing.assert_close(half, {name: tensor.bfloat16() for name, tensor in whole.items()}, atol=0, rtol=0)
    assert not list(tmp_path.glob("*/.*"))


@pytest.mark.parametrize("edited", ["the copy", "another rank"])
def test_the_alpaca_ending_never_mixes_weights(tmp_path, edited):
    def job():
        trainer = make_trainer(tmp_path, "fsdp2", max_steps=1, save_strategy="no")
        trainer.train()
        state_dict = trainer.model.state_dict()
        if edited == "the copy":
            state_dict["model.norm.weight"] = 2 * state_dict["model.norm.weight"]
        elif rank() == 1:
            state_dict["model.norm.weight"].to_local().add_(1)
        dist.barrier()
        try:
            trainer._save(str(tmp_path / "final"), state_dict)
        finally:
            dist.barrier()

    error = launch(job)[0].error
    assert "model.norm.weight" in error
    assert "Call trainer.save_model(folder) on every rank" in error
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_script_that_would_merge_stocks_shards_finds_an_index(tmp_path):
    def job():
        trainer = make_trainer(tmp_path, "fsdp2", cls=ThroughTheModel, max_steps=3)
        trainer.train()
        for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT", "SHARDED_STATE_DICT"):
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type(kind)
            trainer.save_model(tmp_path)
            assert (tmp_path / "model.safetensors.index.json").exists() == ("SHARDED" in kind)
        return result_of(trainer, "fsdp2").logits

    assert_opens(tmp_path, run(job)[0])
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == dict.fromkeys(load_file(tmp_path / "model.safetensors"), "model.safetensors")
    assert_all_whole(tmp_path)


@pytest.mark.core
def test_a_script_that_merges_stocks_shards_regardless_gets_the_model(tmp_path):
    whole = reference(tmp_path, "fsdp2")
    damaged = tmp_path / "checkpoint-3/model.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")

    def job():
        sys.argv[1:] = ["--fsdp_safe"]
        install()
        merge, shards = accelerate.utils.merge_fsdp_weights, tmp_path / "checkpoint-6/pytorch_model_fsdp_0"
        merge(str(shards), str(tmp_path / "merged"), remove_checkpoint_dir=True)
        merge(shards, output_path=tmp_path / "pickled", safe_serialization=False)
        merge(shards, shards.parent)
        with pytest.raises(DamagedCheckpointError, match=r"checkpoint-3/model\.safetensors"):
            merge(damaged.with_name(shards.name), tmp_path / "merged")
        with pytest.raises(ValueError, match="valid metadata file"):
            merge(tmp_path / shards.name, tmp_path / "merged")

    run(job, 1)
    for folder, file in (("merged", "model.safetensors"), ("pickled", "pytorch_model.bin")):
        assert names_in(tmp_path / folder) == [file]
        shutil.copy(tmp_path / "checkpoint-6/config.json", tmp_path / folder)
        assert_opens(tmp_path / folder, whole[0].logits)
    cli("verify", tmp_path / "checkpoint-6")
