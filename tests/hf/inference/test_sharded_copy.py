"""`sharded_copy`, against one process."""

import pytest
import torch
from accelerate import Accelerator
from transformers import set_seed

from tests.support import models
from tests.support.backends import BACKENDS, accelerator_options, live_backend
from tests.support.device import allow_sharding
from tests.support.ranks import run
from trainer_fsdp_fix import sharded_copy

pytestmark = pytest.mark.training


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2", "zero3"])
def test_evaluate_extend_and_train_in_a_custom_loop(backend):
    def job(backend):
        allow_sharding()
        accelerator = Accelerator(**accelerator_options(backend))
        set_seed(0)
        model = models.llama()
        with sharded_copy(accelerator, model) as copy:
            assert live_backend(copy) == BACKENDS[backend].live
            before = models.logits_of(copy)
        model = models.add_lora(model)
        model, optimizer = accelerator.prepare(
            model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=5)
        )
        probe = models.PROBE.to(accelerator.device)
        accelerator.backward(model(input_ids=probe, labels=probe).loss)
        optimizer.step()
        return before, models.logits_of(model)

    expected = run(lambda: job("single"), 1)[0]
    assert not torch.allclose(*expected)
    torch.testing.assert_close(run(lambda: job(backend)), [expected] * 2)
