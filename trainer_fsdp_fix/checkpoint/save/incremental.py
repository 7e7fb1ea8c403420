"""Writes frozen weights once. Later checkpoints hard-link their files, for as long as the values stay the same."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import xxhash

from trainer_fsdp_fix.checkpoint.save.coverage import fingerprint
from trainer_fsdp_fix.checkpoint.save.tensor_plan import TensorPlan
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.sharding.shard import LocalShard
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.checksum import Digest


class FrozenFiles(NamedTuple):
    """What one rank did with some frozen weights in one save."""

    plan: TensorPlan
    values: int
    """The fingerprint of its shards. They are compared at each save, since code can change a frozen weight."""
    digests: dict[str, Digest]
    """Of the files that it wrote, before any other code could edit them."""


def fingerprint_shards(shards: Iterable[LocalShard]) -> int:
    """Return one hash of the values of all these shards."""
    return int(xxhash.xxh3_128_intdigest(b"".join(map(fingerprint, shards))))


def link_if_unchanged(
    plan: TensorPlan, values: int, before: FrozenFiles, source: Path, target: Path, ranks: Ranks
) -> dict[str, Digest] | None:
    """Link an earlier save's files from `source` into `target`, if no rank's values have changed.

    Every rank must call it. Returns the digests of this rank's files, or `None` if all have to be written anew.
    """
    if not all(ranks.gather("frozen unchanged", before.plan is plan and before.values == values)):
        return None
    linked = all(files.link_if_intact(source / path, target / path, digest) for path, digest in before.digests.items())
    return before.digests if all(ranks.gather("frozen linked", linked)) else None
