"""Makes lm-evaluation-harness's `hf` model sharded when `--fsdp_safe` is given to a launch of several ranks."""

import os
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.distributed.fsdp import fully_shard

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.config import parse_dtype
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.inference.sharded_adapter import adapter_config, with_adapter
from trainer_fsdp_fix.hf.inference.sharded_inference import sharded_inference
from trainer_fsdp_fix.hf.patches.cpu_sharding import enable_cpu_sharding
from trainer_fsdp_fix.hf.patches.lm_eval import patch_harness
from trainer_fsdp_fix.hf.weights.load_pretrained import load_pretrained
from trainer_fsdp_fix.messages import logger

_UNSUPPORTED_OPTIONS = (
    "parallelize",
    "tp_plan",
    "delta",
    "subfolder",
    "autogptq",
    "gptqmodel",
    "gguf_file",
    "quantization_config",
    "load_in_4bit",
    "load_in_8bit",
)


def shard_harness_if_asked() -> None:
    """Patch the harness if the flag is on and there are several ranks."""
    if not flags.is_on() or int(os.environ.get("WORLD_SIZE", 1)) <= 1:
        return
    if not torch.cuda.is_available():
        enable_cpu_sharding()
    patch_harness(_load_sharded_model, around_requests=sharded_inference)


def _load_sharded_model(
    harness: Any, pretrained: str, revision: str | None = None, dtype: Any = "auto", **options: Any
) -> nn.Module:
    """Build the harness's model, shard it and load this rank's shards. Every rank must call it.

    It uses FSDP2 whichever version the launcher asked for, since only `sharded_inference` ever reads the shards.
    """
    if given := [name for name in _UNSUPPORTED_OPTIONS if options.get(name)]:
        raise UnsupportedSetupError(
            f"{', '.join(given)} cannot be combined with --fsdp_safe. Leave out one or the other."
        )
    flags.note_honoured()
    adapter = options.get("peft")
    config = adapter_config(adapter, revision) if adapter else None  # It may refuse, so it comes before the load.
    settings = {name: options[name] for name in ("trust_remote_code", "attn_implementation") if options.get(name)}
    dtype = harness.config.dtype if dtype in ("auto", None) else parse_dtype(dtype)
    with init_empty_weights(include_buffers=False):
        model = harness.AUTO_MODEL_CLASS.from_config(harness.config, dtype=dtype or torch.float32, **settings)
    model.tie_weights()
    for layer in reversed(compat.layers_to_shard(model)):  # FSDP2 needs inner modules before outer ones.
        fully_shard(layer)
    fully_shard(model)
    load_pretrained(model, pretrained, revision=revision)
    compat.load_generation_config(model, pretrained, revision)
    if adapter:
        model = with_adapter(model, adapter, config, revision=revision, vocabulary=len(harness.tokenizer))
    if harness.accelerator.is_main_process:
        logger.warning(
            "%s is sharded over %d ranks, which split the documents.", pretrained, harness.accelerator.num_processes
        )
    return model
