"""A resumed run equals the uninterrupted one, bit for bit."""

import functools

import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback

from tests.support import models
from tests.support.backends import BACKENDS, MODEL_PARALLEL
from tests.support.training import assert_same, check_exact_resume, trained
from trainer_fsdp_fix.hf.compat import IS_V5

pytestmark = pytest.mark.training

WITH_DROPOUT = functools.partial(models.llama, dropout=0.3)
NOISY = {"model": WITH_DROPOUT, "given": {"data_collator": models.noisy_collator}}
CORE = ("ddp", "fsdp1", "fsdp2", "zero2", "zero3")
VARIANTS = ("grad-op", "no-shard", "hybrid-zero2", "zero2_offload")


@pytest.mark.parametrize(
    "backend",
    [
        *(pytest.param(name, marks=[pytest.mark.core, pytest.mark.smoke, pytest.mark.gpu]) for name in CORE),
        *(pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS),
        *(name for name in BACKENDS if name not in (*CORE, *VARIANTS, "on-load", *MODEL_PARALLEL)),
    ],
)
@pytest.mark.slow_cases("hybrid", "zero3_offload")
def test_with_dropout_warm_up_ties_and_accumulation(tmp_path, backend):
    check_exact_resume(
        tmp_path,
        backend,
        crash=backend in CORE,
        data=models.table,
        gradient_accumulation_steps=2,
        per_device_train_batch_size=1,
        **NOISY,
    )


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1", "fsdp1-flat", "ddp", "zero1", "zero2_offload", "zero3"])
@pytest.mark.slow_cases("zero1", "fsdp1-flat", "zero2_offload")
def test_bf16(tmp_path, backend):
    check_exact_resume(tmp_path, backend, model=lambda: WITH_DROPOUT().bfloat16(), bf16=True)


@pytest.mark.skipif(not IS_V5, reason="DistributedConfig shards from transformers 5 on")
def test_model_sharded_on_load(tmp_path):
    WITH_DROPOUT().save_pretrained(tmp_path / "base")

    def load():
        config = transformers.distributed.DistributedConfig(fsdp_size=2)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", distributed_config=config)

    whole = check_exact_resume(tmp_path, "on-load", model=load)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-6")
    torch.testing.assert_close(models.logits_of(loaded), whole[0].logits)


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_state_dict_type_is_irrelevant(tmp_path, backend):
    check_exact_resume(tmp_path, backend, fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"})


@pytest.mark.core
@pytest.mark.parametrize("step", [3, 4, 7], ids=["last step of an epoch", "first step of the next", "third epoch"])
def test_accumulation_that_does_not_divide_the_data(tmp_path, step):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
    check_exact_resume(tmp_path, "fsdp2", step=step, max_steps=9, data=lambda: models.table(19), **options, **NOISY)


@pytest.mark.core
@pytest.mark.parametrize(("backend", "step"), [("fsdp2", 3), ("fsdp1", 4), ("fsdp2", 6), ("single", 6)])
def test_streaming_dataset_across_its_epochs(tmp_path, backend, step):
    check_exact_resume(tmp_path, backend, step=step, max_steps=10, data=models.stream, **NOISY)


@pytest.mark.parametrize("backend", ["single", "fsdp2"])
def test_order_drawn_from_the_global_generator(tmp_path, backend):
    config = {"use_seedable_sampler": False}
    check_exact_resume(tmp_path, backend, step=6, max_steps=10, accelerator_config=config, **NOISY)


def test_order_by_length_and_loader_workers(tmp_path):
    grouped = {"train_sampling_strategy": "group_by_length"} if IS_V5 else {"group_by_length": True}
    check_exact_resume(tmp_path, "fsdp2", step=5, max_steps=7, model=WITH_DROPOUT, dataloader_num_workers=1, **grouped)


@pytest.mark.parametrize("step", [3, 4, 7])
def test_persistent_workers(tmp_path, step):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    check_exact_resume(tmp_path, "single", step=step, max_steps=10, model=WITH_DROPOUT, **workers)


@pytest.mark.core
@pytest.mark.parametrize("data", [models.rows, models.stream])
def test_a_finished_run_takes_no_further_step(tmp_path, data):
    check_exact_resume(tmp_path, "fsdp2", step=6, data=data, lr_scheduler_type="constant")


def test_saving_by_epoch(tmp_path):
    check_exact_resume(tmp_path, "fsdp1", step=4, save_strategy="epoch", eval_strategy="epoch", **NOISY)


def test_loss_scaler(tmp_path):
    def use_scaler(trainer):  # accelerate makes one for GPUs only.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)

    whole = check_exact_resume(tmp_path, "ddp", before=use_scaler, max_grad_norm=0)
    assert whole[0].state["scaler"]["scale"] == 32


@pytest.mark.parametrize("rebuild", [False, True])
def test_early_stopping_keeps_its_count(tmp_path, rebuild):
    def options(resume):
        stopping = EarlyStoppingCallback(early_stopping_patience=4, early_stopping_threshold=100)
        return {
            "given": {"callbacks": [stopping]},
            "eval_strategy": "steps",
            "eval_steps": 1,
            "max_steps": 9,
            "metric_for_best_model": "loss",
            "restore_callback_states_from_checkpoint": rebuild,
            "resume": resume,
        }

    whole = trained(tmp_path, "fsdp2", **options(None))
    assert max(whole[0].losses) == 5
    assert_same(trained(tmp_path, "fsdp2", **options(tmp_path / "checkpoint-3")), whole, resumed_at=3)


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1", "fsdp1-flat", "grad-op", "zero3"])
@pytest.mark.slow_cases("grad-op", "fsdp1-flat")
def test_save_straight_after_an_evaluation(tmp_path, backend):
    check_exact_resume(tmp_path, backend, model=WITH_DROPOUT, eval_strategy="steps", eval_steps=3)


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1", "ddp", "zero2"])
def test_plain_module_with_each_ranks_own_buffers(tmp_path, backend):
    check_exact_resume(tmp_path, backend, model=models.Plain, ddp_broadcast_buffers=False)


@pytest.mark.parametrize("backend", ["ddp", "fsdp2"])
def test_fused_experts(tmp_path, backend):
    check_exact_resume(tmp_path, backend, model=models.mixtral)
