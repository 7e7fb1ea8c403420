"""Works out which files PEFT saves a model's adapters in, and which live tensors they hold.

Adapters come in two forms: a `PeftModel` wraps the base model, and `add_adapter` or `load_adapter` puts them into a
transformers model, which this package calls native. peft is optional, so it is imported only for a model that uses it.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.weights.tracing import Provenance, trace

HARMLESS_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of LoRA's `init_lora_weights` that leave the base model's weights alone."""
# `save_pretrained` names a native adapter's tensors as a `PeftModel` would, so that PEFT can load them.
_WRAPPER_PREFIX = "base_model.model."


def trace_adapter_files(
    model: Any, tensors: Mapping[str, torch.Tensor], inputs: Mapping[str, torch.Tensor]
) -> dict[str, dict[str, Provenance]]:
    """Return the provenance of each tensor that `save_pretrained` would write, by file and by stored name.

    `model` is an unwrapped copy made of the meta `tensors`. `inputs` are the same tensors, each under one name only.
    """
    if not compat.is_peft_wrapper(model):  # transformers saves only the active adapter.
        provenances = trace(lambda: model.get_adapter_state_dict(state_dict=dict(tensors)), inputs)
        return {ADAPTER_SAFE_WEIGHTS_NAME: {_WRAPPER_PREFIX + name: found for name, found in provenances.items()}}

    from peft import get_peft_model_state_dict

    by_file = {}
    for adapter in model.peft_config:
        select = functools.partial(get_peft_model_state_dict, model, state_dict=dict(tensors), adapter_name=adapter)
        path = ADAPTER_SAFE_WEIGHTS_NAME if adapter == "default" else f"{adapter}/{ADAPTER_SAFE_WEIGHTS_NAME}"
        by_file[path] = trace(select, inputs)
    return by_file


def saves_computed_values(model: Any) -> bool:
    """Return whether what an adapter saves depends on its weights' values, which tracing meta tensors cannot tell.

    Prompt learning saves the output of its encoder, and AdaLoRA drops the ranks that it has pruned.
    """
    return any(config.is_prompt_learning or config.peft_type == "ADALORA" for config in model.peft_config.values())


def wrapper_overrides_save_pretrained(model: Any) -> bool:
    """Return whether a `PeftModel` is of a subclass with a `save_pretrained` of its own."""
    from peft import PeftModel

    return type(model).save_pretrained is not PeftModel.save_pretrained


def active_native_adapters(model: Any) -> tuple[str, ...]:
    """Return the names of a transformers model's active adapters. Any other model has none."""
    return tuple(model.active_adapters()) if compat.has_native_adapter(model) else ()
