"""Shards a model without a trainer."""

import torch
from accelerate import Accelerator
from torch.distributed.fsdp import fully_shard
from transformers import set_seed

from tests.support.backends import BACKENDS, accelerator_options, live_backend
from tests.support.device import allow_sharding, join_ranks
from tests.support.ranks import rank


def sharded(build, backend="meta"):
    """Each rank starts from other random weights, so that whatever is not loaded shows."""
    allow_sharding()
    if backend == "meta":
        join_ranks()
        with torch.device("meta"):
            model = build()
        for block in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
            fully_shard(block)
        assert live_backend(fully_shard(model)) == "FSDP2"
        return model
    accelerator = Accelerator(**accelerator_options(backend))
    set_seed(50 + rank())
    model = build()
    model = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))[0]
    assert live_backend(model) == BACKENDS[backend].live
    return model
