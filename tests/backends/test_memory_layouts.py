"""Set-ups in which the weights do not lie in memory as they do in a file."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.backends import zero_config
from tests.support.commands import cli
from tests.support.loops import Loop
from tests.support.ranks import failure, run
from tests.support.stock import train_stock
from tests.support.training import (
    At,
    assert_close,
    assert_opens,
    assert_same,
    check_exact_resume,
    make_trainer,
    reference,
    result_of,
    train,
    trained,
)
from trainer_fsdp_fix import load_pretrained, load_state, save_state, sharded_inference

pytestmark = pytest.mark.training

ROUND_ROBIN = {"deepspeed": zero_config("zero2", round_robin_gradients=True)}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return reference(tmp_path_factory.mktemp("whole"), "single")


def test_round_robin_gradients(tmp_path, whole):
    results = check_exact_resume(tmp_path, "zero2", **ROUND_ROBIN)
    assert_opens(tmp_path / "whole/checkpoint-6", results[0].logits)
    assert_close(trained(tmp_path / "moved", "fsdp2", resume=tmp_path / "whole/checkpoint-3"), whole)


@pytest.mark.parametrize("aligned", [False, True])
def test_stocks_checkpoint_with_round_robin_gradients(tmp_path, aligned):
    def build():
        return models.llama(mlp_bias=True)  # Their odd lengths need padding.

    config = zero_config("zero2", round_robin_gradients=True, parameter_alignment=aligned)
    expected = run(lambda: models.logits_of(train_stock(tmp_path, "zero2", model=build, deepspeed=config).model))[0]
    resumed = trained(tmp_path / "new", "single", model=build, resume=tmp_path / "checkpoint-3")
    torch.testing.assert_close(resumed[0].logits, expected, atol=1e-5, rtol=0)


def test_channels_last_under_fsdp1(tmp_path):
    def job():
        trainer = make_trainer(tmp_path, "fsdp1", model=models.convnext)
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return result_of(trainer, "fsdp1")

    results = run(job)
    for name in ("checkpoint-6", "final"):
        assert_opens(tmp_path / name, results[0].logits, models.ConvNextForImageClassification)
    row_major = {"model": lambda: models.convnext(torch.contiguous_format), "resume": tmp_path / "checkpoint-3"}
    assert_close(trained(tmp_path / "moved", "ddp", **row_major), results, tolerance=1e-4)


@pytest.mark.parametrize("backend", ["fsdp1", "no-shard"])
def test_column_major_weights_on_nodes_that_share_no_disk(disks, whole, backend):
    options = {"model": models.column_major, "safe": {"copies": 1}}
    first = run(lambda: train(disks.here(), backend, **options), **disks.on(0, 1))
    assert_opens(disks[0] / "checkpoint-6", whole[0].logits)
    for index in (0, 1):
        shutil.rmtree(disks[index] / "checkpoint-6")
    assert_same(
        run(lambda: train(disks.here(), backend, resume=True, **options), **disks.on(1, 0)), first, resumed_at=3
    )


def test_column_major_shards_are_loaded_initialised_and_generate(tmp_path):
    saved = models.llama(tie_word_embeddings=False)
    saved.model.save_pretrained(tmp_path)

    def job(backend):
        model = Loop(backend, [lambda: models.column_major(tie_word_embeddings=False)]).parts[0][0]
        assert load_pretrained(model, tmp_path, strict=False).missing == ["lm_head.weight"]
        with sharded_inference(model.eval()):
            generator = getattr(model, "module", model) if backend == "ddp" else model
            return generator.generate(models.PROBE, max_new_tokens=3).tolist(), models.logits_of(model)

    (tokens, logits), (expected_tokens, expected) = run(lambda: job("fsdp1"))[0], run(lambda: job("ddp"))[0]
    assert tokens == expected_tokens
    torch.testing.assert_close(logits, expected)


def evaluate(control):
    control.should_evaluate = True


SCHEDULE_FREE = {
    "optim": "schedule_free_adamw",
    "lr_scheduler_type": "constant",
    "given": {"callbacks": [At(3, evaluate)]},
}


@pytest.mark.parametrize(("backend", "options"), [("zero2", {}), ("zero3", {"bf16": True})])
@pytest.mark.slow_cases("zero3-options1")
def test_schedule_free_saved_at_an_evaluated_step(tmp_path, backend, options):
    results = check_exact_resume(tmp_path, backend, crash=True, **SCHEDULE_FREE, **options)
    if not options:
        assert_opens(
            tmp_path / "parts/checkpoint-3", trained(tmp_path / "stop", backend, stop=3, **SCHEDULE_FREE)[0].logits
        )
        assert_close(
            trained(tmp_path / "moved", "fsdp2", resume=tmp_path / "whole/checkpoint-3", **SCHEDULE_FREE), results
        )
        assert "master weights" in cli(
            "export", tmp_path / "whole/checkpoint-3", tmp_path / "out", "--resumable", status=2
        )


@pytest.mark.parametrize("in_place", [True, False])
def test_a_callback_edits_the_weights_that_zero_computes_with(tmp_path, in_place):
    def add_edit(trainer):
        def edit(_):
            weight = trainer.model.model.norm.weight
            weight.data = weight.data.mul_(3) if in_place else weight.data * 3

        trainer.add_callback(At(3, edit))

    check_exact_resume(tmp_path, "zero2", before=add_edit)
    assert load_file(tmp_path / "whole/checkpoint-3/model.safetensors")["model.norm.weight"].min() > 2


def test_a_loops_first_save_keeps_both_of_zeros_copies(tmp_path):
    def job(action):
        loop = Loop("zero2", [models.llama])
        if action is not load_state:
            loop.epoch()
            loop.parts[0][0].module.model.norm.weight.data.mul_(3)
        if action:
            action(loop.accelerator, tmp_path)
        loop.epoch()
        return loop.outcome()

    assert run(lambda: job(None)) == run(lambda: job(save_state)) == run(lambda: job(load_state))
    assert AutoModelForCausalLM.from_pretrained(tmp_path).model.norm.weight.min() > 2


def test_a_parameter_that_fsdp1_cannot_flatten_is_refused(tmp_path):
    def with_gaps():
        model = models.llama()
        model.model.layers[0].self_attn.q_proj.weight.data = torch.ones(12, 24)[:, ::2]
        return model

    error = failure(lambda: train(tmp_path, "fsdp1", model=with_gaps))
    assert "q_proj.weight has shape [12, 12] and strides [24, 2]" in error
