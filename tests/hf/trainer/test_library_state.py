"""The state that PEFT's pruning adapters keep outside their weights."""

import peft
import pytest
import torch
from transformers import TrainerCallback, set_seed

from tests.support import models
from tests.support.training import assert_same, names_in, trained

pytestmark = pytest.mark.training

TARGETS = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}


class Allocate(TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **kwargs):
        model.base_model.update_and_allocate(state.global_step)


def adalora():
    config = peft.AdaLoraConfig(init_r=8, target_r=3, tinit=1, tfinal=3, total_step=9, **TARGETS)
    return peft.get_peft_model(models.llama(), config)


def adamss():
    schedule = {"init_warmup": 1, "final_warmup": 6, "mask_interval": 2, "asa_target_subspaces": 2}
    config = peft.AdamssConfig(r=6, num_subspaces=3, subspace_rank=1, use_asa=True, **schedule, **TARGETS)
    return peft.get_peft_model(models.llama(), config)


@pytest.mark.parametrize(
    ("model", "backend"),
    [
        pytest.param(adalora, "ddp", marks=pytest.mark.core),
        pytest.param(adamss, "single", marks=pytest.mark.skipif(not hasattr(peft, "AdamssConfig"), reason="too old")),
    ],
)
@pytest.mark.slow_cases("adamss-single")
def test_pruning_goes_on_exactly_in_its_middle_and_after_its_end(tmp_path, model, backend):
    options = {"model": model, "given": {"callbacks": [Allocate()]}, "max_steps": 9, "save_steps": 1}
    whole = trained(tmp_path, backend, **options)
    assert names_in(tmp_path / "checkpoint-5/registered") == [f"peft.{model.__name__}_state"]
    set_seed(0)
    opened = peft.PeftModel.from_pretrained(models.llama(), tmp_path / "checkpoint-9")
    torch.testing.assert_close(models.logits_of(opened), whole[0].logits)
    for step in (5, 8):
        resumed = trained(tmp_path, backend, resume=str(tmp_path / f"checkpoint-{step}"), **options)
        assert_same(resumed, whole, resumed_at=step)
