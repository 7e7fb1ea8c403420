"""Slow imports and builds, done once here instead of in each forked rank. `python -m` it to compile DeepSpeed's ops."""

import contextlib
import functools
import importlib.metadata

import cpuinfo
import deepspeed
import transformers
from deepspeed.comm.torch import build_shm_op
from deepspeed.ops.op_builder import CPUAdamBuilder

from tests.support.device import ON_GPU
from trainer_fsdp_fix.hf.compat import IS_V5
from trainer_fsdp_fix.hf.patches import version_check

# Modules that the libraries import only once training starts.
IMPORTED_LATE = (
    "deepspeed.comm.mori",
    "deepspeed.module_inject.auto_ep_config",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.quantization.quantizer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "encodings.idna",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization",
    "torchdata.stateful_dataloader",
)

if not ON_GPU:  # With a GPU, these might initialise CUDA, which a fork cannot inherit.
    for module in IMPORTED_LATE:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
# The oldest DeepSpeed runs only the `core` tests, which offload nothing. That saves two minutes of compiling.
if deepspeed.__version__.startswith("0.16."):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It only speeds up a collective.
elif not ON_GPU:
    build_shm_op()
    CPUAdamBuilder().load(verbose=False)
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # py-cpuinfo takes a second.
cpuinfo.get_cpu_info()
# accelerate and transformers parse these packages' metadata at every question, which takes a tenth of a rank's time.
importlib.metadata.metadata = functools.cache(importlib.metadata.metadata)
importlib.metadata.version = functools.cache(importlib.metadata.version)
for package in ("accelerate", "datasets", "deepspeed", "peft", "torch", "transformers"):
    importlib.metadata.metadata(package)
    importlib.metadata.version(package)
version_check.check()
LOADED = [deepspeed, transformers.AutoTokenizer, transformers.T5ForConditionalGeneration]
LOADED += [transformers.MixtralForCausalLM, transformers.GPTNeoXForCausalLM]
if IS_V5:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")
