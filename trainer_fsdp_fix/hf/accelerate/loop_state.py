"""Saves and loads a custom loop's small state: schedulers, scaler, samplers, registered objects and generators."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import SeedableRandomSampler
from typing_extensions import override

from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite
from trainer_fsdp_fix.checkpoint.state import param_groups, per_rank, rng
from trainer_fsdp_fix.checkpoint.state.item import Restore, StatefulItem
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState
from trainer_fsdp_fix.checkpoint.state.registered import is_sharded_model
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.filenames import LOOP_STATE, SCALER, for_rank
from trainer_fsdp_fix.hf.compat import Prepared, bare_optimizer
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.sharding.names import numbered

# The keys in the file, which also name these things in errors.
_SCHEDULERS, _OBJECTS, _LOADERS = "schedulers", "registered objects", "stateful loaders"


@dataclass
class LoopState(StatefulItem):
    """All that an accelerator has beside models and optimizers. Load it last, since it sets the random generators."""

    accelerator: Accelerator
    prepared: Prepared
    may_lack: bool = False
    """Whether a load accepts a checkpoint that has none of some kind of object."""
    before_restoring: Callable[[], None] | None = None
    absent: list[str] = field(default_factory=list, init=False)
    """After `prepare_load`, the kinds of object that the checkpoint has no state for."""
    saved_schedulers: list[Any] = field(default_factory=list, init=False)
    """After `prepare_load`, the states that `Schedulers` restores."""

    @override
    def writes(self, ranks: Ranks) -> list[BytesWrite]:
        """Return this rank's random state, and the rest of its state if that differs from rank 0's."""
        accelerator = self.accelerator
        state = {"step": accelerator.step, "scaler": accelerator.scaler and accelerator.scaler.state_dict()}
        state |= {kind: [one.state_dict() for one in objects] for kind, objects in self._stateful().items()}
        what = "the state of a scheduler, data loader or registered object"
        samplers = [_order_of(loader) for loader in self.prepared.loaders]
        random = rng.write_for(ranks.rank, {"now": rng.capture([accelerator.device]), "samplers": samplers})
        if per_rank.needs_file(state, what, ranks):
            return [BytesWrite.pickled(for_rank(LOOP_STATE, ranks.rank), state, what), random]
        return [random]

    @override
    def prepare_load(self, source: CheckpointSource) -> Restore:
        random = rng.read_own(source)
        state = _read_ours(source) or _read_accelerates(source, step=(random or {}).get("step", 0))
        self.saved_schedulers = state[_SCHEDULERS]
        self.absent = [] if random else ["random generators"]
        for kind, objects in self._stateful().items():
            if self.may_lack and objects and not state[kind]:
                self.absent.append(kind)
            elif len(objects) != len(state[kind]) and (objects or self.prepared.optimizers):
                raise CheckpointError(
                    f"it holds {len(state[kind])} {kind}, and this accelerator has {len(objects)}. Nothing was "
                    "changed. Prepare and register the same ones, in the same order, before load_state."
                )
        return functools.partial(self._restore, state, random)

    def _restore(self, state: dict[str, Any], random: dict[str, Any] | None) -> None:
        if self.before_restoring:
            self.before_restoring()
        accelerator, stateful = self.accelerator, self._stateful()
        accelerator.step = state.get("step", 0)
        if accelerator.scaler and state.get("scaler"):
            accelerator.scaler.load_state_dict(state["scaler"])
        for kind in (_OBJECTS, _LOADERS):
            for one, saved in zip(stateful[kind], state[kind], strict=False):
                one.load_state_dict(saved)
        if random:
            for loader, order in zip(self.prepared.loaders, random.get("samplers", ()), strict=False):
                _restore_order(loader, order)
            rng.restore(random["now"], [accelerator.device])

    def _stateful(self) -> dict[str, list[Any]]:
        """Return the live objects that have a `state_dict`, by kind."""
        return {
            _SCHEDULERS: self.prepared.schedulers,
            _OBJECTS: [one for one in self.prepared.objects if not is_sharded_model(one)],
            _LOADERS: [one for one in self.prepared.loaders if getattr(one, "use_stateful_dataloader", False)],
        }


@dataclass(frozen=True)
class Schedulers(StatefulItem):
    """The schedulers of a `LoopState`, which saves them. They are an item of their own to be loaded before optimizers.

    A scheduler is restored only if its optimizer's state is. If its optimizer is unknown, all optimizers must be.
    """

    loop: LoopState
    optimizers: Sequence[OptimizerState]
    """One for each prepared optimizer, in order."""

    @override
    def writes(self, ranks: Ranks) -> list[BytesWrite]:
        return []

    @override
    def prepare_load(self, source: CheckpointSource) -> Restore:
        return self._restore

    def _restore(self) -> None:
        prepared = self.loop.prepared
        by_id = dict(zip(map(id, prepared.optimizers), self.optimizers, strict=True))
        for scheduler, state in zip(prepared.schedulers, self.loop.saved_schedulers, strict=False):
            steered = bare_optimizer(getattr(getattr(scheduler, "scheduler", None), "optimizer", None))
            if optimizer := by_id.get(id(steered)):
                if optimizer.is_continued:
                    param_groups.restore_scheduler(scheduler, state, optimizer.group_matches)
            elif all(optimizer.is_continued for optimizer in self.optimizers):
                param_groups.restore_scheduler(scheduler, state, None)


def _read_ours(source: CheckpointSource) -> dict[str, Any] | None:
    """Return this rank's state if it saved one of its own, and otherwise rank 0's."""
    if per_rank.loses_differences(source, LOOP_STATE) and source.ranks.is_main:
        logger.warning("The ranks' registered objects or loaders differed. %s", per_rank.describe_loss(source))
    return source.read_own_state(per_rank.file_to_load(source, LOOP_STATE))


def _read_accelerates(source: CheckpointSource, step: int) -> dict[str, Any]:
    """Collect the same state from the files of accelerate or Trainer, which give each object a numbered one."""

    def series(name: Callable[[int], str]) -> list[Any]:
        states = (source.read_state(name(index)) for index in itertools.count())
        return list(itertools.takewhile(lambda state: state is not None, states))

    schedulers = series(lambda n: f"{numbered('scheduler', n)}.bin") or series(
        lambda n: f"{numbered('scheduler', n)}.pt"
    )
    return {
        "step": step,
        "scaler": source.read_state(SCALER),
        _SCHEDULERS: schedulers,
        _OBJECTS: series("custom_checkpoint_{}.pkl".format),
        _LOADERS: series(lambda n: f"{numbered('dl_state_dict', n)}.bin"),
    }


def _sampler_of(loader: Any) -> Any:
    """Return the innermost sampler."""
    for name in ("batch_sampler", "sampler"):
        if (inner := getattr(loader, name, None)) is not None:
            return _sampler_of(inner)
    return loader


def _order_of(loader: Any) -> dict[str, Any]:
    """Return what decides the order of a loader's next epoch."""
    sampler = _sampler_of(loader)
    if isinstance(sampler, SeedableRandomSampler):
        return {"epoch": loader.iteration, "seed": sampler.initial_seed}
    generator = getattr(sampler, "generator", None)
    return {"epoch": loader.iteration, "generator": generator and generator.get_state()}


def _restore_order(loader: Any, order: dict[str, Any]) -> None:
    sampler = _sampler_of(loader)
    loader.set_epoch(order["epoch"])
    if "seed" in order:
        sampler.initial_seed = order["seed"]
    elif order["generator"] is not None and getattr(sampler, "generator", None) is not None:
        sampler.generator.set_state(order["generator"])
