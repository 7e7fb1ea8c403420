"""`Record`: the saved state that brings a loader back to a batch, with digests to check that it got there."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.hf.trainer.data.generators import RandomStates
from trainer_fsdp_fix.hf.trainer.data.pipeline import Pipeline
from trainer_fsdp_fix.hf.trainer.data.snapshots import Snapshot

StoredSnapshots = dict[int, dict[str, Any]]
"""Snapshots by worker, in a form that can be read from a file safely. Without workers, the one key is 0."""


class Record(NamedTuple):
    """One rank's reading of an epoch so far. A read is one batch of `Pipeline.base`, and all counts are of reads.

    The anchor is a read shortly before the position. A resume goes there, by snapshots or by replaying the epoch. It
    repeats the reads from there on, which shows whether the data is the same, and restores what was read ahead.
    """

    consumed: int
    """The reads that have been trained on."""
    anchor: int
    """The index of the read at which a resume starts."""
    start: RandomStates
    """The generators before the epoch's iterator was made."""
    draws: tuple[tuple[int, RandomStates], ...] = ()
    """For a replay: pairs of a read's index and the states to set before it, of generators that training also uses."""
    recent: tuple[tuple[RandomStates, int | None], ...] = ()
    """For each read from the anchor on, the generators that have to be set before it, and the digest of its batch."""
    snapshots: StoredSnapshots | None = None
    """Each worker's snapshot at the anchor."""
    problem: str | None = None
    """Why a stream cannot be resumed from its state."""
    ended: bool = False
    """Whether the iterator had run out."""
    sizes: tuple[tuple[int, int], ...] = ()
    """For a stream whose batch size has changed in this epoch, pairs of an earlier size and the read that ended it."""
    head: tuple[Any, ...] = ()
    """The epoch's first samples, from which a dispatching loader fills up its last batch."""
    readers: int = 1
    workers: int = 0
    batch_size: int | None = None


def from_count(pipeline: Pipeline, batches: int, state: Mapping[str, Any], *, reads_ahead: bool) -> Record:
    """Make a record for `batches` batches of the loop, from the `state` of a checkpoint that has none that fits.

    Earlier releases saved the generators before the iterator was made, and before the first and the latest batch.
    """
    consumed = batches * pipeline.reads_per_batch
    if "record" in state:
        start, draws = state["record"]["start"], state["record"]["draws"][:1]
        return Record(consumed, consumed, start, draws)
    before_iter, first, last = (
        of_earlier_release(state.get(f"before_{name}"), pipeline) for name in ("iter", "first", "last")
    )
    if not pipeline.is_prepared:
        return Record(consumed, consumed, before_iter, ((0, first),))
    ahead = [last if batches > 1 else {}, *[{}] * (pipeline.reads_per_batch - 1)] if reads_ahead else []
    return Record(consumed, consumed, first, recent=tuple((states, None) for states in ahead))


def of_earlier_release(states: Mapping[str, Any] | None, pipeline: Pipeline) -> RandomStates:
    """Convert random states of an earlier release: its list under `loader` gets the names that `Generators` uses."""
    owners = {"generator": "generator", "synchronized_generator": "sampler.generator"}
    names = [name for attribute, name in owners.items() if getattr(pipeline.loader, attribute, None) is not None]
    return {**(states or {}), **dict(zip(names, (states or {}).get("loader", ()), strict=False))}


def stored(snapshots: Mapping[int, Snapshot]) -> StoredSnapshots:
    """Return snapshots in the form for a checkpoint. A state that is unsafe to unpickle is replaced by a `problem`."""
    result = {}
    for worker, snapshot in snapshots.items():
        one: dict[str, Any] = {"random": snapshot.random, "problem": snapshot.problem}
        try:
            if snapshot.state is not None:
                state = pickle.loads(snapshot.state)
                safe_pickle.encode(state, "its state")
                one["state"] = state
        except Exception as error:
            one["problem"] = str(error).removesuffix(".")
        result[worker] = one
    return result


def loaded(snapshots: StoredSnapshots | None) -> dict[int, Snapshot]:
    """Undo `stored`."""
    return {
        worker: Snapshot(one["random"], pickle.dumps(one["state"]) if "state" in one else None, one["problem"])
        for worker, one in (snapshots or {}).items()
    }


def host_copy(batch: Any) -> Any:
    """Return a copy of a batch in host memory and in plain containers."""
    if isinstance(batch, Mapping):
        return {key: host_copy(item) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        return [host_copy(item) for item in batch]
    return batch.detach().to("cpu", copy=True) if isinstance(batch, torch.Tensor) else batch


def is_storable(value: object) -> bool:
    """Return whether a checkpoint can hold a value."""
    try:
        safe_pickle.encode(value, "it")
    except UnsupportedSetupError:
        return False
    return True
