"""Tensor and expert parallelism keep the promises that FSDP does."""

import peft
import pytest
import torch

from tests.support import models, parallel
from tests.support.training import assert_close, assert_opens, check_exact_resume, reference, trained
from trainer_fsdp_fix.hf.compat import IS_V5

pytestmark = [pytest.mark.training, pytest.mark.skipif(not IS_V5, reason="needs a DistributedConfig")]


@pytest.mark.parametrize(
    ("backend", "build"),
    [
        ("tp", parallel.llama),
        ("tp", parallel.packed),
        ("tp", parallel.moe),
        ("tp4", parallel.llama),
        ("fsdp-tp", parallel.llama),
        ("fsdp-tp", parallel.packed),
        ("hsdp-tp", parallel.llama),
        ("ep", parallel.moe),
        ("fsdp-ep", parallel.moe),
        ("fsdp-tp-ep", parallel.moe),
        ("zero2-tp", parallel.llama),
        ("zero3-tp", parallel.llama),
        ("zero2-tp", parallel.packed),
    ],
)
def test_resumes_exactly_with_dropout_and_opens(tmp_path, backend, build):
    whole = check_exact_resume(tmp_path, backend, model=parallel.on_load(backend, build, dropout=0.3))
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits)


@pytest.mark.parametrize("backend", ["tp", "fsdp-tp"])
def test_lora(tmp_path, backend):
    def build():
        config = models.lora_config(target_modules=["q_proj", "o_proj"])
        return peft.get_peft_model(parallel.on_load(backend, parallel.llama)(), config)

    whole = check_exact_resume(tmp_path, backend, model=build)
    model = peft.PeftModel.from_pretrained(
        parallel.on_load("single", parallel.llama)(), tmp_path / "whole/checkpoint-6"
    )
    torch.testing.assert_close(models.logits_of(model), whole[0].logits)


@pytest.mark.parametrize(
    ("first", "second", "build"),
    [
        ("tp", "tp4", parallel.llama),
        ("fsdp-tp", "single", parallel.packed),
        ("single", "fsdp-tp", parallel.packed),
        ("tp", "zero3", parallel.llama),
        ("zero2-tp", "tp", parallel.llama),
        ("fsdp2", "zero3-tp", parallel.llama),
        ("ep", "fsdp1", parallel.moe),
        ("tp", "fsdp-tp-ep", parallel.moe),
    ],
)
def test_a_checkpoint_moves_between_layouts_with_its_optimizer(tmp_path, first, second, build):
    whole = reference(tmp_path / "whole", "single", model=parallel.on_load("single", build))
    trained(tmp_path / "parts", first, model=parallel.on_load(first, build), stop=3)
    resumed = trained(tmp_path / "parts", second, model=parallel.on_load(second, build), resume=True)
    assert_close(resumed, whole, tolerance=1e-4)
    assert not [text for result in resumed for text in result.warnings if "batch" in text]
