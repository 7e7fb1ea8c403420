"""Slow imports and builds, done once here instead of in each forked rank. `python -m` it to compile DeepSpeed's ops."""

import functools

import cpuinfo
import deepspeed.runtime.zero.muon.muon_optimizer
import transformers
from deepspeed.comm.torch import build_shm_op
from deepspeed.ops.op_builder import CPUAdamBuilder

from trainer_fsdp_fix.hf.compat import IS_V5

build_shm_op()
CPUAdamBuilder().load(verbose=False)
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # py-cpuinfo takes a second.
cpuinfo.get_cpu_info()
LOADED = [deepspeed, transformers.AutoTokenizer, transformers.T5ForConditionalGeneration]
LOADED += [transformers.MixtralForCausalLM, transformers.GPTNeoXForCausalLM]
if IS_V5:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")
