"""The smoke test and the switch, on real ranks."""

import dataclasses
import importlib.metadata
import json
import os
import sys
import tempfile

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from packaging.version import Version
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, set_seed

from tests.support import models
from tests.support.backends import live_backend, zero_config
from tests.support.ranks import can_mount, failure, mount, own_mounts, rank, run
from tests.support.training import assert_close, assert_same, make_trainer, reference, train, trained
from trainer_fsdp_fix import FSDPSafeTrainer, enable_cpu_sharding, install
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.fallback import apply
from trainer_fsdp_fix.hf.fallback.smoke_test import COLLECTIVE_LENGTH, run_smoke_test

pytestmark = pytest.mark.training

AUTO = {"fallback": "auto"}
ONE_STEP = {"max_steps": 1, "save_strategy": "no"}
TWO_STEPS = {"max_steps": 2, "warmup_steps": 0, "save_strategy": "no"}


def be_on_a40s(gpu_memory=48 * 10**9):
    """Call it in a rank. Everything but the GPUs' name and size is still found out."""
    describe = apply.describe_hardware
    apply.describe_hardware = lambda *args: dataclasses.replace(
        describe(*args), gpu_names=("NVIDIA A40",), gpu_memory=gpu_memory
    )


@pytest.mark.parametrize("backend", [pytest.param("fsdp1", marks=pytest.mark.core), "fsdp2", "hybrid"])
@pytest.mark.slow_cases("hybrid")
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
    options = {"live": "zero2", "safe": AUTO, "fsdp_config": {"cpu_offload": True}}
    results = run(lambda: be_on_a40s() or train(tmp_path, "fsdp2", **options))
    (line,) = (text for result in results for text in result.warnings if "DeepSpeed" in text)
    assert "Training with DeepSpeed (zero2) because FSDP failed the start-up drill" in line
    assert_close(results, reference(tmp_path / "alone", "single"), resumed_at=0)


@pytest.mark.parametrize(
    ("gpu_memory", "live", "said"),
    [(48 * 10**9, "zero2", "(zero2) because the GPUs are NVIDIA A40"), (10**9, "fsdp2", "more of each GPU than FSDP")],
)
def test_on_a40s_it_switches_unless_that_takes_memory(tmp_path, gpu_memory, live, said):
    """Beside a card of 1 GB, ZeRO's buckets are not small."""
    results = run(lambda: be_on_a40s(gpu_memory) or train(tmp_path, "fsdp2", live=live, safe=AUTO, save_strategy="no"))
    assert said in results[0].warnings[0]
    assert_close(results, reference(tmp_path / "alone", "single"), resumed_at=0)


def test_an_old_deepspeed_on_one_node_is_used_only_by_choice(tmp_path):
    record = tmp_path / "site/deepspeed-0.16.9.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: deepspeed\nVersion: 0.16.9\n")

    def job(fallback, live):
        be_on_a40s()
        if rank() == 1:
            sys.path.insert(0, str(record.parent))
            importlib.metadata.version.cache_clear()
        return train(tmp_path, "fsdp2", live=live, safe={"fallback": fallback}, **ONE_STEP)

    assert "needs DeepSpeed 0.20 on every node, and one has 0.16.9" in run(lambda: job("auto", "fsdp2"))[0].warnings[0]
    assert "Training with DeepSpeed" in run(lambda: job("zero2", "zero2"))[0].warnings[0]


def test_the_constructors_arguments_can_keep_a_run_on_fsdp(tmp_path):
    options = {"safe": AUTO, "given": {"optimizer_cls_and_kwargs": (torch.optim.Adafactor, {})}}

    def job():
        be_on_a40s()
        return make_trainer(tmp_path, "fsdp2", **options).is_fsdp_enabled

    assert run(job) == [True, True]


def test_auto_find_batch_size_keeps_a_run_off_zero3(tmp_path):
    results = trained(tmp_path, "fsdp2", safe={"fallback": "zero3"}, auto_find_batch_size=True, **ONE_STEP)
    assert "Staying on FSDP: fallback is zero3, but ZeRO-3 does not support auto_find" in results[0].warnings[0]


@pytest.mark.skipif(not can_mount(), reason="needs mount namespaces")
@pytest.mark.parametrize("limit", ["size=4k", "nr_inodes=1"])
def test_a_full_temporary_folder_is_no_failure_of_fsdp(tmp_path, limit):
    full = tmp_path / "tmp"
    full.mkdir()

    def job():
        if rank() == 1:
            own_mounts()
            mount("none", full, "tmpfs", data=limit)
            tempfile.tempdir = str(full)
        be_on_a40s()
        return train(tmp_path / "out", "fsdp2", safe=AUTO, **ONE_STEP)

    (warning,) = (text for text in run(job)[0].warnings if "drill" in text)
    assert "no fault of FSDP: rank 1" in warning
    assert f"the temporary folder {full} cannot be used" in warning
    assert "No space left" in warning


class BuildsItsModel(FSDPSafeTrainer):
    def __init__(self, model, **options):
        super().__init__(model_init=model, **options)


@pytest.mark.core
@pytest.mark.parametrize("way", ["switch", "flag", "call"])
def test_zero3_partitions_a_model_before_any_engine_exists(tmp_path, way):
    """After a switch that is `model_init`'s model, or a reference model. Otherwise it is the script's own."""
    models.llama().save_pretrained(tmp_path / "base")

    def load():
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    def job():
        if way == "switch":
            options = {"model": lambda: load, "cls": BuildsItsModel, "safe": {"fallback": "zero3"}, "live": "zero3"}
            return train(tmp_path, "fsdp2", **TWO_STEPS, **options)
        if way == "flag":
            sys.argv[1:] = ["--fsdp_safe"]
            install()
        else:
            enable_cpu_sharding()
        return train(tmp_path, "zero3", model=load, **TWO_STEPS)

    assert_close(run(job), trained(tmp_path, "single", model=load, **TWO_STEPS), resumed_at=0)


@pytest.mark.core
def test_adapters_still_learn_when_activation_checkpointing_carries_over(tmp_path):
    def build():
        model = models.lora()
        model.base_model.model.model.norm.requires_grad_()  # So that the loss has a gradient even if they get none.
        return model

    options = {"model": build, **TWO_STEPS}
    config, recomputing = "zero3", {"fsdp_config": {"activation_checkpointing": True}, **options}
    if Version(deepspeed.__version__).release < (0, 20):
        stays = run(lambda: make_trainer(tmp_path, "fsdp2", safe={"fallback": "zero3"}, **recomputing).is_fsdp_enabled)
        assert stays == [True, True]
        config = "zero2"
    switched = trained(tmp_path, "fsdp2", live=config, safe={"fallback": config}, **recomputing)
    assert_close(switched, trained(tmp_path, "single", **options), resumed_at=0)


@pytest.mark.core
def test_plain_lora_trains_on_every_version(tmp_path):
    """Its group of parameters without weight decay is empty, and DeepSpeed drops that behind an early scheduler."""
    is_broken = Version(transformers.__version__).release < (5, 2) and Version(torch.__version__).release >= (2, 10)
    options = {"live": "fsdp2" if is_broken else "zero2", "model": models.lora, **TWO_STEPS}
    results = trained(tmp_path, "fsdp2", safe={"fallback": "zero2"}, **options)
    assert ("empty parameter group" in results[0].warnings[0]) == is_broken


@pytest.mark.parametrize("section", [None, {"stage": "3"}, {}])
def test_a_config_without_a_stage_is_refused(tmp_path, section):
    (tmp_path / "own.json").write_text(json.dumps({"zero_optimization": section}))
    error = failure(lambda: make_trainer(tmp_path, "fsdp2", safe={"fallback": tmp_path / "own.json"}))
    assert error.startswith("CheckpointError")
    assert "zero_optimization" in error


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
