"""Models without weights, built from a config."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel


def blank_model(name: str | Path) -> Any:
    """The model that a Hub name or a folder describes, on the meta device. No code from there is run."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    names = [name.removeprefix("FSDP") for name in config.architectures or ()]
    kind = next((getattr(transformers, name) for name in names if hasattr(transformers, name)), None)
    with torch.device("meta"):
        return kind(config) if kind else AutoModel.from_config(config)
