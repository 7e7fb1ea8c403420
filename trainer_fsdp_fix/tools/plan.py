"""`plan`: estimates the memory that each strategy needs for a model."""

from torch import nn
from transformers.pytorch_utils import Conv1D


def lora_parameters(model: nn.Module, rank: int) -> int:
    """How many parameters LoRA adds if it targets every linear layer in the blocks."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    layers = {layer for blocks in lists for layer in blocks.modules() if isinstance(layer, nn.Linear | Conv1D)}
    return rank * sum(sum(layer.weight.shape) for layer in layers)
