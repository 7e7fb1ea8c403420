"""Keeps both of ZeRO's copies of the weights when they differ by more than rounding.

The optimizer steps master weights, and the forward pass uses a rounded copy of them, so the masters are normally all
that a checkpoint needs. But a schedule-free optimizer changes only the masters for an evaluation, and a callback may
change only the copy. Then the model's files get what the forward pass uses, and the masters are stored beside them.
"""

from dataclasses import replace

from trainer_fsdp_fix.backends.base import Backend
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.load.reader import fill
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.save.writes import TensorWrite
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.sharding.shard import TensorKey


def view_to_publish(backend: Backend, ranks: Ranks) -> Backend:
    """The view of a model whose weights give its present outputs. Every rank must call it."""
    if backend.has_masters and any(ranks.gather_counts("masters diverged", backend.has_diverged())):
        return backend.as_computed()
    return backend


def save_masters(draft: Draft, item: str, backend: Backend) -> None:
    """Add the master weights to a checkpoint whose model is another view. Every rank must call it."""
    shards = [weight.shard(_masters_of(item)) for weight in backend.weights() if weight.trainable]
    files = f"{item}_state/masters-*.safetensors"
    draft.write_tensors(TensorWrite(_masters_of(item), shards, rank_files=files, supplementary=True))


def has_masters(checkpoint: Checkpoint, item: str) -> bool:
    return any(key.item == _masters_of(item) for key in checkpoint.manifest.tensors)


def load_masters(checkpoint: Checkpoint, item: str, backend: Backend) -> None:
    """Give the optimizer its own copy of the weights back, if that was stored. Every rank must call it.

    Call it after the model's weights are loaded. Under ZeRO the forward pass keeps those. The other backends have one
    copy only, and continue from the masters.
    """
    if has_masters(checkpoint, item):
        shards = [
            replace(weight.shard(item), key=key)
            for weight in backend.weights()
            for name in weight.names
            if (key := TensorKey(_masters_of(item), name)) in checkpoint.manifest.tensors
        ]
        fill(shards, checkpoint)


def _masters_of(item: str) -> str:
    return f"{item}, masters"
