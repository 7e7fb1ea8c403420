"""PEFT: checkpoints hold the adapters only, and resume exactly."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import set_seed

from tests.support import models
from tests.support.ranks import run
from tests.support.training import assert_close, check_exact_resume, make_trainer, result_of, trained


def base():
    set_seed(0)
    return models.llama()


def assert_adapter_loads(folder, logits):
    assert not list(folder.glob("model*.safetensors"))
    torch.testing.assert_close(models.logits_of(peft.PeftModel.from_pretrained(base(), folder)), logits)


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1", "fsdp1-flat", "ddp", "zero2", "zero3"])
def test_lora_with_modules_to_save(tmp_path, backend):
    whole = check_exact_resume(tmp_path, backend, model=lambda: models.lora(lora_dropout=0.2, modules_to_save=["norm"]))
    assert_adapter_loads(tmp_path / "whole/checkpoint-6", whole[0].logits)


@pytest.mark.core
def test_size_follows_the_trainable_part_and_moves_between_backends(tmp_path):
    whole = trained(tmp_path, "fsdp2", model=models.lora)
    trainable = sum(param.numel() for param in models.lora().parameters() if param.requires_grad)
    stored = [load_file(path) for path in (tmp_path / "checkpoint-3").rglob("*.safetensors")]
    assert sum(tensor.numel() for file in stored for tensor in file.values()) == 3 * trainable
    assert_adapter_loads(tmp_path / "checkpoint-6", whole[0].logits)
    assert_close(trained(tmp_path, "fsdp1", ranks=3, model=models.lora, resume=tmp_path / "checkpoint-3"), whole)


def test_several_adapters(tmp_path):
    def two_adapters():
        model = models.lora()
        model.add_adapter("second", models.lora_config(r=2, init_lora_weights=False))
        model.set_adapter("second")
        return model

    whole = check_exact_resume(tmp_path, "fsdp2", model=two_adapters)
    assert_adapter_loads(tmp_path / "whole/checkpoint-6/second", whole[0].logits)
    assert_adapter_loads(tmp_path / "whole/checkpoint-6", models.logits_of(base()))


def test_adapter_added_to_the_model_itself(tmp_path):
    def with_adapter():
        model = models.llama()
        model.add_adapter(models.lora_config())
        return model

    whole = check_exact_resume(tmp_path, "fsdp2", model=with_adapter)
    assert_adapter_loads(tmp_path / "whole/checkpoint-6", whole[0].logits)


@pytest.mark.parametrize("backend", ["single", "fsdp1"])
def test_prompt_tuning(tmp_path, backend):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    whole = check_exact_resume(tmp_path, backend, model=lambda: peft.get_peft_model(models.llama(), config))
    assert_adapter_loads(tmp_path / "whole/checkpoint-6", whole[0].logits)


def test_save_model_writes_the_adapter(tmp_path):
    def job():
        trainer = make_trainer(tmp_path, "fsdp1", model=models.lora, max_steps=2, save_strategy="no")
        trainer.train()
        trainer.save_model()
        return result_of(trainer, "fsdp1").logits

    logits = run(job)[0]
    assert_adapter_loads(tmp_path, logits)
