"""Saves and loads an optimizer: element-wise slots as shards, and any other state rank by rank."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from typing_extensions import override

from trainer_fsdp_fix.backends.base import OptimizerParam
from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.backends.optimizer import BITSANDBYTES, DEEPSPEED_ADAMS, LiveOptimizer
from trainer_fsdp_fix.checkpoint.load.reader import Load, Reader
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource, LiveParameters, SavedOptimizer
from trainer_fsdp_fix.checkpoint.optimizer_metadata import NOT_STATE, OptimizerMetadata, SavedGroup, Scalars
from trainer_fsdp_fix.checkpoint.save.coverage import agree_on_coverage
from trainer_fsdp_fix.checkpoint.save.plan import Captured
from trainer_fsdp_fix.checkpoint.save.snapshot import Snapshots
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite, TensorWrite, Write
from trainer_fsdp_fix.checkpoint.state import optimizer_per_rank, param_groups
from trainer_fsdp_fix.checkpoint.state.item import Restore, StatefulItem
from trainer_fsdp_fix.checkpoint.state.optimizer_elementwise import (
    agree_on_own_states,
    agree_on_state,
    is_known_to_agree,
    step_of,
)
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, OptimizerMismatchError
from trainer_fsdp_fix.formats import filenames
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.sharding.shard import LocalShard

# These keep the same slots with the same meaning, so a run can move between them.
_ADAMS = {"Adam", "AdamW", *DEEPSPEED_ADAMS}
# Options that newer versions of torch have added. An older checkpoint of the same optimizer class lacks them.
_NEWER_OPTIONS = {"decoupled_weight_decay", "maximize"}


@dataclass
class OptimizerState(StatefulItem):
    """The state and parameter groups of one optimizer."""

    name: str
    live: LiveOptimizer
    added: Collection[str] = ()
    """For a save, the parameters that have joined the optimizer since training began."""
    allow_fresh: bool = False
    """Whether a load leaves the optimizer as it is, with a warning, if the checkpoint has no state that fits."""
    describe_parameters: Callable[[], LiveParameters] | None = None
    """Lets a load name the parameters of an optimizer that another program has saved."""
    may_load_whole_file: bool = False
    """Whether stock Trainer's `optimizer.pt` can be loaded as it is, if it cannot be cut by element."""
    group_matches: list[int] | None = field(default=None, init=False)
    """After `prepare_load` has found state that fits: for each live group, the saved one that it continues."""
    regrouped: list[int] = field(default_factory=list, init=False)
    """After a load, the live groups that hold other parameters than the saved ones that they continue."""

    @property
    def is_continued(self) -> bool:
        """Whether `prepare_load` has found state that fits."""
        return self.group_matches is not None

    @override
    def writes(self, ranks: Ranks) -> list[Write]:
        metadata = self._metadata()
        if state := agree_on_state(self.name, self.live, ranks):
            write = replace(self._write_of(state.shards), is_optimizer_state=True)
            return [write, *self._metadata_writes(replace(metadata, scalars=state.scalars), ranks)]
        per_rank, shards, writes = optimizer_per_rank.plan(self.name, self.live, ranks)
        metadata = replace(metadata, dtypes={}, per_rank=per_rank)
        return [*writes, self._write_of(shards), *self._metadata_writes(metadata, ranks)]

    def can_be_captured(self) -> bool:
        """Return whether this rank's state is element-wise, and the ranks' is known to fit together as shards."""
        return self.live.is_elementwise() and is_known_to_agree(self.live, self._counters)

    @override
    def capture(self, snapshots: Snapshots, ranks: Ranks) -> Captured:
        """Snapshot the state. The result can be written only if `can_be_captured` is true on every rank."""
        metadata, counters = self._metadata(), self._counters
        groups = [SavedGroup(group.names, copy.deepcopy(group.options)) for group in metadata.groups]
        metadata = replace(metadata, groups=groups, extra=copy.deepcopy(metadata.extra))
        write = snapshots.of(replace(self._write_of(self.live.shards(self.name)), is_optimizer_state=True))

        def writes(ranks: Ranks) -> list[Write]:
            state = agree_on_own_states(self.live, write.shards, counters, ranks)
            if state is None:
                raise CheckpointError(
                    "the optimizer's step counts have come to differ in type between the ranks. Look for code that "
                    "replaces them on some ranks only."
                )
            return [write, *self._metadata_writes(replace(metadata, scalars=state.scalars), ranks)]

        return Captured(writes)

    def check_saveable(self, ranks: Ranks) -> None:
        """Raise what a save would raise about this optimizer, but copy none of its state. Every rank must call it."""
        self._metadata_file(OptimizerMetadata(self.live.kind, param_groups.describe_groups(self.live.groups), {}))
        if state := agree_on_state(self.name, self.live, ranks):
            agree_on_coverage(state.shards, ranks)
        else:
            optimizer_per_rank.check_picklable(self.live)

    @override
    def prepare_load(self, source: CheckpointSource) -> Restore | None:
        try:
            with source.ranks.together(f"load {source.folder.name}"):  # A mismatch on one rank counts for all.
                self.group_matches, restore = self._match(source)
        except OptimizerMismatchError as error:
            self.group_matches = None
            if not self.allow_fresh:
                raise
            if source.ranks.is_main:
                message = "The %s and its schedule start anew, as allow_fresh_optimizer permits (%s)"
                logger.warning(message, self.name, error)
            return None
        return restore

    @functools.cached_property
    def _counters(self) -> Scalars:
        return self.live.counters()

    def _metadata(self) -> OptimizerMetadata:
        live = self.live
        dtypes = {segment.name: one.at_rest.dtype for one in live.optimizer_params for segment in one.segments}
        groups = param_groups.describe_groups(live.groups)
        return OptimizerMetadata(live.kind, groups, live.extra_state(), sorted(self.added), dtypes=dtypes)

    def _write_of(self, shards: Sequence[LocalShard]) -> TensorWrite:
        return TensorWrite(self.name, shards, rank_files=filenames.optimizer_shards(self.name))

    def _metadata_writes(self, metadata: OptimizerMetadata, ranks: Ranks) -> list[BytesWrite]:
        return [self._metadata_file(metadata)] if ranks.is_main else []

    def _metadata_file(self, metadata: OptimizerMetadata) -> BytesWrite:
        path = filenames.optimizer_metadata(self.name)
        return BytesWrite.pickled(path, metadata.to_dict(), f"a parameter group of {self.live.kind}")

    def _match(self, source: CheckpointSource) -> tuple[list[int], Restore]:
        """Return the saved group for each live one, and what restores the state. Raises if it does not fit."""
        live = self.live
        if not source.holds(self.name):
            raise no_state(source)
        try:
            saved = source.optimizer(self.name, self.describe_parameters)
        except OptimizerMismatchError:
            if not (self.may_load_whole_file and filenames.WHOLE_OPTIMIZER in source.files):
                raise
            return list(range(len(live.groups))), functools.partial(optimizer_per_rank.load_whole_file, source, live)
        kind = _saved_kind(saved, live)
        if live.kind != kind and not {live.kind, kind} <= _ADAMS:
            raise OptimizerMismatchError(
                f"it was saved with {kind}, and this run uses {live.kind}. Use the same optimizer, or set "
                "allow_fresh_optimizer=True to start a new one from the saved weights."
            )
        matches = param_groups.match_groups([group.names for group in live.groups], saved.metadata.groups)
        if saved.metadata.per_rank:
            path = optimizer_per_rank.file_for(source, saved.metadata.per_rank, live)
            return matches, functools.partial(optimizer_per_rank.load, self.name, source, path, saved, live)
        if saved.slots and live.has_own_slot_layout:
            raise optimizer_per_rank.mismatch(source, live, "is not element-wise at this stage of ZeRO")
        if dropped := sorted({key.name for key in saved.slots} - live.names):
            raise OptimizerMismatchError(
                f"it has optimizer state for {listing(dropped)}, which this run does not train. Train the same "
                "parameters, or set allow_fresh_optimizer=True to start a new optimizer from the saved weights."
            )
        return matches, functools.partial(self._restore, source, saved, matches, same_class=live.kind == kind)

    def _restore(
        self, source: CheckpointSource, saved: SavedOptimizer, matches: list[int], *, same_class: bool
    ) -> None:
        live = self.live
        live.load_extra_state(saved.metadata.extra)
        uneven = _allocate(live, saved)
        shards = [shard for shard in live.shards(self.name) if shard.key in saved.slots]
        Reader(source.files).load(Load(shard, saved.slots[shard.key]) for shard in shards)
        self.regrouped = [
            index
            for index, (group, match) in enumerate(zip(live.groups, matches, strict=True))
            if set(group.names) != set(saved.metadata.groups[match].names)
        ]
        changes = param_groups.restore_options(live.groups, saved.metadata.groups, matches, same_class=same_class)
        if changes and source.ranks.is_main:
            logger.warning(
                "The optimizer's parameter groups differ from the checkpoint's: %s.", listing(changes, 4, "; ")
            )
        if uneven and source.ranks.is_main:
            logger.warning(
                "This backend counts steps once for several parameters, so %s now count as having taken as many steps "
                "as their neighbours.",
                listing(uneven, 4),
            )


def no_state(source: CheckpointSource) -> OptimizerMismatchError:
    """Return the error for a checkpoint that has no state for an optimizer."""
    cause = (
        "keep_resumable or a user has deleted its files" if source.lost_optimizer else "save_only_model leaves that out"
    )
    return OptimizerMismatchError(
        f"it holds no optimizer state ({cause}), so the run cannot go on as it was. "
        "Set allow_fresh_optimizer=True to start a new optimizer and schedule from its weights."
    )


def _allocate(live: LiveOptimizer, saved: SavedOptimizer) -> list[str]:
    """Create the optimizer's slots, and set its step counts.

    Parameters in one flat buffer share a count, and get the highest. Returns those whose count this has raised.
    """
    stored_types: dict[str, dict[str, torch.dtype]] = defaultdict(dict)
    for key, tensor in saved.slots.items():
        stored_types[key.name][key.slot] = tensor.spec.dtype
    # bitsandbytes keeps its moments in fp32 whatever the weight's type, and does not step with any other.
    weight_types = {} if live.is_bitsandbytes else saved.metadata.dtypes
    uneven = []
    for group in live.groups:
        for param in group.optimizer_params:
            scalars = {segment.name: saved.metadata.scalars.get(segment.name) or {} for segment in param.segments}
            latest = max(scalars.values(), key=lambda slots: step_of(slots) or 0)
            uneven += [name for name, slots in scalars.items() if step_of(slots) != step_of(latest)]
            slots = _slot_types(param, stored_types, weight_types)
            stored = [one.region.numel for one in param.segments if stored_types[one.name].keys() == slots.keys()]
            live.allocate(group, param, slots, dict(latest), zeroed=sum(stored) != local(param.param).numel())
    return uneven


def _slot_types(
    param: OptimizerParam, stored: Mapping[str, Mapping[str, torch.dtype]], weight_types: Mapping[str, torch.dtype]
) -> dict[str, torch.dtype]:
    """Return each slot's dtype. A slot that was saved in its weight's dtype gets the weight's current dtype."""
    return {
        slot: param.param.dtype if dtype == weight_types.get(segment.name) else dtype
        for segment in param.segments
        for slot, dtype in stored.get(segment.name, {}).items()
    }


def _saved_kind(saved: SavedOptimizer, live: LiveOptimizer) -> str:
    """Return the class of the optimizer that was saved, under the name that `LiveOptimizer.kind` would give it."""
    kind = saved.metadata.kind or _guess_kind(saved, live)
    is_torchs = saved.slots and not any(key.slot == "state1" for key in saved.slots)
    if live.kind == BITSANDBYTES + kind and not is_torchs:  # Earlier releases recorded it without the prefix.
        return live.kind
    return kind


def _guess_kind(saved: SavedOptimizer, live: LiveOptimizer) -> str:
    """Tell the class of an optimizer that another program saved from its options and slots."""
    options = saved.metadata.groups[0].options.keys()
    has_live_options = live.optimizer.defaults.keys() - NOT_STATE - _NEWER_OPTIONS <= options
    is_adam = {"exp_avg", "exp_avg_sq"} <= {key.slot for key in saved.slots} and "momentum_decay" not in options
    if has_live_options and (is_adam or live.kind not in _ADAMS):
        return live.kind
    return "AdamW" if is_adam else "another optimizer"
