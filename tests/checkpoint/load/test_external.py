"""Checkpoints that stock Trainer and accelerate wrote."""

import os
import shutil

import pytest
import torch

from tests.support import models
from tests.support.backends import shape_of
from tests.support.loops import Loop, resumed
from tests.support.ranks import failure, launch, node, run
from tests.support.stock import SHARDED, train_stock
from tests.support.training import assert_close, best_at, train, trained
from trainer_fsdp_fix import load_state
from trainer_fsdp_fix.hf.compat import IS_V5

pytestmark = pytest.mark.training

MODELS = {"llama": models.llama, "lora": models.lora, "mixtral": models.mixtral}
core = pytest.mark.core


def write(folder, backend, ranks=None, **options):
    run(lambda: train_stock(folder, backend, **options) and None, **({"ranks": ranks} if ranks else shape_of(backend)))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return {name: trained(tmp_path_factory.mktemp(name), "single", model=build) for name, build in MODELS.items()}


@pytest.mark.parametrize(
    ("writer", "state_dict", "model", "reader"),
    [
        pytest.param("fsdp1", {}, "llama", "fsdp2", marks=core),
        pytest.param("fsdp1-flat", SHARDED, "llama", "zero2", marks=core),
        pytest.param("fsdp2", SHARDED, "llama", "fsdp1", marks=core),
        ("fsdp2", {}, "llama", "single"),
        pytest.param("zero2", {}, "llama", "fsdp2", marks=core),
        ("zero1", {}, "llama", "zero3"),
        pytest.param("zero3", {}, "llama", "single", marks=core),
        pytest.param("ddp", {}, "llama", "fsdp1-flat", marks=core),
        ("single", {}, "mixtral", "fsdp2"),
        pytest.param("ddp", {}, "lora", "fsdp2", marks=core),
        ("fsdp1", {}, "lora", "ddp"),
        ("fsdp2", SHARDED, "lora", "single"),
        ("zero3", {}, "lora", "fsdp1"),
    ],
    ids=lambda value: "sharded" if value == SHARDED else value or "full",
)
@pytest.mark.slow_cases("zero3-full-lora-fsdp1", "fsdp1-full-lora-ddp", "ddp-full-lora-fsdp2")
def test_resumes_with_its_optimizer_on_another_backend(tmp_path, whole, writer, state_dict, model, reader):
    write(tmp_path, writer, model=MODELS[model], fsdp_config=state_dict)
    ranks = None if reader == "single" else 3
    results = trained(tmp_path / "new", reader, ranks=ranks, model=MODELS[model], resume=tmp_path / "checkpoint-3")
    assert_close(results, whole[model])
    assert not [text for text in results[0].warnings if "batch" in text]


def test_frozen_weights_and_random_state_of_zero_3(tmp_path):
    def build():
        model = models.llama(0.3)
        model.model.layers[0].requires_grad_(False)
        return model

    def other_start():
        torch.manual_seed(9)
        return build()

    expected = run(lambda: models.logits_of(train_stock(tmp_path, "zero3", model=build).model))[0]
    results = trained(tmp_path / "new", "fsdp2", model=other_start, resume=tmp_path / "checkpoint-3")
    torch.testing.assert_close(results[0].logits, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("backend", "options"), [("fsdp1", {"fsdp_config": SHARDED}), ("zero3", {})])
def test_files_spread_over_nodes(disks, whole, backend, options):
    write(disks[0], backend, **options)
    shutil.rmtree(disks[0] / "checkpoint-6")
    for path in [*disks[0].rglob("__1_0.distcp"), *disks[0].rglob("*rank_1_*"), *disks[0].rglob("rng_state_1.pth")]:
        os.renames(path, disks[1] / path.relative_to(disks[0]))
    assert_close(run(lambda: train(disks.here(), "fsdp2", resume=True), **disks.on(1, 0)), whole["llama"])


def test_a_half_written_save_is_passed_over_and_the_best_model_is_stocks(tmp_path):
    write(tmp_path, "fsdp1", **best_at(2) | {"load_best_model_at_end": False})
    (tmp_path / "checkpoint-4/trainer_state.json").unlink()
    results = trained(tmp_path, "fsdp2", resume=True, **best_at(2))
    assert any("checkpoint-4 is a half-written save" in text for text in results[0].warnings)
    assert_close(results, trained(tmp_path / "alone", "single", stop=2, **best_at(2)))


def test_an_optimizer_that_is_not_elementwise_loads_where_it_does_for_stock(tmp_path):
    expected = run(lambda: models.logits_of(train_stock(tmp_path, "single", optim="adafactor").model), 1)[0]
    options = {"optim": "adafactor", "resume": tmp_path / "checkpoint-3"}
    assert torch.equal(trained(tmp_path / "new", "single", **options)[0].logits, expected)
    assert "not element-wise" in failure(lambda: train(tmp_path / "new", "fsdp2", **options))


def test_weights_only_and_other_optimizers_are_refused_by_the_trainer(tmp_path):
    write(tmp_path, "single", max_steps=3)
    assert "saved with AdamW, and this run uses SGD" in failure(
        lambda: train(tmp_path, "fsdp2", resume=True, optim="sgd")
    )
    (tmp_path / "checkpoint-3/optimizer.pt").unlink()
    assert "allow_fresh_optimizer=True" in failure(lambda: train(tmp_path, "fsdp2", resume=True))


def through_accelerate(backend, folder, **options):
    loop = Loop(backend, **options)
    loop.epoch()
    loop.accelerator.save_state(folder)
    loop.epoch()
    return loop.outcome()


@pytest.mark.parametrize("writer", ["ddp", "fsdp1"] + ["fsdp2"] * IS_V5)
@pytest.mark.slow_cases("fsdp1", "ddp")
def test_accelerates_save_state(tmp_path, writer):
    options = {"builders": [models.llama, models.neox], "shuffle": False}
    whole = run(lambda: through_accelerate(writer, tmp_path, **options))[0]
    losses, draw, logits = run(lambda: resumed("fsdp2", tmp_path, **options))[0]
    assert draw == whole[1]
    torch.testing.assert_close((losses, logits), (whole[0], whole[2]), atol=1e-5, rtol=0)


def test_hybrid_shard_saved_to_a_folder_for_each_node(tmp_path):
    def job(function):
        os.environ["FSDP_STATE_DICT_TYPE"] = "SHARDED_STATE_DICT"
        return function("hybrid", tmp_path / f"node-{node()}", builders=[models.llama], shuffle=False)

    whole = run(lambda: job(through_accelerate), **shape_of("hybrid"))
    assert not list((tmp_path / "node-1").rglob(".metadata"))
    assert [result[2] for result in run(lambda: job(resumed), **shape_of("hybrid"))] == [result[2] for result in whole]


def test_load_state_on_weights_alone_says_what_was_absent(tmp_path):
    (model := models.llama()).save_pretrained(tmp_path)

    def job():
        loop = Loop("fsdp1", [models.llama])
        load_state(loop.accelerator, tmp_path)
        return models.logits_of(loop.parts[0][0])

    outcome = launch(job)[0]
    torch.testing.assert_close(outcome.value, models.logits_of(model))
    assert "has no state for: optimizer, random generators, registered objects" in outcome.log


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "rng_state.pth"])
def test_no_code_in_a_pickle_is_run(tmp_path, name):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path, "single", max_steps=3)
    torch.save(MakesAFolder(), tmp_path / "checkpoint-3" / name)
    assert name in failure(lambda: train(tmp_path, "single", resume=tmp_path / "checkpoint-3"), 1)
    assert not (tmp_path / "ran").exists()


class Calibrated(torch.nn.Identity):
    """Its extra state scales its input. Safetensors, which stock uses for an unsharded model, takes tensors only."""

    def __init__(self, nested):
        super().__init__()
        self.nested, self.scale = nested, torch.ones(2)

    def forward(self, hidden):
        return hidden * self.scale.sum()

    def get_extra_state(self):
        return {"history": [{"scale": self.scale}, "note"], "count": 2} if self.nested else self.scale

    def set_extra_state(self, state):
        assert not self.nested or (state["history"][1], state["count"]) == ("note", 2)
        self.scale = state["history"][0]["scale"] if self.nested else state


@pytest.mark.parametrize(
    ("writer", "state_dict"), [("single", None), ("fsdp1", "FULL"), ("fsdp1", "SHARDED"), ("zero2", None)]
)
def test_load_state_restores_extra_state(tmp_path, writer, state_dict):
    def build():
        model = models.llama()
        model.model.layers[0].mlp.act_fn = Calibrated(nested=writer != "single")
        return model

    def save():
        os.environ["FSDP_STATE_DICT_TYPE"] = f"{state_dict or 'FULL'}_STATE_DICT"
        loop = Loop(writer, [build])
        loop.epoch()
        model = loop.parts[0][0]
        next(module for module in model.modules() if isinstance(module, Calibrated)).scale = torch.tensor([40.0, 2.0])
        loop.accelerator.save_state(str(tmp_path))
        return models.logits_of(model)

    def load():
        loop = Loop("fsdp2", [build])
        load_state(loop.accelerator, tmp_path)
        return models.logits_of(loop.parts[0][0])

    expected = run(save, **shape_of(writer))[0]
    torch.testing.assert_close(run(load)[0], expected)
