"""Finds out which of an optimizer's slots can be saved as shards. If all can, any layout can load its state."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from trainer_fsdp_fix.backends.base import OptimizerParam
from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer, ScalarState
from trainer_fsdp_fix.backends.optimizer_state_dict import Slots
from trainer_fsdp_fix.checkpoint.optimizer_metadata import Scalars
from trainer_fsdp_fix.checkpoint.save.coverage import agree_on_coverage
from trainer_fsdp_fix.checkpoint.save.replica_check import compare_replicas
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.sharding.shard import LocalShard

_differs_by_rank: weakref.WeakKeyDictionary[torch.optim.Optimizer, bool] = weakref.WeakKeyDictionary()
_has_agreed: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


class ElementwiseState(NamedTuple):
    """This rank's shards of an optimizer's slots, and the scalars of all parameters."""

    shards: Sequence[LocalShard]
    scalars: Scalars


class _ParameterState(NamedTuple):
    """What one rank has for one parameter."""

    slots: list[str]
    scalars: Mapping[str, ScalarState] | None

    def __str__(self) -> str:
        step = step_of(self.scalars)
        return (", ".join(self.slots) or "empty") + ("" if step is None else f" at step {step:g}")


def agree_on_state(item: str, live: LiveOptimizer, ranks: Ranks) -> ElementwiseState | None:
    """Return an optimizer's state as shards, or `None` if it has to be saved per rank. Every rank must call it.

    Raises if two ranks have different slots or step counts for the same parameter.
    """
    if not all(ranks.gather_counts("element-wise", live.is_elementwise())):
        return None
    return agree_on_own_states(live, live.shards(item), live.counters(), ranks)


def is_known_to_agree(live: LiveOptimizer, counters: Scalars) -> bool:
    """Return whether `agree_on_own_states` is sure to return shards or raise, if each rank's state is element-wise."""
    has_steps_only = all(slots.keys() <= {"step"} for slots in counters.values())
    is_decided = live.optimizer in _differs_by_rank or not any(live.optimizer.state.values())
    return live.optimizer in _has_agreed and is_decided and has_steps_only


def agree_on_own_states(
    live: LiveOptimizer, shards: Sequence[LocalShard], counters: Scalars, ranks: Ranks
) -> ElementwiseState | None:
    """Compare the ranks' slots and counters, with the result of `agree_on_state`. Every rank must call it.

    It takes values only from `shards` and `counters`, so a background thread may call it with a snapshot.
    """
    _has_agreed.discard(live.optimizer)
    first: dict[str, tuple[int, _ParameterState]] = {}
    scalars_agree = True
    for rank, report in ranks.gather_distinct("optimizer state", _describe(live, shards, counters)).items():
        for name, state in report.items():
            first_rank, expected = first.setdefault(name, (rank, state))
            if state.slots != expected.slots or step_of(state.scalars) != step_of(expected.scalars):
                raise CheckpointError(
                    f"the optimizer state of {name} is {expected} on rank {first_rank} and {state} on rank {rank}. "
                    "Look for code that steps or resets the optimizer on some ranks only."
                )
            if state.scalars != expected.scalars:
                scalars_agree = False
    states = {name: state for name, (_, state) in first.items()}
    if any(state.slots for state in states.values()) and live.optimizer not in _differs_by_rank:
        # Comparing all the state stalls training, so it is done once. Replicas that diverge later are an error.
        differences = compare_replicas({shard.key: shard for shard in shards}, agree_on_coverage(shards, ranks), ranks)
        _differs_by_rank[live.optimizer] = bool(differences.beyond_rounding)
    if not scalars_agree or _differs_by_rank.get(live.optimizer):
        return None
    _has_agreed.add(live.optimizer)
    return ElementwiseState(shards, {name: state.scalars for name, state in states.items() if state.scalars})


def agree_on_slots(live: LiveOptimizer, ranks: Ranks) -> Slots:
    """Return the slots to save as shards, of an optimizer that has other state too. Every rank must call it.

    They are those that are element-wise, and of one type, on every rank that has a part of their weights. The ranks
    can differ in that: an 8-bit optimizer keeps the state of a small shard in fp32.
    """
    mine = {one.param: _exact_as_shards(live, one) for one in live.optimizer_params}
    report = {
        segment.name: {slot: value.dtype for slot, value in mine[one.param].items()}
        for one in live.optimizer_params
        for segment in one.segments
        if not segment.region.is_empty
    }
    agreed: dict[str, set[tuple[str, torch.dtype]]] = {}
    for theirs in ranks.gather_distinct("element-wise slots", report).values():
        for name, types in theirs.items():
            agreed[name] = agreed.get(name, set(types.items())) & set(types.items())
    slots = {}
    for one in live.optimizer_params:
        wanted = [agreed[segment.name] for segment in one.segments if segment.name in agreed]
        slots[one.param] = {
            slot: value for slot, value in mine[one.param].items() if all((slot, value.dtype) in s for s in wanted)
        }
    return slots


def _exact_as_shards(live: LiveOptimizer, one: OptimizerParam) -> dict[str, torch.Tensor]:
    """Return the slots of a parameter that can be restored exactly from shards.

    A padded flat buffer has none: shards leave the padding out, but the optimizer may include it in a mean or a norm.
    """
    is_padded = sum(segment.region.numel for segment in one.segments) != local(one.at_rest).numel()
    return live.elementwise_slots(one) if live.has_known_slots and not is_padded else {}


def step_of(scalars: Mapping[str, ScalarState] | None) -> float | None:
    """Return a parameter's step count, if its optimizer keeps one."""
    return scalars["step"].value if scalars and "step" in scalars else None


def _describe(live: LiveOptimizer, shards: Sequence[LocalShard], counters: Scalars) -> dict[str, _ParameterState]:
    """Return the state of each parameter of which this rank holds any element."""
    slots = defaultdict(list)
    for shard in shards:
        if not shard.region.is_empty:
            slots[shard.key.name].append(shard.key.slot)
    held = [segment.name for one in live.optimizer_params for segment in one.segments if not segment.region.is_empty]
    return {name: _ParameterState(sorted(slots[name]), counters.get(name)) for name in held}
