"""Checks that this package's shards are the elements of the model that they claim to be.

A checksum shows that bytes have survived, not that they were the right bytes. So the backend gathers its parameters, a
unit at a time and by its own code, and each rank compares its shards with what arrives. A new model is full of zeros
and ones, which look the same wherever they lie. Each shard is therefore marked for the length of the check: a few of
its elements are given random values.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import xxhash

from trainer_fsdp_fix.backends.base import Backend, Weight
from trainer_fsdp_fix.backends.modules import holds_data
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard
from trainer_fsdp_fix.sharding.tensors import as_bytes, same_values

_MARKS_PER_SHARD = 64
_ACTION = "check the layout of the shards"


def check_layout(backend: Backend, ranks: Ranks, optimizers: Sequence[LiveOptimizer] = (), prefix: str = "") -> None:
    """Compare this rank's shards with the parameters that a forward pass would see. Every rank must call it.

    Args:
        optimizers: Those whose state is to be checked too. They need not have any yet.
        prefix: What the optimizers put before the names of this model's parameters.

    Raises:
        UnsupportedSetupError: On all ranks, naming the tensors that differ. The weights are as they were.
    """
    if not backend.sharded:  # The shards are the parameters themselves.
        return
    with ranks.together(_ACTION):
        backend.reshard()
        if any(ranks.gather("meta weights", any(weight.data.is_meta for weight in backend.weights()))):
            return
    # Undoing the marks takes a collective of the backend's, so a failure must have reached all ranks before that.
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as undo, ranks.together(_ACTION):
        undo.enter_context(backend.probing())
        weights = [weight for weight in backend.weights() if holds_data(weight.data) and not weight.is_buffer]
        for weight in weights:
            undo.enter_context(_marked(weight))
        shards = _shards_by_name(weights, optimizers, prefix)
        ranks.barrier("marked")
        backend.sync_compute_weights()
        wrong, seen = [], set[str]()
        for unit in backend.gathered_units():
            ranks.barrier("next unit")  # The backend's gather would wait for ever for a rank that has failed.
            with unit as gathered:
                wrong += [shard for name in gathered for shard in shards[name] if not _matches(shard, gathered[name])]
                seen.update(gathered)
            del gathered  # Otherwise it would stay in memory while the next unit is gathered.
        sharded_weights = [weight for weight in weights if weight.data.numel() < weight.spec.numel]
        wrong += [weight.shard("model") for weight in sharded_weights if seen.isdisjoint(weight.names)]
        _raise_for(wrong, backend, ranks)


def _shards_by_name(
    weights: Sequence[Weight], optimizers: Sequence[LiveOptimizer], prefix: str
) -> dict[str, list[LocalShard]]:
    """Return, under each name of a weight, its shard and shards that are laid out like its optimizer state."""
    slots = defaultdict(list)
    for optimizer in optimizers:
        # A slot has one value for each element of the tensor that the optimizer steps, so that tensor can stand in.
        for shard in optimizer.shards("optimizer", slots_of=lambda param: {"slots": param}):
            slots[shard.key.name].append(shard)
    shards = defaultdict(list)
    for weight in weights:
        for name in weight.names:
            shards[name] = [weight.shard("model"), *slots[prefix + weight.name]]
    return shards


@contextlib.contextmanager
def _marked(weight: Weight) -> Iterator[None]:
    """Overwrite the first and last elements and a few others with small whole numbers, which survive any cast."""
    count = weight.data.numel()
    if not (count and weight.data.is_contiguous()):
        yield
        return
    place = f"{weight.name} {weight.tile} {weight.region.start}"  # Replicas get the same marks, and others do not.
    generator = np.random.default_rng(xxhash.xxh3_64_intdigest(place.encode()))
    chosen = np.unique([0, count - 1, *generator.choice(count, min(count, _MARKS_PER_SHARD), replace=False)])
    marks = torch.from_numpy(generator.integers(2, 128, len(chosen))).to(weight.data.device, weight.data.dtype)
    positions = torch.from_numpy(chosen).to(weight.data.device)
    elements = as_bytes(weight.data.data).view(count, -1)  # Through `.data`, autograd does not count it as a change.
    originals = elements[positions]
    try:
        elements[positions] = as_bytes(marks).view(len(chosen), -1)
        yield
    finally:
        elements[positions] = originals


def _part_of(gathered: torch.Tensor | LocalShard, shard: LocalShard) -> torch.Tensor | None:
    """Return the elements of `gathered` that a shard claims to be, or `None` if it has no such elements."""
    if isinstance(gathered, LocalShard):
        fits = (gathered.spec.shape, gathered.tile) == (shard.spec.shape, shard.tile)
        if not (fits and gathered.region.contains(shard.region)):
            return None
        return shard.region.relative_to(gathered.region).read(gathered.data)
    if tuple(gathered.shape) != shard.spec.shape or shard.band.stop > gathered.numel():
        return None
    return shard.part_of(gathered.detach())


def _matches(shard: LocalShard, gathered: torch.Tensor | LocalShard) -> bool:
    """Compare a shard with its region of `gathered`, which may have been rounded or be on another device."""
    ours, theirs = shard.data.reshape(-1), _part_of(gathered, shard)
    return theirs is not None and all(
        same_values(ours[chunk.slice].to(theirs.device).to(theirs.dtype), theirs[chunk.slice])
        for chunk in Region.whole(len(ours)).chunks(WINDOW // shard.data.dtype.itemsize)
    )


def _raise_for(wrong: Sequence[LocalShard], backend: Backend, ranks: Ranks) -> None:
    mine = [f"the optimizer state of {shard.key.name}" if shard.key.slot else shard.key.name for shard in wrong]
    names = dict.fromkeys(name for report in ranks.gather_distinct("mismatches", mine).values() for name in report)
    if names:
        raise UnsupportedSetupError(
            f"{backend.label()} does not keep {listing(names, 6)} where trainer_fsdp_fix would read and write it, "
            "so a checkpoint would hold wrong values. Nothing was saved. Leave out any unusual FSDP or ZeRO option, "
            "and please report this set-up. If you are sure that the alarm is false, set check_layout=False "
            "(--fsdp_safe_check_layout false), and open a checkpoint with from_pretrained to see that it is right."
        )
