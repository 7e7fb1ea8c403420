"""Saves and loads an optimizer: as pieces where its state is element-wise, otherwise opaque and rank by rank."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from trainer_fsdp_fix.backends.base import OptimizerParam
from trainer_fsdp_fix.backends.optimizer import DEEPSPEED_ADAMS, LiveOptimizer, ScalarState
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.load.reader import fill
from trainer_fsdp_fix.checkpoint.save.coverage import agree
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.save.replica_check import compare_replicas
from trainer_fsdp_fix.checkpoint.save.writes import TensorWrite
from trainer_fsdp_fix.checkpoint.state import optimizer_per_rank, param_groups
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, OptimizerMismatchError
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.sharding.shard import LocalShard

# These keep the same slots with the same meaning, so a run can move between them.
_ADAMS = {"Adam", "AdamW", *DEEPSPEED_ADAMS}

_NEWER_OPTIONS = {"decoupled_weight_decay", "maximize"}

NO_STATE = (
    "it holds no optimizer state (save_only_model leaves that out), so the run cannot go on as it was. "
    "Set allow_fresh_optimizer=True to start a new optimizer and schedule from its weights."
)

Counters = dict[str, dict[str, ScalarState]]

_differs_by_rank: weakref.WeakKeyDictionary[torch.optim.Optimizer, bool] = weakref.WeakKeyDictionary()


def save_optimizer_state(draft: Draft, item: str, live: LiveOptimizer, added: Collection[str] = ()) -> None:
    """Every rank must call it. `added` names the parameters that have joined the optimizer since training began."""
    ranks = draft.ranks
    summary: dict[str, Any] = {
        "class": live.kind,
        "groups": param_groups.describe_groups(live.groups),
        "extra": live.extra_state(),
        "added": sorted(added),
    }
    if (state := agree_on_state(item, live, ranks)) is None:
        summary |= optimizer_per_rank.save(draft, item, live)
        shards: list[LocalShard] = []
    else:
        shards, counters = state
        summary["dtypes"] = {
            segment.name: optimized.param.dtype for optimized in live.optimizer_params for segment in optimized.segments
        }
        summary["counters"] = {
            name: {slot: tuple(value) for slot, value in slots.items()} for name, slots in counters.items()
        }
    draft.write_tensors(TensorWrite(item, shards, rank_files=f"{item}/rank-*.safetensors"))
    if ranks.is_main:
        draft.write_object(f"{item}/state.pt", summary, f"a parameter group of {live.kind}")


def check_optimizer(item: str, live: LiveOptimizer, ranks: Ranks) -> None:
    """A collective: raise what a save would raise about this optimizer, and write nothing."""
    safe_pickle.encode(param_groups.describe_groups(live.groups), f"a parameter group of {live.kind}")
    if (state := agree_on_state(item, live, ranks)) is not None:
        agree(state[0], ranks)
    else:
        optimizer_per_rank.dry_run(live)


def agree_on_state(item: str, live: LiveOptimizer, ranks: Ranks) -> tuple[list[LocalShard], Counters] | None:
    """A collective: this rank's pieces and everyone's counters, or `None` if the state must be kept opaque."""
    if not all(ranks.gather("element-wise", live.is_elementwise())):
        return None
    shards, mine = live.shards(item), live.counters()
    slots = defaultdict(list)
    for shard in shards:
        if not shard.region.is_empty:
            slots[shard.key.name].append(shard.key.slot)
    held = [
        segment.name
        for optimized in live.optimizer_params
        for segment in optimized.segments
        if not segment.region.is_empty
    ]
    report = {name: (sorted(slots[name]), mine.get(name)) for name in held}
    first: dict[str, tuple[int, list[str], dict[str, ScalarState] | None]] = {}
    portable = True
    for rank, other in ranks.gather_distinct("counters", report).items():
        for name, (names, counters) in other.items():
            reference, expected_names, expected = first.setdefault(name, (rank, names, counters))
            if names != expected_names or _step(counters) != _step(expected):
                raise CheckpointError(
                    f"the optimizer state of {name} is {_summarise(expected_names, expected)} on rank {reference} and "
                    f"{_summarise(names, counters)} on rank {rank}. Look for code that steps or resets the optimizer "
                    "on some ranks only."
                )
            portable &= counters == expected
    if any(names for _, names, _ in first.values()) and live.optimizer not in _differs_by_rank:
        # Reading all of it holds training up, so this is decided once. Replicas that part later are an error.
        drifted = compare_replicas({shard.key: shard for shard in shards}, agree(shards, ranks), ranks)[1]
        _differs_by_rank[live.optimizer] = bool(drifted)
    if not portable or _differs_by_rank.get(live.optimizer):
        return None
    return shards, {name: counters for name, (_, _, counters) in first.items() if counters}


def saved_optimizer(
    checkpoint: Checkpoint, item: str, live: LiveOptimizer, *, allow_fresh: bool, prepare: Callable[[], None]
) -> "SavedOptimizer | None":
    """A collective. `None` if there is no state that fits and the user has allowed a new start.

    `prepare` runs first, and may find that the state does not fit.
    """
    try:
        with checkpoint.ranks.together(f"load {checkpoint.folder.name}"):
            prepare()
            return SavedOptimizer(checkpoint, item, live)
    except OptimizerMismatchError as error:
        if not allow_fresh:
            raise
        if checkpoint.ranks.is_main:
            logger.warning("The %s and its schedule start anew, as allow_fresh_optimizer permits (%s)", item, error)
        return None


class SavedOptimizer:
    """The optimizer in a checkpoint, checked against a live one. Making one changes nothing; `restore` does."""

    def __init__(self, checkpoint: Checkpoint, item: str, live: LiveOptimizer) -> None:
        self._checkpoint, self._owner, self._live = checkpoint, item, live
        if not checkpoint.holds(item):
            raise OptimizerMismatchError(NO_STATE)
        self._summary = checkpoint.read(f"{item}/state.pt")
        self._slots: dict[str, dict[str, torch.dtype]] = defaultdict(dict)
        for key, tensor in checkpoint.manifest.tensors.items():
            if key.item == item:
                self._slots[key.name][key.slot] = tensor.spec.dtype
        self.matches = param_groups.match_groups([group.names for group in live.groups], self._summary["groups"])
        """For each live parameter group, the saved one that it continues."""
        self._check()

    def restore(self) -> None:
        """A collective."""
        checkpoint, live = self._checkpoint, self._live
        live.load_extra_state(self._summary["extra"])
        if "opaque" in self._summary:
            optimizer_per_rank.load(checkpoint, optimizer_per_rank.file_for(checkpoint, self._summary, live), live)
            return
        uneven = []
        for group in live.groups:
            for optimized in group.optimizer_params:
                found = [self._summary["counters"].get(segment.name) or {} for segment in optimized.segments]
                counters = [{slot: ScalarState(*value) for slot, value in slots.items()} for slots in found]
                latest = max(counters, key=lambda slots: _step(slots) or 0)
                uneven += [
                    s.name
                    for s, slots in zip(optimized.segments, counters, strict=True)
                    if _step(slots) != _step(latest)
                ]
                live.allocate(group, optimized, self._slot_types(optimized), latest)
        fill([shard for shard in live.shards(self._owner) if shard.key in checkpoint.manifest.tensors], checkpoint)
        same_class = live.kind == self._summary["class"]
        changes = param_groups.restore_options(
            live.groups, self._summary["groups"], self.matches, same_class=same_class
        )
        if changes and checkpoint.ranks.is_main:
            logger.warning("The optimizer's parameter groups differ from the checkpoint's: %s.", changes)
        if uneven and checkpoint.ranks.is_main:
            logger.warning(
                "This backend counts steps once for several parameters, so %s now count as having taken as many steps "
                "as their neighbours.",
                listing(uneven, 4),
            )

    def _slot_types(self, optimized: OptimizerParam) -> dict[str, torch.dtype]:
        """Slots that had their weight's type follow it, in case the run now has another precision."""
        return {
            slot: optimized.param.dtype if dtype == self._summary["dtypes"][segment.name] else dtype
            for segment in optimized.segments
            for slot, dtype in self._slots.get(segment.name, {}).items()
        }

    def _guess_class(self) -> str:
        """Other programs do not record it, but its options and slots give it away."""
        live, options = self._live, self._summary["groups"][0]["options"].keys()
        alike = live.optimizer.defaults.keys() - param_groups.NOT_STATE - _NEWER_OPTIONS <= options
        slots = {slot for found in self._slots.values() for slot in found}
        is_adam = {"exp_avg", "exp_avg_sq"} <= slots and "momentum_decay" not in options
        if alike and (is_adam or live.kind not in _ADAMS):
            return live.kind
        return "AdamW" if is_adam else "another optimizer"

    def _check(self) -> None:
        live, summary, checkpoint = self._live, self._summary, self._checkpoint
        if summary["class"] is None:
            summary["class"] = self._guess_class()
        if live.kind != summary["class"] and not {live.kind, summary["class"]} <= _ADAMS:
            raise OptimizerMismatchError(
                f"it was saved with {summary['class']}, and this run uses {live.kind}. Use the same optimizer, or set "
                "allow_fresh_optimizer=True to start a new one from the saved weights."
            )
        if "opaque" in summary:
            optimizer_per_rank.file_for(checkpoint, summary, live)
        elif self._slots and live.has_own_slot_layout:
            raise optimizer_per_rank.mismatch(checkpoint, live, "is not element-wise at this stage of ZeRO")
        if dropped := sorted(self._slots.keys() - live.names):
            raise OptimizerMismatchError(
                f"it has optimizer state for {listing(dropped)}, which this run does not train. Train the same "
                "parameters, or set allow_fresh_optimizer=True to start a new optimizer from the saved weights."
            )


def whole_file_summary(checkpoint: Checkpoint, path: str, live: LiveOptimizer) -> dict[str, Any]:
    """For a state dict of torch's that is to be loaded as it is."""
    summary = {"class": live.kind, "groups": param_groups.describe_groups(live.groups), "extra": {}}
    return summary | optimizer_per_rank.as_it_is(checkpoint, path, live)


def _step(counters: Mapping[str, ScalarState] | None) -> float | None:
    return counters["step"].value if counters and "step" in counters else None


def _summarise(slots: list[str], counters: Mapping[str, ScalarState] | None) -> str:
    step = "" if _step(counters) is None else f" at step {_step(counters):g}"
    return (", ".join(slots) or "empty") + step
