"""Patches to the parts of `Trainer.train` that no method can override."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import Trainer

from trainer_fsdp_fix.hf.compat import per_device_batch
from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch, Versions

# transformers 5.2 turned two methods of `Trainer` into functions.
_AS_FUNCTIONS = Versions("transformers", since="5.2.dev0")
_AS_METHODS = Versions("transformers", before="5.2.dev0")

SORT_FUNCTION = Patch(
    "transformers.trainer:sort_checkpoints",
    reason="Lists nothing for the clean-up at the end of training, which would delete checkpoints in place and on "
    "one rank.",
    versions=_AS_FUNCTIONS,
    lifetime=Lifetime.TRAINING,
)
SORT_METHOD = Patch(
    "transformers:Trainer._sorted_checkpoints",
    reason="The earlier form of `sort_checkpoints`.",
    versions=_AS_METHODS,
    lifetime=Lifetime.TRAINING,
)
COMPARE_FUNCTION = Patch(
    "transformers.trainer:compare_trainer_and_checkpoint_args",
    reason="Does not warn of a changed batch size per device. On another number of ranks, that change is how the "
    "global batch stays the same.",
    versions=_AS_FUNCTIONS,
    lifetime=Lifetime.TRAINING,
)
COMPARE_METHOD = Patch(
    "transformers:Trainer.compare_trainer_and_checkpoint_args",
    reason="The earlier form of the function of that name.",
    versions=_AS_METHODS,
    lifetime=Lifetime.TRAINING,
)
DEEPSPEED_LOAD = Patch(
    "transformers.trainer:deepspeed_load_checkpoint",
    reason="Does nothing when this package loads the checkpoint, in which DeepSpeed would not find its own files.",
    lifetime=Lifetime.TRAINING,
)
UNWRAP_MODEL = Patch(
    "transformers.trainer:unwrap_model",
    reason="Leaves FSDP1's wrappers on when the loop starts a second time. Taking them off would leave flat shards "
    "where the weights were.",
    lifetime=Lifetime.TRAINING,
)


@contextlib.contextmanager
def patched_training_loop(trainer: Trainer, *, resumes: bool) -> Iterator[None]:
    """Apply this module's patches for a block. `resumes` says whether this package loads a checkpoint in it."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(_without_final_cleanup(trainer))
        patches.enter_context(_without_batch_size_warning(trainer))
        patches.enter_context(_keeping_fsdp1_wrappers())
        if resumes:
            patches.enter_context(DEEPSPEED_LOAD.replaced(lambda *_, **__: None))
        yield


def _without_final_cleanup(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    patch, instance = (SORT_METHOD, trainer) if SORT_METHOD.is_needed() else (SORT_FUNCTION, None)
    upstream_sort = patch.get(on=instance)

    def sort_checkpoints(*args: Any, **kwargs: Any) -> Any:
        cleans_up = trainer.args.save_total_limit == 1 and trainer.state.best_model_checkpoint is not None
        return [] if cleans_up else upstream_sort(*args, **kwargs)

    return patch.replaced(sort_checkpoints, on=instance)


def _without_batch_size_warning(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    patch, instance = (COMPARE_METHOD, trainer) if COMPARE_METHOD.is_needed() else (COMPARE_FUNCTION, None)
    upstream_compare = patch.get(on=instance)

    def compare(args: Any, state: Any) -> None:
        if args is not trainer.args:  # Another trainer runs inside this one's `train()`.
            upstream_compare(args, state)
            return
        state.train_batch_size = args.train_batch_size
        upstream_compare(args, state)
        state.train_batch_size = per_device_batch(trainer)

    return patch.replaced(compare, on=instance)


def _keeping_fsdp1_wrappers() -> contextlib.AbstractContextManager[None]:
    upstream_unwrap = UNWRAP_MODEL.get()

    def unwrap_model(model: nn.Module, recursive: bool = False) -> nn.Module:
        if recursive and isinstance(model, FullyShardedDataParallel):
            return model
        return upstream_unwrap(model, recursive)

    return UNWRAP_MODEL.replaced(unwrap_model)
