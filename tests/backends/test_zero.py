"""What is particular to DeepSpeed. The other test modules run ZeRO beside FSDP."""

import functools

import deepspeed
import pytest
import torch
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.backends import zero_config
from tests.support.ranks import failure, run
from tests.support.stock import train_stock
from tests.support.training import CrashAfter, assert_close, check_exact_resume, train, trained
from trainer_fsdp_fix import bundled_config
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.config import ZERO_CONFIGS

pytestmark = pytest.mark.training


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("whole"), "single", max_steps=2, warmup_steps=0)


@pytest.mark.parametrize("name", ZERO_CONFIGS)
def test_bundled_configs_follow_the_training_arguments(tmp_path, whole, name):
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 2, "warmup_steps": 0}
    assert_close(trained(tmp_path, name, deepspeed=bundled_config(name), **options), whole, resumed_at=0)


def test_checkpoints_hold_the_fp32_masters(tmp_path):
    trained(tmp_path, "zero2", bf16=True, stop=3)
    weight = load_file(tmp_path / "checkpoint-3/model.safetensors")["model.embed_tokens.weight"]
    assert weight.dtype == torch.float32
    assert not torch.equal(weight, weight.bfloat16().float())


def test_stage_1_with_fp32_accumulation(tmp_path):
    config = zero_config("zero1") | {"data_types": {"grad_accum_dtype": "fp32"}}
    check_exact_resume(tmp_path, "zero1", deepspeed=config, bf16=True)


def test_dynamic_loss_scale(tmp_path):
    def use_scaler(trainer):  # DeepSpeed makes one for fp16 only, which few CPUs have.
        stock_prepare = trainer.accelerator.prepare

        def prepare(*items):
            prepared = stock_prepare(*items)
            if engine := trainer.accelerator.deepspeed_engine_wrapped:
                engine.engine.optimizer.loss_scaler = DynamicLossScaler(4, 2, 1, 1, False)
            return prepared

        trainer.accelerator.prepare = prepare

    assert check_exact_resume(tmp_path, "zero2", before=use_scaler)[0].state["loss scaler"]["cur_scale"] == 16


def test_optimizer_and_scheduler_from_the_deepspeed_config(tmp_path):
    own = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    own["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}
    check_exact_resume(tmp_path, "zero2_offload", deepspeed=zero_config("zero2_offload") | own)
    assert "schedule is of another kind" in failure(lambda: train(tmp_path / "whole", "fsdp2", resume=True))


@pytest.mark.core
def test_model_partitioned_while_it_is_loaded(tmp_path):
    models.llama().save_pretrained(tmp_path / "base")

    def load():
        deepspeed.init_distributed("gloo")  # accelerate does this on GPUs only.
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    whole = check_exact_resume(tmp_path, "zero3", model=load, before=lambda trainer: trainer.evaluate())
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-6")
    torch.testing.assert_close(models.logits_of(loaded), whole[0].logits)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"offload_optimizer": {"device": "nvme", "nvme_path": "unused"}}, "NVMe offload"),
        ({"stage": 3, "zenflow": {}, "offload_optimizer": {"device": "cpu"}}, "ZenFlow"),
        ({"stage": 0}, "DeepSpeed's FP16_UnfusedOptimizer"),
    ],
)
def test_refused_before_step_1(tmp_path, changes, named):
    options = {"deepspeed": zero_config("zero2", **changes), "bf16": True, "given": {"callbacks": [CrashAfter(0)]}}
    error = failure(lambda: train(tmp_path, "zero2", **options))
    assert error.startswith("UnsupportedSetupError")
    assert named in error


def test_a_pipeline_is_refused():
    def job():
        deepspeed.init_distributed("gloo")
        model = deepspeed.PipelineModule([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)], num_stages=2)
        engine = deepspeed.initialize(model=model, config=config, model_parameters=model.parameters())[0]
        torch.distributed.barrier()
        backend_of(engine)

    config = {"train_batch_size": 2, "optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
    assert failure(job).startswith("UnsupportedSetupError: DeepSpeed's pipeline parallelism")


def muon(stage):
    def build():
        torch.compiler.set_stance("force_eager")  # Compiling Muon's update would take a minute.
        return models.llama()

    own = {"optimizer": {"type": "Muon", "params": {"lr": "auto", "torch_adam": True}}}
    return {"deepspeed": zero_config(f"zero{stage}", reduce_scatter=False) | own, "model": build}


def test_muon_resumes_at_stage_3_and_its_momentum_is_not_misplaced_at_stage_2(tmp_path):
    check_exact_resume(tmp_path, "zero3", **muon(3))
    run(lambda: train_stock(tmp_path / "stock", "zero2", max_steps=3, **muon(2)) and None)
    for folder, stage in (("whole", 2), ("stock", 3)):
        options = {"resume": tmp_path / folder / "checkpoint-3", **muon(stage)}
        error = failure(functools.partial(train, tmp_path / "moved", f"zero{stage}", **options))
        assert error.startswith("OptimizerMismatchError")
        assert "not element-wise" in error
