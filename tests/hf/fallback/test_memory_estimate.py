"""Estimates of memory and of a checkpoint's size."""

import pytest

from tests.support import models
from tests.support.ranks import run
from tests.support.training import make_trainer
from trainer_fsdp_fix.hf.fallback import memory_estimate
from trainer_fsdp_fix.hf.fallback.hardware import describe_model

pytestmark = pytest.mark.training


@pytest.mark.parametrize(
    ("backend", "way"), [("ddp", "ddp"), ("fsdp2", "fsdp"), ("zero2", "zero2"), ("zero3", "zero3")]
)
def test_the_estimate_against_measured_state(tmp_path, backend, way):
    def build():
        return models.llama(hidden_size=64, intermediate_size=128, tie_word_embeddings=False)

    def job():
        trainer = make_trainer(tmp_path, backend, model=build, max_steps=1, bf16=backend.startswith("zero"))
        trainer.train()
        context = trainer._fsdp_safe.context
        weights = [weight.data for weight in context.model().weights]
        halves = [weight.data for weight in context.model_to_export().weights] if backend.startswith("zero") else []
        slots = [shard.data for shard in context.optimizer().shards("optimizer")]
        gradients = sum(tensor.numel() for tensor in weights) * (2 if halves else 4)  # They exist only during a step.
        return sum(tensor.nbytes for tensor in (*weights, *halves, *slots)) + gradients

    size = describe_model(build(), 2)
    hardware = memory_estimate.Hardware((), 0, 0, 2, 2)
    assert run(job)[0] == pytest.approx(
        memory_estimate.estimate(way, memory_estimate.ModelSize(size.total, size.total, 0), hardware).gpu, rel=0.02
    )
    on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert on_disk == pytest.approx(memory_estimate.checkpoint_size(size), rel=0.02)
