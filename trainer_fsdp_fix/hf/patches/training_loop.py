"""Patches to the parts of `Trainer.train` that no method can override."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers
import transformers.integrations.deepspeed
import transformers.trainer as upstream
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import Trainer

from trainer_fsdp_fix.hf.compat import IS_V5, per_device_batch
from trainer_fsdp_fix.hf.patches.scoped import replaced


@contextlib.contextmanager
def patched_training_loop(trainer: Trainer, *, resumes: bool) -> Iterator[None]:
    """For the length of `train()`, switch off the parts of the stock loop that no method leads to.

    One is the last clean-up, which deletes checkpoints in place and on one rank. The other is the warning about a
    changed per-device batch size, which on another number of ranks is the way to keep the global one. If we
    are the ones who resume, DeepSpeed's own load goes too. And a loop that starts again must not take FSDP1's
    wrappers off, which would leave flat shards where the weights were.
    """
    target: Any = upstream if IS_V5 else trainer
    lister = "sort_checkpoints" if IS_V5 else "_sorted_checkpoints"
    upstream_list, upstream_compare = getattr(target, lister), target.compare_trainer_and_checkpoint_args

    def list_checkpoints(*args: Any, **kwargs: Any) -> Any:
        cleaning_up = trainer.args.save_total_limit == 1 and trainer.state.best_model_checkpoint is not None
        return [] if cleaning_up else upstream_list(*args, **kwargs)

    def compare(args: Any, state: Any) -> None:
        if args is trainer.args:
            state.train_batch_size = args.train_batch_size
        upstream_compare(args, state)
        if args is trainer.args:
            state.train_batch_size = per_device_batch(trainer)

    def unwrap_model(model: nn.Module, recursive: bool = False) -> nn.Module:
        is_fsdp1 = isinstance(model, FullyShardedDataParallel)
        return model if recursive and is_fsdp1 else transformers.modeling_utils.unwrap_model(model, recursive)

    load = (lambda *_, **__: None) if resumes else upstream.deepspeed_load_checkpoint
    with (
        replaced(target, lister, list_checkpoints),
        replaced(target, "compare_trainer_and_checkpoint_args", compare),
        replaced(upstream, "deepspeed_load_checkpoint", load),
        replaced(upstream, "unwrap_model", unwrap_model),
    ):
        yield
