"""Supports scripts that merge a checkpoint's `pytorch_model_fsdp_0`. Ours have none, so the model files are copied."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch

_STOCK_SHARDS = "pytorch_model_fsdp_0"

ACCELERATE_MERGE = Patch(
    "accelerate.utils:merge_fsdp_weights",
    reason=f"Given the `{_STOCK_SHARDS}` of one of this package's checkpoints, which has none, copies its model files.",
    lifetime=Lifetime.PROCESS,
)
AXOLOTL_MERGE = Patch(
    "axolotl.cli.merge_sharded_fsdp_weights:merge_fsdp_weights",
    reason="The same, but after training it leaves the folder empty. Axolotl would replace the final model, which has "
    "just been saved, with the last checkpoint's.",
    lifetime=Lifetime.PROCESS,
)


def copy_instead_of_merging(patch: Patch, copy: Callable[[Path, Path, bool], None]) -> None:
    """Make a merge of our checkpoints call `copy(checkpoint, output, safe_serialization)` on the main process."""
    upstream = patch.get()

    @functools.wraps(upstream)
    def merge(*args: Any, **kwargs: Any) -> None:
        from accelerate import PartialState

        given = inspect.signature(upstream).bind(*args, **kwargs).arguments
        shards = Path(given["checkpoint_dir"])
        if shards.name != _STOCK_SHARDS or shards.exists() or not (shards.parent / MANIFEST).exists():
            upstream(*args, **kwargs)
            return
        state, output = PartialState(), Path(given["output_path"])
        has_saved_final_model = patch is AXOLOTL_MERGE and flags.request().honoured
        if state.is_main_process:
            output.mkdir(parents=True, exist_ok=True)
            if not has_saved_final_model:
                copy(shards.parent, output, given.get("safe_serialization", True))
        if patch is ACCELERATE_MERGE:  # Axolotl's leaves the barrier to its caller.
            state.wait_for_everyone()

    patch.set(merge)
