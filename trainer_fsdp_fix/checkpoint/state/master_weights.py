"""Keeps both of ZeRO's copies of the weights when they differ by more than rounding.

The optimizer steps master weights, and the forward pass uses a rounded copy of them, so the masters are normally all
that a checkpoint needs. But a schedule-free optimizer changes only the masters for an evaluation, and a callback may
change only the copy. Then the model's files get what the forward pass uses, and the masters are stored beside them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from typing_extensions import override

from trainer_fsdp_fix.backends.base import Backend
from trainer_fsdp_fix.checkpoint.load.reader import Load, Reader
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.save.writes import TensorWrite
from trainer_fsdp_fix.checkpoint.state.item import Restore, StatefulItem
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats import filenames
from trainer_fsdp_fix.sharding.shard import TensorKey


@dataclass(frozen=True)
class MasterWeights(StatefulItem):
    """The optimizer's copy of the weights of the model `name`, where it differs from its `ModelWeights`.

    Load it after the `ModelWeights`. Under ZeRO it overwrites only the masters, so the forward pass keeps its values.
    The other backends have one copy only, and continue from the masters.
    """

    name: str
    backend: Backend
    """For a save, what `view_to_publish` returned."""
    only_with: Sequence[OptimizerState] | None = None
    """If given, the masters are loaded only when the state of one of these optimizers is."""

    @override
    def writes(self, ranks: Ranks) -> list[TensorWrite]:
        if self.backend.masters is None:
            return []
        item = _item_of(self.name)
        shards = [weight.shard(item) for weight in self.backend.masters.weights() if weight.trainable]
        return [TensorWrite(item, shards, rank_files=filenames.master_shards(self.name), supplementary=True)]

    @override
    def prepare_load(self, source: CheckpointSource) -> Restore | None:
        item = _item_of(self.name)
        stored = source.tensors_of(item)

        def restore() -> None:
            if self.only_with is None or any(optimizer.is_continued for optimizer in self.only_with):
                Reader(source.files).load(
                    Load(weight.shard(item), stored[TensorKey(item, name)])
                    for weight in self.backend.weights()
                    for name in weight.names
                    if TensorKey(item, name) in stored
                )

        return restore if stored else None


def view_to_publish(backend: Backend, ranks: Ranks) -> Backend:
    """Return the backend to save: the compute weights if they differ from the masters. Every rank must call it."""
    if backend.has_masters and any(ranks.gather_counts("masters diverged", backend.has_diverged())):
        return backend.as_computed()
    return backend


def has_masters(source: CheckpointSource, model: str) -> bool:
    """Return whether a checkpoint holds master weights beside those of a model."""
    return bool(source.tensors_of(_item_of(model)))


def _item_of(model: str) -> str:
    return f"{model}, masters"
