"""`sharded_inference`, against one process."""

import os

import pytest
import torch
from accelerate import Accelerator
from torch.distributed.fsdp import fully_shard
from transformers import set_seed

from tests.support import models
from tests.support.backends import BACKENDS, accelerator_options, live_backend, shape_of
from tests.support.device import DEVICE, allow_sharding
from tests.support.ranks import launch, rank, run
from trainer_fsdp_fix import sharded_inference


def prepared(backend, policy="TRANSFORMER_BASED_WRAP"):
    allow_sharding()
    os.environ["FSDP_MIN_NUM_PARAMS"] = "100"
    accelerator = Accelerator(**accelerator_options(backend, policy))
    set_seed(0)
    model = models.llama(tie_word_embeddings=policy != "SIZE_BASED_WRAP")
    if (backend, policy) == ("fsdp2", "SIZE_BASED_WRAP"):  # accelerate would wrap the list of layers too, and fail.
        for module in [one for one in model.modules() if isinstance(one, torch.nn.Linear | torch.nn.Embedding)]:
            fully_shard(module)
        fully_shard(model)
    model = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))[0]
    assert live_backend(model) == BACKENDS[backend].live
    model.eval()
    return model


def uneven_work(model, worker, probe=models.PROBE):
    """Worker 2 does nothing."""
    logits = [model(input_ids=probe[:, : 2 + call]).logits.detach() for call in range([3, 1, 0, 2][worker])]
    lengths = [[2], [5, 1], [], []][worker]
    return logits, [model.generate(probe[:1], max_new_tokens=length).tolist() for length in lengths]


@pytest.mark.parametrize(
    ("backend", "policy"),
    [
        *(
            (name, policy)
            for name in ("fsdp1-flat", "fsdp2")
            for policy in ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP")
        ),
        *((name, "TRANSFORMER_BASED_WRAP") for name in ("zero3", "hybrid")),
    ],
)
def test_uneven_work(backend, policy):
    def job():
        model = prepared(backend, policy)
        before = models.logits_of(model)
        with sharded_inference(model) as unwrapped:
            results = uneven_work(model, rank(), models.PROBE.to(DEVICE))
            assert unwrapped.model.layers[0].mlp.up_proj.weight.untyped_storage().nbytes() == 4, (
                "a block stayed gathered"
            )
        assert torch.equal(models.logits_of(model), before)
        return results

    set_seed(0)
    reference = models.llama(tie_word_embeddings=policy != "SIZE_BASED_WRAP").eval()
    for worker, (logits, tokens) in enumerate(run(job, **shape_of(backend) if backend == "hybrid" else {"ranks": 3})):
        expected = uneven_work(reference, worker)
        torch.testing.assert_close(logits, expected[0])
        assert tokens == expected[1]


def test_an_exception_on_one_rank_ends_all():
    def job():
        with sharded_inference(model := prepared("fsdp2")):
            if rank() == 1:
                model(input_ids=models.PROBE + 1000)
            while rank() == 0:
                model(input_ids=models.PROBE)

    errors = [outcome.error for outcome in launch(job, 3, timeout=40)]
    assert errors[1].startswith("IndexError")
    assert errors[0] == errors[2]
    assert "rank 1 on" in errors[0]
