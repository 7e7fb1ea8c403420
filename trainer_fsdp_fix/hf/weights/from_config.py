"""Models without weights, built from a config."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel


def meta_model(name: str | Path) -> Any:
    """The model that a Hub name or a folder describes, on the meta device. No code from there is run."""
    # A config may name an attention kernel that is not installed, or one to be fetched from the Hub.
    config = AutoConfig.from_pretrained(name, trust_remote_code=False, attn_implementation="eager")
    names = [name.removeprefix("FSDP") for name in config.architectures or ()]
    kind = next((getattr(transformers, name) for name in names if hasattr(transformers, name)), None)
    with torch.device("meta"):
        return kind(config) if kind else AutoModel.from_config(config)


def meta_model_or_none(folder: Path) -> Any:
    """As `meta_model`, or `None` if there is no config, or its model needs remote code or cannot be built here."""
    try:
        return meta_model(folder)
    except Exception:  # A model's constructor may raise anything, for a missing library or a config it dislikes.
        return None
