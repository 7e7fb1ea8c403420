"""Makes lm-evaluation-harness's `hf` model sharded when `--fsdp_safe` is given under an FSDP launch."""

import functools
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
from trainer_fsdp_fix.hf.inference.sharded_inference import sharded_inference
from trainer_fsdp_fix.hf.patches.cpu_sharding import enable_cpu_sharding
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.hf.weights.load_pretrained import load_pretrained
from trainer_fsdp_fix.messages import logger

_UNSUPPORTED = (
    *("parallelize", "tp_plan", "peft", "delta", "subfolder"),
    *("autogptq", "gptqmodel", "gguf_file", "quantization_config", "load_in_4bit", "load_in_8bit"),
)


def patch(module: Any) -> None:
    """`module` is `lm_eval.models.huggingface`, which has no other way in."""
    if not (flags.is_on() and int(os.environ.get("WORLD_SIZE", 1)) > 1):
        return
    if not torch.cuda.is_available():
        enable_cpu_sharding()
    upstream_init = module.HFLM.__init__

    @functools.wraps(upstream_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        upstream_init(self, *args, **kwargs)
        self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes

    module.HFLM.__init__, module.HFLM._create_model = init, _create_model
    for name in ("loglikelihood", "loglikelihood_rolling", "generate_until"):
        setattr(module.HFLM, name, _with_uneven_work(getattr(module.HFLM, name)))


def _create_model(self: Any, pretrained: str, revision: str | None = None, dtype: Any = "auto", **options: Any) -> None:
    """The shards are FSDP2's whichever version was asked for, since only `sharded_inference` ever reads them."""
    if given := [name for name in _UNSUPPORTED if options.get(name)]:
        raise UnsupportedSetupError(
            f"{', '.join(given)} cannot be combined with --fsdp_safe. Leave out one or the other."
        )
    flags.note_honoured()
    settings = {name: options[name] for name in ("trust_remote_code", "attn_implementation") if options.get(name)}
    dtype = self.config.dtype if dtype in ("auto", None) else parse_dtype(dtype)
    with init_empty_weights(include_buffers=False):
        model = self.AUTO_MODEL_CLASS.from_config(self.config, dtype=dtype or torch.float32, **settings)
    model.tie_weights()
    names = set(model._no_split_modules or ())
    for block in [module for module in model.modules() if type(module).__name__ in names][::-1]:
        fully_shard(block)
    fully_shard(model)
    load_pretrained(model, pretrained, revision=revision)
    compat.load_generation_config(model, pretrained, revision)
    self._model = model
    if self.accelerator.is_main_process:
        logger.warning(
            "%s is sharded over %d ranks, which split the documents.", pretrained, self.accelerator.num_processes
        )


def _with_uneven_work(method: Any) -> Any:
    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        model: nn.Module = self.model
        # Told that it is alone, the harness leaves out the collectives with which it evens out the ranks' work.
        with sharded_inference(model), replaced(self, "_world_size", 1):
            return method(self, *args, **kwargs)

    return call
