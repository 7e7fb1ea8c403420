"""The environment variables and settings that are changed for DeepSpeed's sake."""

import contextlib
import os
import tempfile
from pathlib import Path

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, SideEffect

_FSDP_VARIABLES = ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING", "ACCELERATE_USE_PARALLELISM_CONFIG")

TRITON_CACHE = SideEffect(
    "`TRITON_CACHE_DIR`",
    reason="If it is unset, a folder on this node, with the flag on or under DeepSpeed. Nodes that share one autotune "
    "cache make DeepSpeed crash at exit.",
    lifetime=Lifetime.PROCESS,
)
FSDP_LAUNCH = SideEffect(
    ", ".join(f"`{name}`" for name in _FSDP_VARIABLES),
    reason="Removed when the fallback switches to DeepSpeed, or accelerate would still set up FSDP.",
    lifetime=Lifetime.PROCESS,
)
MIXED_PRECISION = SideEffect(
    "`ACCELERATE_MIXED_PRECISION`",
    reason="Set by the fallback to the precision that DeepSpeed is to train in.",
    lifetime=Lifetime.PROCESS,
)
TRAINING_ARGUMENTS = SideEffect(
    "The script's `TrainingArguments`",
    reason="The fallback clears the FSDP fields, and sets those for DeepSpeed, precision and activation checkpointing.",
    lifetime=Lifetime.OBJECT,
)
TRAIN_BATCH_SIZE = SideEffect(
    "`train_batch_size` in the DeepSpeed config",
    reason="Removed under AutoTP, so that DeepSpeed works it out. `Trainer` would count each rank as a batch.",
    lifetime=Lifetime.OBJECT,
)


def keep_triton_cache_local() -> None:
    """Give Triton a cache in this node's temporary folder, unless the user has chosen one."""
    if "TRITON_CACHE_DIR" in os.environ:
        return
    folder = Path(tempfile.gettempdir(), f"triton-cache-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    is_own = folder.lstat().st_uid == os.getuid()  # Triton runs what it finds there, so trust nobody else's folder.
    os.environ["TRITON_CACHE_DIR"] = str(folder) if is_own else tempfile.mkdtemp(prefix="triton-cache-")


def clear_fsdp_variables() -> None:
    """Remove the variables with which the launcher has told accelerate to use FSDP."""
    for name in _FSDP_VARIABLES:
        os.environ.pop(name, None)
