"""Fingerprints the frozen weights that an adapter's checkpoint leaves out, so that a resume notices another base model.

A fingerprint is the sum of the bit patterns of a tensor's elements. A sum does not depend on how the tensor is sharded.
Floats are first rounded to bf16, so that a run may move between fp32 and bf16. A few values are stored
with it, which tell rounding errors from another model. A quantised layer's tensors are summed as bytes.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from typing_extensions import override

from trainer_fsdp_fix.backends.base import Weight
from trainer_fsdp_fix.backends.modules import holds_data
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.save.plan import Captured
from trainer_fsdp_fix.checkpoint.save.snapshot import Snapshots
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite
from trainer_fsdp_fix.checkpoint.state.item import StatefulItem
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.filenames import base_fingerprints
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorSpec
from trainer_fsdp_fix.sharding.tensors import as_bytes, within_rounding
from trainer_fsdp_fix.sharding.tile import Tile

# Elements that are summed at a time. The sum widens them to 8 bytes each.
_CHUNK = 1 << 21
# Elements of each shard that are kept, to notice cheaply that training has changed it.
_SAMPLE = 4096
# Elements of each tensor that are stored with its fingerprint.
_STORED = 16


class _Known(NamedTuple):
    """One shard's part of a fingerprint, and a sample by which to notice that the shard has changed."""

    total: int
    values: dict[int, float]
    sample: torch.Tensor


class Reading(NamedTuple):
    """One rank's parts of the fingerprints, and the type in which each weight is compared, with its shape."""

    shards: dict[tuple[str, Tile, Region], tuple[int, dict[int, float]]]
    types: dict[str, tuple[torch.dtype, tuple[int, ...]]]


class BaseFingerprints:
    """Reads each frozen shard once, and again only if a sample of it has changed by more than rounding.

    Merging an adapter for generation and unmerging it leaves rounding errors in the base. The fingerprint must remain
    that of the model as the script loads it. Without `as_loaded`, such errors may be there before the first reading.
    """

    def __init__(self, *, as_loaded: bool = True) -> None:
        self.reset(as_loaded=as_loaded)

    def reset(self, *, as_loaded: bool) -> None:
        """Forget what has been read."""
        self._as_loaded = as_loaded
        self._known: dict[tuple[str, str, TensorSpec, Tile, Region], _Known] = {}

    def read(self, item: str, weights: Sequence[Weight]) -> Reading:
        """Compute this rank's parts of the fingerprints from the live weights. It uses no collective."""
        shards = {}
        for weight in weights:
            if holds_data(weight.data) and weight.data.numel():
                known = self._read(item, weight)
                shards[weight.name, weight.tile, weight.region] = (known.total, known.values)
        return Reading(shards, {weight.name: (_compared_as(weight), weight.spec.shape) for weight in weights})

    def encode(self, reading: Reading, ranks: Ranks) -> bytes | None:
        """Combine the ranks' readings into the file's content, which only rank 0 returns. Every rank must call it."""
        found = _describe(reading, ranks) if reading.types else None
        return json.dumps({"as_loaded": self._as_loaded, "weights": found}).encode() if found else None

    def check(self, item: str, saved: bytes, weights: Sequence[Weight], ranks: Ranks) -> None:
        """Raise unless the weights are those that `saved` describes. Every rank must call it."""
        record = json.loads(saved)
        then = record["weights"]
        now = _describe(self.read(item, [weight for weight in weights if weight.name in then]), ranks)
        differing = [n for n in now if now[n]["type"] == then[n]["type"] and now[n]["sum"] != then[n]["sum"]]
        is_exact = self._as_loaded and record["as_loaded"]
        changed = [name for name in differing if is_exact or not _are_close(now[name], then[name])]
        if changed := ranks.broadcast("changed base weights", changed):
            raise CheckpointError(
                f"it holds adapters for other frozen weights than this model has: {listing(changed)}. Load the same "
                "base model. If these are newly initialised, call set_seed before building the model, as in the run "
                "that saved it, and list them in modules_to_save in future runs. To go on with this base all the "
                f"same, delete {base_fingerprints(item)} from the checkpoint and run trainer-fsdp-fix verify "
                "--accept-edits."
            )
        if differing:
            logger.warning(
                "The frozen %s are close to those that the adapter was saved with, but not the same. Merging and "
                "unmerging an adapter has that effect. If the script does neither, check that it loads the same base.",
                listing(differing, 3),
            )

    def _read(self, item: str, weight: Weight) -> _Known:
        flat = as_bytes(weight.data) if _is_packed_in_floats(weight) else weight.data.reshape(-1)
        place = (item, weight.name, weight.spec, weight.tile, weight.region)
        step = len(flat) // _SAMPLE | 1  # Odd, so that it does not keep to one column of a matrix.
        sample, known = flat[::step].to("cpu", copy=True), self._known.get(place)
        if known is None or not (torch.equal(sample, known.sample) or within_rounding(sample, known.sample)):
            known = self._known[place] = _Known(_sum_of_bits(flat), _values_to_store(weight, flat), sample)
        return known


@dataclass(frozen=True)
class FrozenBase(StatefulItem):
    """Stands in a checkpoint for the frozen `weights` of the model `name`. A load restores nothing, but checks them."""

    name: str
    weights: Sequence[Weight]
    fingerprints: BaseFingerprints

    @override
    def writes(self, ranks: Ranks) -> list[BytesWrite]:
        return self._writes(self.fingerprints.read(self.name, self.weights), ranks)

    @override
    def capture(self, snapshots: Snapshots, ranks: Ranks) -> Captured:
        return Captured(functools.partial(self._writes, self.fingerprints.read(self.name, self.weights)))

    def _writes(self, reading: Reading, ranks: Ranks) -> list[BytesWrite]:
        data = self.fingerprints.encode(reading, ranks)
        return [BytesWrite(base_fingerprints(self.name), data)] if data else []

    @override
    def prepare_load(self, source: CheckpointSource) -> None:
        path = base_fingerprints(self.name)
        if path in source.files:
            self.fingerprints.check(self.name, source.files.path_of(path).read_bytes(), self.weights, source.ranks)


class SavedFingerprints:
    """A checkpoint's file of fingerprints, for comparing with whole tensors in one process and without a model."""

    def __init__(self, saved: bytes) -> None:
        record = json.loads(saved)
        self._as_loaded: bool = record["as_loaded"]
        self._entries: dict[str, dict[str, Any]] = record["weights"]

    @property
    def names(self) -> list[str]:
        """The live names of the frozen weights."""
        return list(self._entries)

    def matches(self, name: str, tensor: torch.Tensor) -> bool:
        """Return whether loading `tensor`, in any precision, gives the weight that the run had under `name`."""
        then = self._entries[name]
        dtype_name, *shape = then["type"]
        dtype = getattr(torch, dtype_name.removeprefix("torch."))
        if shape != list(tensor.shape) or dtype.is_floating_point != tensor.is_floating_point():
            return False
        flat = tensor.reshape(-1)
        # The run may have loaded the weight in fp16, and widened it afterwards as FSDP does.
        if any(_sum_of_bits(flat.to(loaded_as).to(dtype)) == then["sum"] for loaded_as in (flat.dtype, torch.float16)):
            return True
        values = flat[:: len(flat) // _STORED | 1].to(dtype).tolist()
        return not self._as_loaded and _are_close({"values": values}, then)


def _describe(reading: Reading, ranks: Ranks) -> dict[str, dict[str, Any]]:
    """Return each weight's fingerprint on rank 0. Of several replicas, only the lowest rank's is added."""
    reports = ranks.exchange("fingerprints", {0: reading.shards})
    shards = {place: part for rank in sorted(reports, reverse=True) for place, part in reports[rank].items()}
    found: dict[str, dict[str, Any]] = {}
    by_position: dict[str, dict[int, float]] = defaultdict(dict)
    for (name, _, _), (total, values) in sorted(shards.items()):
        dtype, shape = reading.types[name]
        entry = found.setdefault(name, {"type": [str(dtype), *shape], "sum": 0, "values": []})
        entry["sum"] += total
        by_position[name] |= values
    for name, values in by_position.items():
        found[name]["values"] = [values[position] for position in sorted(values)]
    return found


def _is_packed_in_floats(weight: Weight) -> bool:
    return weight.is_packed and weight.spec.dtype.is_floating_point and weight.spec.dtype.itemsize > 1


def _compared_as(weight: Weight) -> torch.dtype:
    return torch.uint8 if _is_packed_in_floats(weight) else _rounded(weight.spec.dtype)


def _rounded(dtype: torch.dtype) -> torch.dtype:
    """Return the type to compare in. fp16 is compared with fp16 only, since rounding twice differs from once."""
    return torch.bfloat16 if dtype in (torch.float32, torch.float64) else dtype


def _sum_of_bits(flat: torch.Tensor) -> int:
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    for chunk in Region.whole(len(flat)).chunks(_CHUNK):
        values = flat[chunk.slice].to(_rounded(flat.dtype))
        total += (values.view(torch.int16) if values.dtype.itemsize == 2 else as_bytes(values)).sum()
    return int(total)


def _values_to_store(weight: Weight, flat: torch.Tensor) -> dict[int, float]:
    """Return this shard's share of a few elements that are spread evenly over the whole tensor, by their positions."""
    if not flat.is_floating_point():
        return {}
    positions = range(0, weight.spec.numel, weight.spec.numel // _STORED | 1)
    in_tile = {position: weight.tile.part_in(Region.at(position, 1)).intersect(weight.region) for position in positions}
    mine = {position: one.start - weight.region.start for position, one in in_tile.items() if not one.is_empty}
    return dict(zip(mine, flat[list(mine.values())].to(_rounded(flat.dtype)).tolist(), strict=True))


def _are_close(now: dict[str, Any], then: dict[str, Any]) -> bool:
    first, second = (torch.tensor(entry["values"], dtype=torch.bfloat16, device="cpu") for entry in (now, then))
    return len(first) == len(second) > 0 and within_rounding(first, second)
