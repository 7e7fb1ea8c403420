"""Tensor and expert parallelism: the layouts that the tests run, and models that suit them."""

import functools
import math
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from filelock import FileLock

from tests.support import models
from trainer_fsdp_fix.hf.compat import IS_V5

LAYOUTS = {
    "tp": {"tp_size": 2},
    "tp4": {"tp_size": 4},
    "fsdp-tp": {"fsdp_size": 2, "tp_size": 2},
    "hsdp-tp": {"dp_replicate_size": 2, "fsdp_size": 2, "tp_size": 2},
    "ep": {"fsdp_size": 2, "ep_size": 2},
    "fsdp-ep": {"fsdp_size": 4, "ep_size": 2},
    "fsdp-tp-ep": {"fsdp_size": 2, "tp_size": 2, "ep_size": 4},
}
HEADS = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 4}
PACKED_PLAN = {"model.layers.*.mlp.gate_up_proj": "packed_colwise", "model.layers.*.mlp.down_proj": "rowwise"}
REPEATED_HEADS_PLAN = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "kv"}
PACKED_LAYERS = [
    {"patterns": [r".*\.gate_up_proj\.weight$"], "partition_type": "column", "shape": [2, -1], "partition_dim": 0},
    {"patterns": [r".*\.down_proj\.weight$"], "partition_type": "row"},
]
MARKS = [pytest.mark.training, pytest.mark.skipif(not IS_V5, reason="needs a DistributedConfig")]


def ranks_of(layout):
    return math.prod(size for name, size in LAYOUTS[layout].items() if name != "ep_size")


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def llama(dropout=0.0):
    """Tied, with two heads for keys, and with a vocabulary and an MLP that no number of ranks divides."""
    return models.llama(dropout, **HEADS | {"num_key_value_heads": 2})


def even(dropout=0.0):
    """Under AutoTP, stock cannot gather predictions whose vocabulary is cut unevenly."""
    return models.llama(dropout, **HEADS | {"vocab_size": models.VOCABULARY + 1})


def untied(vocabulary=38):
    return models.llama(**HEADS | {"vocab_size": vocabulary, "intermediate_size": 32, "tie_word_embeddings": False})


def packed(dropout=0.0):
    """Its MLP has one weight for the gate and the up projection, of which each rank gets two ranges of rows."""
    sizes = models.SIZES | HEADS | {"intermediate_size": 24, "pad_token_id": None, "attention_dropout": dropout}
    return transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes))


def moe(dropout=0.0):
    sizes = models.SIZES | HEADS | {"intermediate_size": 32, "attention_dropout": dropout}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_local_experts=4))


def on_load(layout, build=llama, **options):
    """Returns a function that loads what `build(**options)` makes, in a layout or else unsharded."""
    return functools.partial(_load, layout, build, options)


def distributed(**sizes):
    return {"distributed_config": transformers.distributed.DistributedConfig(**sizes)}


def pretrained(build=llama, **options):
    """The folder of a model, which is made once for all tests."""
    folder = Path(os.environ["TEST_REFERENCE_RUNS"], "-".join(map(str, (build.__name__, *options.values()))))
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            transformers.set_seed(0)
            model = build(**options)
            model.should_save_on_this_rank = lambda _: True
            model.save_pretrained(folder)
    return folder


def _load(layout, build, options):
    if not (sizes := LAYOUTS.get(layout)):
        transformers.set_seed(0)
        return build(**options)
    if build is packed:
        sizes = sizes | {"tp_plan": PACKED_PLAN}
    elif sizes.get("tp_size") == 4:
        sizes = sizes | {"tp_plan": REPEATED_HEADS_PLAN}
    return load_sharded(pretrained(build, **options), **sizes)


def load_sharded(folder, **sizes):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **distributed(**sizes))
    dist.barrier()  # Rank 0 hosts the store, and must not be refused and exit while another rank is connecting.
    return model


def whole_logits(logits):
    """AutoTP leaves each of a pair of ranks with a part of the vocabulary."""
    if logits.shape[-1] >= models.VOCABULARY:
        return logits
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, logits)
    return torch.cat(parts[dist.get_rank() // 2 * 2 :][:2], -1)
