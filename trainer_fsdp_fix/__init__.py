"""Whole, exact and portable checkpoints for Hugging Face `Trainer` under FSDP. Importing this patches nothing."""

import importlib
from typing import TYPE_CHECKING, Any

from trainer_fsdp_fix import old_paths
from trainer_fsdp_fix.errors import (
    CheckpointError,
    DamagedCheckpointError,
    NoCheckpointError,
    OptimizerMismatchError,
    RemoteError,
    TakenOverError,
    UnreadableCheckpointError,
    UnsupportedSetupError,
)
from trainer_fsdp_fix.version import __version__ as __version__

if TYPE_CHECKING:
    from trainer_fsdp_fix.config import FSDPSafeConfig, bundled_config
    from trainer_fsdp_fix.hf.accelerate.state import load_state, save_state, wait_for_uploads
    from trainer_fsdp_fix.hf.arguments import FSDPSafeArguments
    from trainer_fsdp_fix.hf.inference.sharded_copy import sharded_copy
    from trainer_fsdp_fix.hf.inference.sharded_inference import sharded_inference
    from trainer_fsdp_fix.hf.install import install
    from trainer_fsdp_fix.hf.patches.cpu_sharding import enable_cpu_sharding
    from trainer_fsdp_fix.hf.trainer import FSDPSafeMixin, FSDPSafeSeq2SeqTrainer, FSDPSafeTrainer
    from trainer_fsdp_fix.hf.trainer.callback import FSDPSafeCallback
    from trainer_fsdp_fix.hf.trainer.signals import SaveOnSignalCallback
    from trainer_fsdp_fix.hf.weights.load_pretrained import LoadReport, load_pretrained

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
    "RemoteError",
    "SaveOnSignalCallback",
    "TakenOverError",
    "UnreadableCheckpointError",
    "UnsupportedSetupError",
    "bundled_config",
    "enable_cpu_sharding",
    "install",
    "load_pretrained",
    "load_state",
    "save_state",
    "sharded_copy",
    "sharded_inference",
    "wait_for_uploads",
]

# These import torch and transformers, which takes seconds, so each waits until it is asked for.
_HOMES = {
    "FSDPSafeArguments": "hf.arguments",
    "FSDPSafeCallback": "hf.trainer.callback",
    "FSDPSafeConfig": "config",
    "FSDPSafeMixin": "hf.trainer",
    "FSDPSafeSeq2SeqTrainer": "hf.trainer",
    "FSDPSafeTrainer": "hf.trainer",
    "SaveOnSignalCallback": "hf.trainer.signals",
    "bundled_config": "config",
    "enable_cpu_sharding": "hf.patches.cpu_sharding",
    "install": "hf.install",
    "LoadReport": "hf.weights.load_pretrained",
    "load_pretrained": "hf.weights.load_pretrained",
    "load_state": "hf.accelerate.state",
    "save_state": "hf.accelerate.state",
    "sharded_copy": "hf.inference.sharded_copy",
    "sharded_inference": "hf.inference.sharded_inference",
    "wait_for_uploads": "hf.accelerate.state",
}

old_paths.register()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
