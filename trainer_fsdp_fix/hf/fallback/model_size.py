"""Measures a model for the memory estimate. Its parameters may be on the meta device, or partitioned by ZeRO-3."""

from typing import Any

from torch import nn

from trainer_fsdp_fix.backends.zero import full_numel
from trainer_fsdp_fix.hf.fallback.activations import TokenWidths
from trainer_fsdp_fix.hf.fallback.memory_estimate import ModelSize


def describe_model(model: nn.Module) -> ModelSize:
    """Count a model's parameters."""
    params = list(model.parameters())
    frozen = [param for param in params if not param.requires_grad and not _is_4_bit(param)]
    frozen_count = sum(map(_count, frozen))
    frozen_bytes = sum(_count(param) * param.element_size() for param in frozen)
    largest_tensor = max(map(_count, params), default=0)
    return ModelSize(
        total=max(1, sum(map(_count, params))),  # The estimate divides by it.
        trainable=sum(_count(param) for param in params if param.requires_grad),
        largest_layer=max([largest_tensor, *(sum(map(_count, layer.parameters())) for layer in layers_of(model))]),
        largest_tensor=largest_tensor,
        quantized=sum(_count(param) for param in params if _is_4_bit(param)),
        frozen_value_bytes=frozen_bytes / frozen_count if frozen else 2,
    )


def describe_widths(model: Any) -> TokenWidths:
    """Return how many values one token has in each part of a transformers model. Only its active experts count."""
    config, layers = model.config.get_text_config(), layers_of(model)
    features, active = 0.0, config_size(config, "num_experts_per_tok") or 1
    for layer in layers:
        separate_experts = max(map(len, expert_lists(layer)), default=active)
        for name, param in layer.named_parameters():
            if "experts" not in name.split("."):
                features += sum(param.shape[:2]) if param.dim() > 1 else 0
            elif param.dim() > 1:  # Each expert has its own matrices, or one tensor stacks those of all.
                features += sum(param.shape[-2:]) * active / (separate_experts if param.dim() == 2 else 1)
    hidden, heads = config_size(config, "hidden_size"), config_size(config, "num_attention_heads")
    head_width = config_size(config, "head_dim") or hidden // max(1, heads)
    keys = head_width * (config_size(config, "num_key_value_heads") or heads)
    # A config that names no class gives a model without its head.
    has_logits = model.get_output_embeddings() is not None or not model.config.architectures
    logits = config_size(config, "vocab_size") if has_logits else 0
    return TokenWidths(max(1, len(layers)), hidden, features, keys, logits)


def config_size(config: Any, name: str) -> int:
    """Return a size from a transformers config, or 0 if it has no single one of that name."""
    try:
        value = getattr(config, name, None)
    except RuntimeError:  # Some layers override it. The others have the stored value.
        value = config.to_dict().get(name)
    return value if isinstance(value, int) and value > 0 else 0


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Return the members of the outermost `ModuleList`s, which is where a transformer keeps its layers."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in layers_of(child)]


def expert_lists(model: nn.Module) -> list[nn.ModuleList | nn.ModuleDict]:
    """Return the containers in which a mixture of experts keeps each expert as a module of its own."""
    return [
        module
        for name, module in model.named_modules()
        if name.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict)
    ]


def _is_4_bit(param: nn.Parameter) -> bool:
    """Return whether bitsandbytes has packed a parameter, without importing it."""
    return getattr(param, "quant_state", None) is not None


def _count(param: nn.Parameter) -> int:
    return full_numel(param) * (2 * param.element_size() if _is_4_bit(param) else 1)
