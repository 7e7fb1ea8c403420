"""Tensor and expert parallelism: the layouts that the tests run, and models that suit them."""

import functools
import math
import os
from pathlib import Path

import transformers
from filelock import FileLock

from tests.support import models

LAYOUTS = {
    "tp": {"tp_size": 2},
    "tp4": {"tp_size": 4},
    "fsdp-tp": {"fsdp_size": 2, "tp_size": 2},
    "hsdp-tp": {"dp_replicate_size": 2, "fsdp_size": 2, "tp_size": 2},
    "ep": {"fsdp_size": 2, "ep_size": 2},
    "fsdp-ep": {"fsdp_size": 4, "ep_size": 2},
    "fsdp-tp-ep": {"fsdp_size": 2, "tp_size": 2, "ep_size": 2},
}
HEADS = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 4}


def ranks_of(layout):
    return math.prod(size for name, size in LAYOUTS[layout].items() if name != "ep_size")


def llama(dropout=0.0):
    """Tied, with two heads for keys, and with a vocabulary and an MLP that no number of ranks divides."""
    return models.llama(dropout, **HEADS | {"num_key_value_heads": 2})


def packed(dropout=0.0):
    """Its MLP has one weight for the gate and the up projection."""
    sizes = models.SIZES | HEADS | {"intermediate_size": 22, "pad_token_id": None, "attention_dropout": dropout}
    return transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes))


def moe(dropout=0.0):
    sizes = models.SIZES | HEADS | {"intermediate_size": 32, "attention_dropout": dropout}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_local_experts=4))


def on_load(layout, build, **options):
    """Returns a function that loads what `build(**options)` makes, in a layout or else unsharded."""
    return functools.partial(_load, LAYOUTS.get(layout), build, options)


def _load(sizes, build, options):
    folder = Path(os.environ["TEST_REFERENCE_RUNS"], "-".join(map(str, (build.__name__, *options.values()))))
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            transformers.set_seed(0)
            model = build(**options)
            model.should_save_on_this_rank = lambda _: True
            model.save_pretrained(folder)
    config = {"distributed_config": transformers.distributed.DistributedConfig(**sizes)} if sizes else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **config)
