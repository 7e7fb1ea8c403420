"""Saves and loads the state of a model that may differ by rank: its buffers and its modules' extra state."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import override

from trainer_fsdp_fix.backends.base import Backend, Weight
from trainer_fsdp_fix.backends.modules import modules_with_extra_state
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.save.coverage import fingerprint
from trainer_fsdp_fix.checkpoint.save.plan import Captured
from trainer_fsdp_fix.checkpoint.save.snapshot import Snapshots
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite
from trainer_fsdp_fix.checkpoint.state.item import Restore, StatefulItem
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats import filenames


@dataclass(frozen=True)
class ModuleState(StatefulItem):
    """A rank's extra state, and its buffers where they differ from rank 0's. Load it after the `ModelWeights`."""

    name: str
    backend: Backend
    weights: Sequence[Weight] = ()
    """The weights that a save keeps. Each buffer among them is saved again by the ranks on which it differs."""
    from_rank: int | None = None
    """Whose state a load restores. By default that of each rank's `counterpart`."""

    @override
    def writes(self, ranks: Ranks) -> list[BytesWrite]:
        return self._writes(self._buffers(), self.backend.extra_states(), ranks)

    @override
    def capture(self, snapshots: Snapshots, ranks: Ranks) -> Captured:
        buffers = [replace(one, data=one.data.to("cpu", copy=True)) for one in self._buffers()]
        return Captured(functools.partial(self._writes, buffers, copy.deepcopy(self.backend.extra_states())))

    def _buffers(self) -> list[Weight]:
        return list(filter(is_whole_buffer, self.weights))

    def _writes(self, buffers: Sequence[Weight], extra: Mapping[str, Any], ranks: Ranks) -> list[BytesWrite]:
        mine = {buffer.name: fingerprint(buffer.shard(self.name)) for buffer in buffers}
        on_rank_0 = ranks.broadcast("buffer digests", mine)
        differing = {one.name: one.data.clone() for one in buffers if mine[one.name] != on_rank_0.get(one.name)}
        if not (differing or extra):
            return []
        path = filenames.for_rank(filenames.module_state(self.name), ranks.rank)
        return [BytesWrite.pickled(path, {"buffers": differing, "extra": extra}, "a module's extra state")]

    @override
    def prepare_load(self, source: CheckpointSource) -> Restore:
        modules = modules_with_extra_state(self.backend.model)
        rank = source.counterpart if self.from_rank is None else self.from_rank
        saved = source.module_state(self.name, rank, modules.keys())

        def restore() -> None:
            if saved.buffers:
                for weight in self.backend.weights():
                    if weight.name in saved.buffers:
                        weight.data.copy_(saved.buffers[weight.name])
            for prefix, module in modules.items():
                if prefix in saved.extra:
                    module.set_extra_state(saved.extra[prefix])

        return restore


def is_whole_buffer(weight: Weight) -> bool:
    """Return whether a weight is a buffer of which this rank holds all, such as batch-norm statistics."""
    return weight.is_buffer and weight.data.numel() == weight.spec.numel
