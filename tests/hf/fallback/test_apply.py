"""The smoke test and the switch, on real ranks."""

import json
import os

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, set_seed

from tests.support import models
from tests.support.backends import live_backend, zero_config
from tests.support.ranks import failure, rank, run
from tests.support.training import assert_close, assert_same, make_trainer, reference, train, trained
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.fallback.smoke_test import COLLECTIVE_LENGTH, run_smoke_test

pytestmark = pytest.mark.training

AUTO = {"fallback": "auto"}


@pytest.mark.parametrize("backend", [pytest.param("fsdp1", marks=pytest.mark.core), "fsdp2", "hybrid"])
def test_a_smoke_test_that_passes_leaves_no_trace(tmp_path, backend):
    options = {"model": lambda: models.llama(0.3), "max_steps": 2}
    assert_same(trained(tmp_path, backend, safe=AUTO, **options), trained(tmp_path, backend, **options), resumed_at=0)


def test_the_smoke_test_draws_no_random_number(tmp_path):
    def job():
        set_seed(3)
        expected = torch.get_rng_state()
        trainer = make_trainer(tmp_path, "fsdp2")
        set_seed(3)
        plugin, ranks = compat.fsdp_plugin_of(trainer.args), trainer._fsdp_safe.context.ranks
        return run_smoke_test(plugin, torch.device("cpu"), ranks), torch.equal(expected, torch.get_rng_state())

    assert run(job) == [(None, True)] * 2


def test_a_smoke_test_that_fails_switches_to_zero(tmp_path):
    """FSDP2 cannot offload without an accelerator to pin memory for."""
    results = trained(tmp_path, "fsdp2", live="zero2", safe=AUTO, fsdp_config={"cpu_offload": True})
    (line,) = (text for result in results for text in result.warnings if "DeepSpeed" in text)
    assert "Training with DeepSpeed (zero2) because FSDP failed the start-up drill" in line
    assert_close(results, reference(tmp_path / "alone", "single"), resumed_at=0)


@pytest.mark.core
def test_settings_carry_over(tmp_path):
    (tmp_path / "own.json").write_text(json.dumps(zero_config("zero3")))
    options = {
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.1,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.1,
    }

    def job():
        trainer = make_trainer(
            tmp_path,
            "fsdp1",
            safe={"fallback": tmp_path / "own.json"},
            per_device_train_batch_size=3,
            bf16=True,
            fsdp_config={"activation_checkpointing": True},
            **options,
        )
        trainer.train()
        engine = trainer.model_wrapped
        assert all(layer.gradient_checkpointing for layer in trainer.model.model.layers)
        return (
            engine.zero_optimization_stage(),
            engine.bfloat16_enabled(),
            engine.gradient_clipping(),
            engine.train_batch_size(),
        )

    assert run(job) == [(3, True, 0.1, 12)] * 2
    switched = trained(
        tmp_path, "fsdp2", live="zero2", safe={"fallback": "zero2"}, per_device_train_batch_size=3, **options
    )
    assert_close(switched, trained(tmp_path, "single", per_device_train_batch_size=6, **options), resumed_at=0)


@pytest.mark.parametrize("choice", ["zero2", "zero3"])
def test_weights_that_only_rank_0_has_loaded(tmp_path, choice):
    models.llama().save_pretrained(tmp_path / "base")

    def load():
        if dist.is_initialized():
            os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    options = {"model": load, "max_steps": 2, "warmup_steps": 0}
    switched = trained(tmp_path, "fsdp2", live=choice, safe={"fallback": choice}, **options)
    assert_close(switched, trained(tmp_path, "single", **options), resumed_at=0)


@pytest.mark.core
def test_a_new_head_that_only_rank_0_has_is_evaluated_and_trained(tmp_path):
    models.llama().save_pretrained(tmp_path / "base")

    def job(backend):
        def load():
            if dist.is_initialized():
                os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
            return AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", pad_token_id=0)

        rows = [row | {"labels": row["labels"][0] % 2} for row in models.rows(12)]
        safe = {"fallback": "zero2" if backend == "fsdp2" else "never"}
        trainer = make_trainer(tmp_path, backend, model=load, data=lambda: rows, safe=safe, max_steps=2)
        before = trainer.predict(rows).predictions
        trainer.train()
        return live_backend(trainer.model_wrapped), (before, trainer.predict(rows).predictions)

    live, predictions = run(lambda: job("fsdp2"))[0]
    assert live == "ZeRO-2"
    torch.testing.assert_close(predictions, run(lambda: job("single"), 1)[0][1])


def test_a_collective_that_hangs_or_is_wrong_is_not_cured_by_zero(tmp_path):
    def put_the_ranks_out_of_step():
        if rank() == 0:
            dist.all_reduce(torch.zeros(COLLECTIVE_LENGTH, dtype=torch.int32), async_op=True)
        return models.llama()

    error = failure(
        lambda: train(tmp_path, "fsdp2", model=put_the_ranks_out_of_step, safe={**AUTO, "timeout": 6}), timeout=40
    )
    assert "an all-reduce hung for 3 s on rank 0" in error
    assert "sums are wrong" in error
    assert "NCCL_P2P_DISABLE=1" in error


@pytest.mark.parametrize("own", [None, "/somewhere"])
def test_tritons_cache_is_local_unless_the_user_has_chosen(tmp_path, own):
    def job():
        os.environ.pop("TRITON_CACHE_DIR", None)
        os.environ.update({"TRITON_CACHE_DIR": own} if own else {})
        make_trainer(tmp_path, "zero2")
        return os.environ["TRITON_CACHE_DIR"]

    assert run(job)[0].endswith(own or f"triton-cache-{os.getuid()}")
