"""Turns stateful items into a `SavePlan`: the writes of a save, as data that can be inspected before any is made."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from trainer_fsdp_fix.checkpoint.save.tensor_plan import TensorPlan, plan_tensors
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite, OwnTensorWrite, PickleWrite, TensorWrite, Write
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey


class Saveable(Protocol):
    """The half of a stateful item that a save needs."""

    def writes(self, ranks: Ranks) -> Sequence[Write]:
        """Return what this rank has to write. The `TensorWrite`s must have the same names on every rank."""


class Captured(NamedTuple):
    """A snapshot of an item. `writes` reads no live state, so any thread may call it later."""

    writes: Callable[[Ranks], Sequence[Write]]


class PlannedTensors(NamedTuple):
    """A `TensorWrite`, and how the ranks have agreed to carry it out."""

    write: TensorWrite
    plan: TensorPlan

    @property
    def shards(self) -> dict[TensorKey, LocalShard]:
        return {shard.key: shard for shard in self.write.shards}


@dataclass(frozen=True)
class SavePlan:
    """All that one rank does to write some items. Until a snapshot is taken, its shards are views of live memory."""

    tensors: Sequence[PlannedTensors] = ()
    small_files: Sequence[BytesWrite] = ()
    pickles: Sequence[PickleWrite] = ()
    own_tensors: Sequence[OwnTensorWrite] = ()


class Planner:
    """Makes save plans. It caches the plan of each `TensorWrite` until any rank's shards change their layout."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._known: dict[str, tuple[object, TensorPlan]] = {}

    def on(self, ranks: Ranks) -> "Planner":
        """Return a planner that shares this one's cache but uses other `ranks`. Only one may be in use at a time."""
        other = Planner(ranks)
        other._known = self._known
        return other

    def plan(self, items: Iterable[Saveable | Captured], writers: Sequence[int]) -> SavePlan:
        """Plan the writes of `items`. Every rank must call it, unless they have no tensors.

        `writers` are the ranks among which the files of whole tensors are dealt out.
        """
        return self.plan_writes([write for item in items for write in item.writes(self._ranks)], writers)

    def plan_writes(self, writes: Iterable[Write], writers: Sequence[int]) -> SavePlan:
        """Plan some writes, as `plan` does."""
        tensors, small_files, pickles, own_tensors = [], [], [], []
        for write in writes:
            if isinstance(write, OwnTensorWrite):
                own_tensors.append(write)
            elif isinstance(write, TensorWrite):
                tensors.append(self.plan_tensors(write, writers))
            elif isinstance(write, BytesWrite):
                small_files.append(write)
            else:
                pickles.append(write)
        return SavePlan(tensors, small_files, pickles, own_tensors)

    def plan_tensors(self, write: TensorWrite, writers: Sequence[int]) -> PlannedTensors:
        """Plan one write, or return the plan of the last save if it still holds. Every rank must call it."""
        outline = [(shard.key, shard.spec, shard.tile, shard.region, shard.dim_order) for shard in write.shards]
        signature = (outline, write.files, write.rank_files, writers)
        known_signature, plan = self._known.get(write.name, (None, None))
        if not all(self._ranks.gather_counts(f"plan {write.name}", known_signature == signature)) or plan is None:
            plan = plan_tensors(write, writers, self._ranks)
            self._known[write.name] = (signature, plan)
        return PlannedTensors(write, plan)
