"""Builds a meta model, which has shapes and no data, from a transformers config."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel


def meta_model(name: str | Path) -> Any:
    """Build the model that a Hub name or a folder describes, on the meta device. No code from there is run."""
    # A config may name an attention kernel that is not installed, or one to be fetched from the Hub.
    config = AutoConfig.from_pretrained(name, trust_remote_code=False, attn_implementation="eager")
    model_class = _model_class(config)
    with torch.device("meta"):
        return AutoModel.from_config(config) if model_class is None else model_class(config)


def meta_model_or_none(folder: Path) -> Any:
    """Return the meta model for a folder, or `None` if it has no config, needs remote code or cannot be built."""
    try:
        return meta_model(folder)
    except Exception:  # A model's constructor may raise anything, for a missing library or a config that it rejects.
        return None


def _model_class(config: Any) -> Any:
    """Return the first class in `config.architectures` that transformers has, or `None`."""
    for architecture in config.architectures or ():
        class_name = architecture.removeprefix("FSDP")  # FSDP2 gives a model a subclass, whose name may be saved.
        if hasattr(transformers, class_name):
            return getattr(transformers, class_name)
    return None
