"""Models for the tests with bitsandbytes and torchao, which `make test-lowbit` puts on the path."""

import importlib.util

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed

from tests.support import models
from tests.support.device import ON_GPU

# The libraries quantise the state of a tensor with at least 4,096 elements.
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}

_ARE_INSTALLED = all(map(importlib.util.find_spec, ("bitsandbytes", "torchao")))
MARKS = [pytest.mark.training, pytest.mark.skipif(not _ARE_INSTALLED, reason="runs in `make test-lowbit`")]

# With a GPU they initialise CUDA, which a forked rank cannot inherit.
if _ARE_INSTALLED and not ON_GPU:
    importlib.import_module("bitsandbytes")
    importlib.import_module("torchao.optim")


def llama(**changes):
    torch.compiler.set_stance("force_eager")  # torchao would compile its update for each shape, in each rank.
    return models.llama(**SIZES | changes)


def save_base(folder, seed=0):
    set_seed(seed)
    llama(tie_word_embeddings=False).save_pretrained(folder)
    return folder


def quantized(base, storage=torch.uint8, dtype=torch.float32, **changes):
    """The model in `base`, with its linear layers in NF4 and packed into tensors of the type `storage`."""
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=storage, **settings | changes)
    return without_repacking(AutoModelForCausalLM.from_pretrained(base, quantization_config=config, dtype=dtype))


def qlora(base, storage=torch.uint8, dtype=torch.float32):
    config = models.lora_config(target_modules="all-linear")
    return peft.get_peft_model(quantized(base, storage, dtype), config, autocast_adapter_dtype=False)


def without_repacking(model):
    """On some processors, an evaluation would repack the weights for a kernel that cannot train."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model
