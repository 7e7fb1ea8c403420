"""Saves and loads optimizer state that cannot be cut by element. It is pickled, and loads only on the same layout."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.backends.optimizer_state_dict import get_state, set_state
from trainer_fsdp_fix.checkpoint.load import migration
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.errors import CheckpointError, OptimizerMismatchError
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.formats.filenames import for_rank

# Large libraries with classes that do more than hold values. Being an optimizer's base class earns them no trust.
_FRAMEWORKS = {"builtins", "abc", "typing", "torch", "transformers", "accelerate", "deepspeed"}


def save(draft: Draft, item: str, live: LiveOptimizer) -> dict[str, Any]:
    """Write each distinct state once, and return the entries of the summary that say where. Every rank must call it."""
    ranks, state = draft.ranks, get_state(live)
    layouts = ranks.gather("layouts", _layout(live, ranks.rank, ranks.size))
    has_replicas = layouts.count(layouts[ranks.rank]) > 1
    digests = ranks.gather("state digests", safe_pickle.fingerprint(state, _what(live)) if has_replicas else "")
    writers: dict[tuple[str, str], int] = {}
    by_layout: dict[str, str] = {}
    by_rank = {}
    for rank, (layout, digest) in enumerate(zip(layouts, digests, strict=True)):
        path = _file(item, writers.setdefault((layout, digest), rank))
        if by_layout.setdefault(layout, path) != path:
            by_rank[rank] = path
    if ranks.rank in writers.values():
        draft.write_large_object(_file(item, ranks.rank), state, _what(live), _packages_of(live))
    return {"opaque": by_layout, "by_rank": by_rank}


def dry_run(live: LiveOptimizer) -> None:
    """Raise what `save` would about this rank's state. One value of each kind stands for all, to keep it small."""
    state = get_state(live)
    slots = state["state_dict"].get("state", {})
    samples = {
        (slot, type(value)): value
        for entry in slots.values()
        for slot, value in (entry.items() if isinstance(entry, dict) else [(None, entry)])
        if type(value) is not torch.Tensor
    }
    rest = {name: value for name, value in state["state_dict"].items() if name != "state"}
    safe_pickle.encode([rest, state["cuts"], *samples.values()], _what(live), _packages_of(live))


def file_for(checkpoint: Checkpoint, summary: Mapping[str, Any], live: LiveOptimizer) -> str:
    """The file with this rank's state. Raises if the checkpoint has none for this layout."""
    ranks, info = checkpoint.ranks, checkpoint.manifest.info
    path = summary["opaque"].get(_layout(live, ranks.rank, ranks.size, checkpoint))
    by_rank = summary.get("by_rank", {})
    if path is None or (by_rank and info.get("ranks") != ranks.size):
        raise mismatch(checkpoint, live, "differs by rank" if path else "is not element-wise")
    return str(by_rank.get(ranks.rank, path))


def mismatch(checkpoint: Checkpoint, live: LiveOptimizer, reason: str) -> OptimizerMismatchError:
    info = checkpoint.manifest.info
    return OptimizerMismatchError(
        f"the state of {live.kind} {reason}, so it loads only on the layout that saved it: {info.get('backend')} on "
        f"{info.get('ranks')} ranks, with the same parameter groups. Resume on that, or set "
        "allow_fresh_optimizer=True to start a new optimizer from the saved weights."
    )


def load(checkpoint: Checkpoint, path: str, live: LiveOptimizer) -> None:
    """Every rank must call it."""
    packages, device = _packages_of(live), next(live.optimizer_params).param.device
    if not checkpoint.external:
        checkpoint.fetch([path])
        set_state(live, safe_pickle.load(checkpoint.folder / path, packages, device))
    elif checkpoint.topology.my_disk in checkpoint.locations[path]:
        live.optimizer.load_state_dict(safe_pickle.load(checkpoint.folder / path, packages, device))
    else:
        raise CheckpointError(f"{path} is not element-wise, so every node needs it. Copy it to this one.")


def as_it_is(checkpoint: Checkpoint, path: str, live: LiveOptimizer) -> dict[str, Any]:
    """The entries of a summary for another program's state dict, which every rank is to load unchanged."""
    return {"opaque": {_layout(live, checkpoint.ranks.rank, checkpoint.ranks.size, checkpoint): path}}


def _layout(live: LiveOptimizer, rank: int, size: int, checkpoint: Checkpoint | None = None) -> str:
    """Equal on two ranks, of this run or the one that wrote `checkpoint`, if one's state fits the other."""
    cuts = []
    for group in live.groups:
        optimizer_params = []
        for optimized in group.optimizer_params:
            segments = migration.segments_as_saved(checkpoint, optimized) if checkpoint else optimized.segments
            described = [[s.name, s.shape, *s.region, s.offset, *s.dim_order] for s in segments or ()]
            optimizer_params.append([list(optimized.param.shape), described])
        cuts.append(optimizer_params)
    own = (
        (rank, size, [tuple(param.shape) for param in live.params_outside_model]) if live.params_outside_model else None
    )
    return str(xxhash.xxh3_64_hexdigest(json.dumps([cuts, own]).encode()))


def _packages_of(live: LiveOptimizer) -> set[str]:
    """The state may hold objects from the optimizer's own package, such as GaLore's projectors."""
    return {kind.__module__.partition(".")[0] for kind in type(live.optimizer).__mro__} - _FRAMEWORKS


def _what(live: LiveOptimizer) -> str:
    return f"the state of {live.kind}"


def _file(item: str, rank: int) -> str:
    return for_rank(f"{item}/rank-*.pt", rank)
