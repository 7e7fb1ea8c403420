"""Fingerprints the frozen weights that an adapter's checkpoint leaves out, so that a resume notices another base model.

A fingerprint is the sum of the bit patterns of a tensor's elements. A sum does not depend on how the tensor is sharded.
Floats are first rounded to bf16, so that a run may move between fp32 and bf16. A few values are stored
with it, which tell rounding errors from another model.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from trainer_fsdp_fix.backends.base import Weight
from trainer_fsdp_fix.backends.modules import holds_data
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorSpec
from trainer_fsdp_fix.sharding.tensors import as_bytes, within_rounding

# Elements that are summed at a time. The sum widens them to 8 bytes each.
_CHUNK = 1 << 21
# Elements of each shard that are kept, to notice cheaply that training has changed it.
_SAMPLE = 4096
# Elements of each tensor that are stored with its fingerprint.
_STORED = 16


class _Known(NamedTuple):
    total: int
    values: list[float]
    sample: torch.Tensor


class BaseFingerprints:
    """Reads each frozen shard once, and again only if a sample of it has changed by more than rounding.

    Merging an adapter for generation and unmerging it leaves rounding errors in the base. The fingerprint must remain
    that of the model as the script loads it. Without `as_loaded`, such errors may be there before the first reading.
    """

    def __init__(self, *, as_loaded: bool = True) -> None:
        self._as_loaded = as_loaded
        self._known: dict[tuple[str, str, TensorSpec, Region], _Known] = {}

    def fingerprints(self, item: str, weights: Sequence[Weight], ranks: Ranks) -> bytes | None:
        """The content of `file_of(owner)` on rank 0, and `None` on the others. Every rank must call it."""
        found = self._describe(item, weights, ranks) if weights else None
        return json.dumps({"as_loaded": self._as_loaded, "weights": found}).encode() if found else None

    def check(self, item: str, saved: bytes, weights: Sequence[Weight], ranks: Ranks) -> None:
        """Raise unless the weights are those that `saved` describes. Every rank must call it."""
        record = json.loads(saved)
        then = record["weights"]
        now = self._describe(item, [weight for weight in weights if weight.name in then], ranks)
        differing = [n for n in now if now[n]["type"] == then[n]["type"] and now[n]["sum"] != then[n]["sum"]]
        is_exact = self._as_loaded and record["as_loaded"]
        changed = [name for name in differing if is_exact or not _are_close(now[name], then[name])]
        if changed := ranks.broadcast("changed base weights", changed):
            raise CheckpointError(
                f"it holds adapters for other frozen weights than this model has: {listing(changed)}. Load the same "
                "base model. If these are newly initialised, call set_seed before building the model, as in the run "
                "that saved it, and list them in modules_to_save in future runs. To go on with this base all the "
                f"same, delete {file_of(item)} from the checkpoint and run trainer-fsdp-fix verify --accept-edits."
            )
        if differing:
            logger.warning(
                "The frozen %s are close to those that the adapter was saved with, but not the same. Merging and "
                "unmerging an adapter has that effect. If the script does neither, check that it loads the same base.",
                listing(differing, 3),
            )

    def _describe(self, item: str, weights: Sequence[Weight], ranks: Ranks) -> dict[str, dict[str, Any]]:
        """On rank 0, each weight's fingerprint. Of several replicas of a range, the first rank's counts."""
        mine = {
            (weight.name, weight.region): self._read(item, weight)[:2]
            for weight in weights
            if holds_data(weight.data) and weight.data.numel()
        }
        reports = ranks.exchange("fingerprints", {0: mine})
        shards = {place: part for rank in sorted(reports, reverse=True) for place, part in reports[rank].items()}
        types = {weight.name: [str(_rounded(weight.spec.dtype)), *weight.spec.shape] for weight in weights}
        found: dict[str, dict[str, Any]] = {}
        for (name, _), (total, values) in sorted(shards.items()):
            entry = found.setdefault(name, {"type": types[name], "sum": 0, "values": []})
            entry["sum"] += total
            entry["values"] += values
        return found

    def _read(self, item: str, weight: Weight) -> _Known:
        flat = weight.data.reshape(-1)
        place = (item, weight.name, weight.spec, weight.region)
        step = len(flat) // _SAMPLE | 1  # Odd, so that it does not keep to one column of a matrix.
        sample, known = flat[::step].to("cpu", copy=True), self._known.get(place)
        if known is None or not within_rounding(sample, known.sample):
            known = self._known[place] = _Known(_sum_of_bits(flat), _values_to_store(weight, flat), sample)
        return known


def file_of(item: str) -> str:
    return f"{item}_state/base.json"


def _rounded(dtype: torch.dtype) -> torch.dtype:
    """fp16 stays as it is, and so is compared with fp16 only: rounding twice is not the same as rounding once."""
    return torch.bfloat16 if dtype in (torch.float32, torch.float64) else dtype


def _sum_of_bits(flat: torch.Tensor) -> int:
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    for chunk in Region.whole(len(flat)).chunks(_CHUNK):
        values = flat[chunk.slice].to(_rounded(flat.dtype))
        total += (values.view(torch.int16) if values.dtype.itemsize == 2 else as_bytes(values)).sum()
    return int(total)


def _values_to_store(weight: Weight, flat: torch.Tensor) -> list[float]:
    """This shard's share of elements that are spread evenly over the whole tensor."""
    step = weight.spec.numel // _STORED | 1
    return (
        flat[-weight.region.start % step :: step].to(_rounded(flat.dtype)).tolist() if flat.is_floating_point() else []
    )


def _are_close(now: dict[str, Any], then: dict[str, Any]) -> bool:
    first, second = (torch.tensor(entry["values"], dtype=torch.bfloat16, device="cpu") for entry in (now, then))
    return len(first) == len(second) > 0 and within_rounding(first, second)
