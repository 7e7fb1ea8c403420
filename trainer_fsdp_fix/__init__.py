"""Whole, exact and portable checkpoints for Hugging Face `Trainer` under FSDP. Importing this patches nothing."""

import importlib
from typing import TYPE_CHECKING, Any

from trainer_fsdp_fix.errors import (
    CheckpointError,
    DamagedCheckpointError,
    NoCheckpointError,
    OptimizerMismatchError,
    UnsupportedSetupError,
)
from trainer_fsdp_fix.version import __version__ as __version__

if TYPE_CHECKING:
    from trainer_fsdp_fix.backends.cpu import enable_cpu_sharding
    from trainer_fsdp_fix.bundled import bundled_config
    from trainer_fsdp_fix.config import FSDPSafeConfig
    from trainer_fsdp_fix.hf.arguments import FSDPSafeArguments
    from trainer_fsdp_fix.hf.callback import FSDPSafeCallback
    from trainer_fsdp_fix.hf.copying import sharded_copy
    from trainer_fsdp_fix.hf.flag import install
    from trainer_fsdp_fix.hf.inference import sharded_inference
    from trainer_fsdp_fix.hf.loops import load_state, save_state
    from trainer_fsdp_fix.hf.pretrained import LoadReport, load_pretrained
    from trainer_fsdp_fix.hf.signals import SaveOnSignalCallback
    from trainer_fsdp_fix.hf.trainer import FSDPSafeMixin, FSDPSafeSeq2SeqTrainer, FSDPSafeTrainer

__all__ = [
    "CheckpointError",
    "DamagedCheckpointError",
    "FSDPSafeArguments",
    "FSDPSafeCallback",
    "FSDPSafeConfig",
    "FSDPSafeMixin",
    "FSDPSafeSeq2SeqTrainer",
    "FSDPSafeTrainer",
    "LoadReport",
    "NoCheckpointError",
    "OptimizerMismatchError",
    "SaveOnSignalCallback",
    "UnsupportedSetupError",
    "bundled_config",
    "enable_cpu_sharding",
    "install",
    "load_pretrained",
    "load_state",
    "save_state",
    "sharded_copy",
    "sharded_inference",
]

# These import torch and transformers, which takes seconds, so each waits until it is asked for.
_HOMES = {
    "FSDPSafeArguments": "hf.arguments",
    "FSDPSafeCallback": "hf.callback",
    "FSDPSafeConfig": "config",
    "FSDPSafeMixin": "hf.trainer",
    "FSDPSafeSeq2SeqTrainer": "hf.trainer",
    "FSDPSafeTrainer": "hf.trainer",
    "SaveOnSignalCallback": "hf.signals",
    "bundled_config": "bundled",
    "enable_cpu_sharding": "backends.cpu",
    "install": "hf.flag",
    "LoadReport": "hf.pretrained",
    "load_pretrained": "hf.pretrained",
    "load_state": "hf.loops",
    "save_state": "hf.loops",
    "sharded_copy": "hf.copying",
    "sharded_inference": "hf.inference",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
