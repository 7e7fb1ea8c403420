"""What is particular to DeepSpeed's AutoTP."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import models, parallel
from tests.support.backends import zero_config
from tests.support.parallel import moe, on_load, slow, untied
from tests.support.ranks import failure, run
from tests.support.training import assert_close, assert_opens, check_exact_resume, make_trainer, trained
from trainer_fsdp_fix import UnsupportedSetupError, sharded_inference

pytestmark = parallel.MARKS


@pytest.mark.parametrize("backend", ["zero2-tp", slow("zero3-tp")])
def test_a_model_stays_cut_without_its_engine(tmp_path, backend):
    def job():
        first = make_trainer(tmp_path / "first", backend, model=on_load("single", untied), max_steps=2)
        first.train()
        loss, logits = first.evaluate()["eval_loss"], models.logits_of(first.model)
        with pytest.raises(UnsupportedSetupError, match="cannot run"), sharded_inference(first.model):
            pass
        second = make_trainer(tmp_path / "second", backend, model=lambda: first.model, learning_rate=0.0, max_steps=1)
        second.save_model(tmp_path / "saved")
        assert second.evaluate()["eval_loss"] == pytest.approx(loss)
        second.train()
        return parallel.whole_logits(logits)

    logits = run(job, 4)[0]
    assert_opens(tmp_path / "saved", logits)
    before, after = (tmp_path / one / "model.safetensors" for one in ("first/checkpoint-2", "second/checkpoint-1"))
    torch.testing.assert_close(load_file(after), load_file(before), rtol=0, atol=0)


@pytest.mark.parametrize(("build", "options"), [(untied, {"vocabulary": 1001}), slow(moe, {})])
def test_zero_cuts_a_replicated_weight_at_different_places(tmp_path, build, options):
    """An uneven cut gives the ranks of a group flat buffers of different lengths."""
    model = on_load("single", build, **options)
    whole = check_exact_resume(tmp_path, "zero2-tp", model=model)
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits)
    resumed = trained(tmp_path / "one", "single", model=model, resume=str(tmp_path / "whole/checkpoint-3"))
    assert_close(resumed, whole, tolerance=1e-4)


@pytest.mark.slow
def test_16_bits_without_zero_are_refused_by_name(tmp_path):
    def job():
        options = {"deepspeed": zero_config("zero2-tp", stage=0), "bf16": True}
        trainer = make_trainer(tmp_path, "zero2-tp", model=on_load("single", untied), **options)
        trainer.callback_handler.callbacks.pop()  # It asserts stage 2.
        trainer.train()

    assert "DeepSpeed's FP16_UnfusedOptimizer cannot be saved" in failure(job, 4)
