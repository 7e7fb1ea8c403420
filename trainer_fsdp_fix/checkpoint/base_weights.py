"""Fingerprints the frozen weights that an adapter's checkpoint leaves out, so that a resume notices another base model.

A fingerprint is the sum of the bit patterns of a tensor's elements. A sum does not depend on how the tensor is sharded.
Floats are first rounded to bf16, so that a run may move between fp32 and bf16.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import torch

from trainer_fsdp_fix.backends.base import Weight, holds_data
from trainer_fsdp_fix.cluster.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.pieces import Spec, as_bytes, chunks, within_rounding
from trainer_fsdp_fix.report import listing

# Elements that are summed at a time. The sum widens them to 8 bytes each.
_CHUNK = 1 << 21
# Elements of each shard that are kept, to notice cheaply that training has changed it.
_SAMPLE = 4096


class _Known(NamedTuple):
    total: int
    sample: torch.Tensor


class BaseWeights:
    """Reads each frozen shard once, and again only if a sample of it has changed by more than rounding.

    Merging an adapter for generation and unmerging it leaves rounding errors in the base. The fingerprint must remain
    that of the model as the script loads it.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, str, Spec, int, int], _Known] = {}

    def fingerprints(self, owner: str, weights: Sequence[Weight], ranks: Ranks) -> bytes | None:
        """The content of `file_of(owner)` on rank 0, and `None` on the others. Every rank must call it."""
        found = self._describe(owner, weights, ranks) if weights else None
        return json.dumps(found).encode() if found else None

    def check(self, owner: str, saved: bytes, weights: Sequence[Weight], ranks: Ranks) -> None:
        """Raise unless the weights are those that `saved` describes. Every rank must call it."""
        then = json.loads(saved)
        now = self._describe(owner, [weight for weight in weights if weight.name in then], ranks)
        changed = [name for name, (*kind, total) in now.items() if kind == then[name][:-1] and total != then[name][-1]]
        if changed := ranks.broadcast("changed base weights", changed):
            raise CheckpointError(
                f"it holds adapters for other frozen weights than this model has: {listing(changed)}. Load the same "
                "base model. If these are newly initialised, call set_seed before building the model, as in the run "
                "that saved it, and list them in modules_to_save in future runs. To go on with this base all the "
                f"same, delete {file_of(owner)} from the checkpoint and run trainer-fsdp-fix verify --accept-edits."
            )

    def _describe(self, owner: str, weights: Sequence[Weight], ranks: Ranks) -> dict[str, list[object]]:
        """On rank 0, each weight's type, shape and sum. Of several replicas of a range, the first rank's counts."""
        mine = {
            (weight.name, weight.start): self._total(owner, weight)
            for weight in weights
            if holds_data(weight.data) and weight.data.numel()
        }
        reports = ranks.exchange("fingerprints", {0: mine})
        sums: dict[tuple[str, int], int] = {}
        for rank in sorted(reports, reverse=True):
            sums.update(reports[rank])
        totals: dict[str, int] = {}
        for (name, _), value in sums.items():
            totals[name] = totals.get(name, 0) + value
        specs = {weight.name: weight.spec for weight in weights if weight.name in totals}
        return {name: [str(_rounded(spec.dtype)), list(spec.shape), totals[name]] for name, spec in specs.items()}

    def _total(self, owner: str, weight: Weight) -> int:
        flat = weight.data.reshape(-1)
        place = (owner, weight.name, weight.spec, weight.start, len(flat))
        step = len(flat) // _SAMPLE | 1  # Odd, so that it does not keep to one column of a matrix.
        sample, known = flat[::step].to("cpu", copy=True), self._known.get(place)
        if known is None or not within_rounding(sample, known.sample):
            known = self._known[place] = _Known(_sum_of_bits(flat), sample)
        return known.total


def file_of(owner: str) -> str:
    return f"{owner}_state/base.json"


def _rounded(dtype: torch.dtype) -> torch.dtype:
    """fp16 stays as it is, and so is compared with fp16 only: rounding twice is not the same as rounding once."""
    return torch.bfloat16 if dtype in (torch.float32, torch.float64) else dtype


def _sum_of_bits(flat: torch.Tensor) -> int:
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    for start, stop in chunks(0, len(flat), _CHUNK):
        values = flat[start:stop].to(_rounded(flat.dtype))
        total += (values.view(torch.int16) if values.dtype.itemsize == 2 else as_bytes(values)).sum()
    return int(total)
