"""Before a byte is written, the ranks agree that each tensor is covered exactly once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from trainer_fsdp_fix.cluster.ranks import Ranks
from trainer_fsdp_fix.cluster.transfer import WINDOW
from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.pieces import DimOrder, Key, Piece, Run, Spec, chunks
from trainer_fsdp_fix.report import listing
from trainer_fsdp_fix.storage.tensor_files import DTYPE_NAMES


@dataclass(frozen=True)
class Coverage:
    """`runs` says which rank supplies each range. `replicated` lists this rank's pieces by who else holds them."""

    specs: dict[Key, Spec]
    runs: dict[Key, list[Run]]
    replicated: dict[int, list[Key]]
    dim_orders: dict[Key, DimOrder] = field(default_factory=dict)
    """Of the tensors whose ranges are not counted in row-major order."""


def agree(pieces: Sequence[Piece], ranks: Ranks) -> Coverage:
    """Pool descriptions of the pieces, not their data, and settle who supplies what."""
    mine = {piece.key: piece for piece in pieces}
    if len(mine) != len(pieces):
        seen: set[Key] = set()
        twice = [piece.key for piece in pieces if piece.key in seen or seen.add(piece.key)]  # type: ignore[func-returns-value]
        raise CheckpointError(f"{listing(twice)} is held twice. Put each parameter in one optimizer group, once.")
    tables = ranks.gather_distinct("specs", {key: (piece.spec, piece.dim_order) for key, piece in mine.items()})
    specs, dim_orders = _merge(tables)
    ranges = np.array([(mine[key].start, mine[key].stop) if key in mine else (0, 0) for key in specs], dtype=np.int64)
    reports = ranks.exchange("ranges", {0: ranges.reshape(-1, 2)})
    runs: dict[Key, list[Run]] = {}
    replica_sets = {}
    if ranks.is_main:
        runs, sets = solve(specs, np.stack([reports[rank] for rank in range(ranks.size)], axis=1))
        replica_sets = dict(enumerate(sets.T))
    runs = ranks.broadcast("runs", runs)
    replicated = defaultdict(list)
    for key, replica_set in zip(specs, ranks.exchange("replicas", replica_sets)[0].tolist(), strict=True):
        if replica_set:
            replicated[replica_set].append(key)
    return Coverage(specs, runs, dict(replicated), dim_orders)


def solve(specs: Mapping[Key, Spec], ranges: np.ndarray) -> tuple[dict[Key, list[Run]], np.ndarray]:
    """From `ranges[tensor, rank] = (start, stop)`, choose one supplier for each range. Replicas share the work.

    Also returns, by tensor and rank, a number for the set of ranks that hold the same range, or 0 if no other does.
    """
    runs: dict[Key, list[Run]] = {}
    replica_sets = np.zeros(ranges.shape[:2], dtype=np.int64)
    # Their sum identifies a set of ranks.
    tokens = np.asarray(np.random.default_rng(0).integers(1, 1 << 40, ranges.shape[1]))
    loads = np.zeros(ranges.shape[1], dtype=np.int64)
    for row, (key, spec) in enumerate(specs.items()):
        holders = np.flatnonzero(ranges[row, :, 1] > ranges[row, :, 0])
        holders = holders[np.lexsort((ranges[row, holders, 1], ranges[row, holders, 0]))]
        starts, stops = ranges[row, holders].T
        firsts = np.flatnonzero((np.diff(starts, prepend=-1) != 0) | (np.diff(stops, prepend=-1) != 0))
        _check_tiling(key, spec, starts[firsts], stops[firsts], holders[firsts])
        runs[key] = []
        if not len(firsts):
            continue
        counts = np.diff(firsts, append=len(holders))
        replica_sets[row, holders] = np.repeat(
            np.where(counts > 1, np.add.reduceat(tokens[holders], firsts), 0), counts
        )
        replica = int(loads[: counts.min()].argmin())
        loads[replica] += spec.nbytes
        runs[key] = _compress(starts[firsts], stops[firsts] - starts[firsts], holders[firsts + replica])
    return runs, replica_sets


def fingerprint(piece: Piece) -> bytes:
    digest = xxhash.xxh3_64()
    for start, stop in chunks(piece.start, piece.stop, WINDOW // piece.spec.dtype.itemsize):
        digest.update(piece.read(start, stop).numpy().data)
    return bytes(digest.digest())


def _merge(tables: Mapping[int, Mapping[Key, tuple[Spec, DimOrder]]]) -> tuple[dict[Key, Spec], dict[Key, DimOrder]]:
    specs: dict[Key, Spec] = {}
    dim_orders: dict[Key, DimOrder] = {}
    source: dict[Key, int] = {}
    for rank, table in tables.items():
        for key, (spec, dim_order) in table.items():
            if specs.setdefault(key, spec) != spec:
                raise CheckpointError(
                    f"{key} is {specs[key]} on rank {source[key]} and {spec} on rank {rank}. "
                    "Build the same model on every rank."
                )
            if dim_orders.setdefault(key, dim_order) != dim_order:
                raise CheckpointError(
                    f"{key} has another memory format on rank {source[key]} than on rank {rank}. "
                    "Build the same model on every rank."
                )
            source.setdefault(key, rank)
    weights = [key for key in specs if not key.slot]
    for rank, table in tables.items():
        if absent := [key for key in weights if key not in table]:
            raise CheckpointError(
                f"{listing(absent)} exists on rank {source[absent[0]]} and not on rank {rank}. "
                "Build the same model on every rank."
            )
    if odd := [f"{key} is {spec}" for key, spec in specs.items() if spec.dtype not in DTYPE_NAMES]:
        raise UnsupportedSetupError(f"{listing(odd)}, a type that safetensors cannot store. Use another.")
    return specs, {key: dim_order for key, dim_order in dim_orders.items() if dim_order}


def _check_tiling(key: Key, spec: Spec, starts: np.ndarray, stops: np.ndarray, holders: np.ndarray) -> None:
    ends, beginnings = np.append(0, stops), np.append(starts, spec.numel)
    for index in np.flatnonzero(ends != beginnings)[:1]:
        before = f"rank {holders[index - 1]}'s piece" if index else "the start"
        after = f"rank {holders[index]}'s piece" if index < len(holders) else "the end"
        low, high = sorted((ends[index], beginnings[index]))
        fault = "no rank holds" if ends[index] < beginnings[index] else "pieces overlap in"
        raise CheckpointError(
            f"{fault} elements {low}:{high} of {key}, between {before} and {after}. The ranks disagree about how it "
            "is sharded: look for code that changes parameters or optimizer state on some ranks only."
        )


def _compress(starts: np.ndarray, lengths: np.ndarray, holders: np.ndarray) -> list[Run]:
    breaks = np.flatnonzero((np.diff(lengths, prepend=-1) != 0) | (np.diff(holders, prepend=-2) != 1))
    columns = starts[breaks], lengths[breaks], np.diff(breaks, append=len(starts)), holders[breaks]
    return [Run(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]
