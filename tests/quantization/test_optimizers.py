"""The 8-bit, 4-bit and paged optimizers of bitsandbytes and torchao."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from tests.formats.test_stored_checkpoints import counting
from tests.support import low_bit, models
from tests.support.backends import shape_of
from tests.support.commands import cli
from tests.support.held_writes import holding_back_writes
from tests.support.ranks import failure, run
from tests.support.training import (
    assert_close,
    assert_opens,
    assert_same,
    make_trainer,
    reference,
    train,
    trained,
)
from trainer_fsdp_fix.formats import manifest

pytestmark = low_bit.MARKS

PAGED_32 = {"model": low_bit.llama, "optim": "paged_adamw_32bit"}


@pytest.mark.parametrize(
    ("optim", "backend"),
    [
        ("adamw_bnb_8bit", "fsdp1"),
        ("paged_adamw_8bit", "zero2"),
        ("adamw_bnb_8bit", "ddp"),
        ("adamw_torch_8bit", "fsdp2"),
        ("adamw_torch_4bit", "fsdp1"),
    ],
)
def test_quantised_state_is_written_in_the_background_and_resumes_exactly(tmp_path, optim, backend):
    options = {"model": low_bit.llama, "optim": optim}

    whole = run(
        lambda: train(tmp_path, backend, given={"callbacks": [holding_back_writes(tmp_path, until=5)]}, **options),
        **shape_of(backend),
    )
    own = [load_file(path) for path in tmp_path.glob("checkpoint-3/optimizer/*.own.safetensors")]
    assert any(tensor.dtype == torch.uint8 for file in own for tensor in file.values())
    assert_same(trained(tmp_path, backend, resume=tmp_path / "checkpoint-3", **options), whole, resumed_at=3)
    assert_opens(tmp_path / "checkpoint-6", whole[0].logits)


def test_quantised_state_is_refused_on_another_layout(tmp_path):
    options = {"model": low_bit.llama, "optim": "adamw_bnb_8bit"}
    trained(tmp_path, "single", stop=3, **options)
    slots = {key.name for key in manifest.read(tmp_path / "checkpoint-3").tensors if key.slot == "state1"}
    assert "model.norm.weight" in slots, "a small tensor's moments are in fp32, and so are stored as shards"
    assert "model.layers.0.mlp.up_proj.weight" not in slots
    error = failure(lambda: train(tmp_path, "zero2", resume=True, **options))
    assert error.startswith("OptimizerMismatchError")
    assert "bitsandbytes.AdamW is not element-wise" in error


def test_32_bit_state_moves_to_other_backends_and_to_stock_trainer(tmp_path):
    whole = reference(tmp_path / "whole", "fsdp1", **PAGED_32)
    checkpoint = tmp_path / "whole/checkpoint-3"
    assert_same(trained(tmp_path / "same", "fsdp1", resume=checkpoint, **PAGED_32), whole, resumed_at=3)
    assert_close(trained(tmp_path / "other", "zero2", resume=checkpoint, **PAGED_32), whole, tolerance=1e-4)
    cli("export", checkpoint, tmp_path / "exported", "--resumable")

    def stock():
        options = PAGED_32 | {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
        trainer = make_trainer(tmp_path / "stock", "single", cls=Trainer, **options)
        trainer.train(str(tmp_path / "exported"))
        return models.logits_of(trainer.model)

    torch.testing.assert_close(run(stock, 1)[0], whole[0].logits, atol=1e-4, rtol=0)


def test_32_bit_state_stays_in_fp32_beside_bf16_weights(tmp_path):
    reference(tmp_path, "fsdp1", **PAGED_32)
    options = PAGED_32 | {"model": lambda: low_bit.llama().bfloat16()}
    (resumed,) = trained(tmp_path, "single", resume=tmp_path / "checkpoint-3", **options)
    assert {slots["state1"].dtype for slots in resumed.state["slots"]} == {torch.float32}


def test_torchs_adamw_does_not_take_the_state_of_its_namesake(tmp_path):
    reference(tmp_path, "fsdp1", **PAGED_32)
    error = failure(lambda: train(tmp_path, "single", resume=True, model=low_bit.llama), 1)
    assert "saved with bitsandbytes.AdamW, and this run uses AdamW" in error


@pytest.mark.parametrize("optim", ["paged_adamw_32bit", "paged_adamw_8bit"])
def test_a_paged_optimizer_allocates_the_moments_that_a_resume_fills(tmp_path, optim):
    """On a GPU, that puts them in unified memory. The optimizer's own `load_state_dict` does not."""
    options = {"model": functools.partial(low_bit.llama, vocab_size=1600), "optim": optim, "max_steps": 4}
    whole = trained(tmp_path, "single", **options)

    def job():
        import bitsandbytes

        allocate, allocated, optimizers = bitsandbytes.optim.AdamW.get_state_buffer, [], []

        def watched(optimizer, *args, **kwargs):
            optimizers.append(optimizer)
            allocated.append(allocate(optimizer, *args, **kwargs))
            return allocated[-1]

        bitsandbytes.optim.AdamW.get_state_buffer = watched
        result = train(tmp_path, "single", resume=tmp_path / "checkpoint-3", **options)
        (embedding,) = [param for param in optimizers[0].state if param.numel() >= 100_000]
        for slot in ("state1", "state2"):
            moment = optimizers[0].state[embedding][slot]
            assert any(moment is one for one in allocated)
            assert getattr(moment, "is_paged", False) == embedding.is_cuda
        return result

    assert_same(run(job, 1), whole, resumed_at=3)


def test_state_that_was_pickled_whole_still_resumes(tmp_path):
    stored = Path(__file__).parents[1] / "formats/2-pickled-bitsandbytes"
    shutil.copytree(stored / "checkpoint-3", tmp_path / "checkpoint-3")

    def job():
        import bitsandbytes

        given = {"optimizer_cls_and_kwargs": (bitsandbytes.optim.AdamW8bit, {"lr": 1e-2, "min_8bit_size": 200})}
        return train(tmp_path, "single", resume=True, data=counting, given=given)

    (resumed,) = run(job, 1)
    assert resumed.first_step == 3
    assert {slots["state1"].dtype for slots in resumed.state["slots"]} == {torch.uint8, torch.float32}
    expected = torch.tensor(json.loads((stored / "logits.json").read_text()))
    torch.testing.assert_close(resumed.logits[0, -1], expected, atol=5e-3, rtol=0)
