"""Fingerprints the frozen weights that an adapter's checkpoint leaves out, so that a resume notices another base model.

A fingerprint is the sum of the bit patterns of a tensor's elements. A sum does not depend on how the tensor is sharded.
Floats are first rounded to bf16, so that a run may move between fp32 and bf16.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from trainer_fsdp_fix.backends.base import Backend, Weight, holds_data
from trainer_fsdp_fix.checkpoint.draft import Draft
from trainer_fsdp_fix.checkpoint.find import Checkpoint
from trainer_fsdp_fix.cluster.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.pieces import as_bytes, chunks
from trainer_fsdp_fix.report import listing

# Elements that are summed at a time. The sum widens them to 8 bytes each.
_CHUNK = 1 << 21


class _Fingerprint(NamedTuple):
    """Two of them say something about each other only if their `kind` and `shape` are the same."""

    kind: str
    shape: tuple[int, ...]
    total: int


def save_fingerprints(draft: Draft, owner: str, left_out: Sequence[Weight]) -> None:
    """Record the weights that the checkpoint does not hold. Every rank must call it."""
    if not left_out:
        return
    if found := _fingerprints(left_out, draft.ranks):
        draft.write_object(_file(owner), {name: tuple(one) for name, one in found.items()}, "the base's fingerprints")


def check_fingerprints(checkpoint: Checkpoint, owner: str, backend: Backend) -> None:
    """Raise unless the wrapped model's frozen weights are those that were saved. Every rank must call it."""
    saved = {name: _Fingerprint(*one) for name, one in (checkpoint.read(_file(owner)) or {}).items()}
    if not saved:
        return
    live = _fingerprints([weight for weight in backend.weights() if weight.name in saved], checkpoint.ranks)
    changed = [
        name
        for name, now in live.items()
        if (now.kind, now.shape) == (saved[name].kind, saved[name].shape) and now.total != saved[name].total
    ]
    if changed := checkpoint.ranks.broadcast("changed base weights", changed):
        raise CheckpointError(
            f"it holds adapters for other frozen weights than this model has: {listing(changed)}. Load the same base "
            "model. If these are newly initialised, call set_seed before building the model, with the seed of the run "
            "that saved it, and list them in modules_to_save in future runs. To train the adapters on this base all "
            "the same, open them with PeftModel.from_pretrained and start a new run."
        )


def _file(owner: str) -> str:
    return f"{owner}_state/base.pt"


def _fingerprints(weights: Sequence[Weight], ranks: Ranks) -> dict[str, _Fingerprint]:
    """By name on rank 0, and empty on the others. Of several replicas of a range, the first rank's counts."""
    mine = {
        (weight.name, weight.start): _sum_of_bits(weight.data)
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
    return {name: _Fingerprint(_kind(spec.dtype), spec.shape, totals[name]) for name, spec in specs.items()}


def _kind(dtype: torch.dtype) -> str:
    """Rounding to fp16 and then to bf16 is not the same as rounding to bf16, so fp16 is a kind of its own."""
    return str(torch.bfloat16 if dtype in (torch.float32, torch.float64) else dtype)


def _sum_of_bits(data: torch.Tensor) -> int:
    flat, total = data.reshape(-1), torch.zeros((), dtype=torch.int64, device=data.device)
    for start, stop in chunks(0, len(flat), _CHUNK):
        values = flat[start:stop]
        if values.dtype in (torch.float32, torch.float64):
            values = values.bfloat16()
        total += (values.view(torch.int16) if values.dtype.itemsize == 2 else as_bytes(values)).sum()
    return int(total)
