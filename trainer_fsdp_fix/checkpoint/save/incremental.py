"""Frozen weights are written once. Later checkpoints hard-link the files, for as long as the values stay the same."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from trainer_fsdp_fix.checkpoint.lifecycle.replication import Copy
from trainer_fsdp_fix.checkpoint.save.coverage import fingerprint
from trainer_fsdp_fix.checkpoint.save.file_index import SavedCheckpoint
from trainer_fsdp_fix.checkpoint.save.planner import Plan
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.formats.manifest import FileRecord
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.checksum import Digest


class Frozen(NamedTuple):
    """This rank's frozen pieces at one save. Values are compared, since code can change a frozen weight."""

    plan: Plan
    values: int


def describe(plan: Plan, shards: Mapping[TensorKey, LocalShard]) -> Frozen:
    return Frozen(plan, xxhash.xxh3_128_intdigest(b"".join(map(fingerprint, shards.values()))))


def link_if_unchanged(
    now: Frozen, before: Frozen | None, previous: SavedCheckpoint | None, folder: Path, ranks: Ranks
) -> dict[str, Digest] | None:
    """A collective. The digests of this rank's files, or `None` if all ranks have to write theirs anew."""
    unchanged = before is not None and before.plan is now.plan and before.values == now.values
    if not all(ranks.gather("frozen unchanged", unchanged)) or previous is None:
        return None
    digests = {file.path: previous.digests_as_written[file.path] for file in now.plan.files}
    linked = all(
        files.link_if_intact(previous.folder / path, folder / path, digest) for path, digest in digests.items()
    )
    return digests if all(ranks.gather("frozen linked", linked)) else None


def link_copies(
    needed: Sequence[Copy],
    records: Mapping[str, FileRecord],
    previous: SavedCheckpoint,
    folder: Path,
    topology: DiskTopology,
    ranks: Ranks,
) -> list[Copy]:
    """A collective. The same for the spare copies of such files on other nodes. Returns those still to be sent."""
    linked = [
        copy
        for turn, copy in enumerate(needed)
        if topology.rank_on(copy.target, turn) == ranks.rank
        and copy.path.endswith(".safetensors")
        and previous.manifest.files.get(copy.path, [None])[0] == records[copy.path].digest
        and files.link_if_intact(previous.folder / copy.path, folder / copy.path, records[copy.path].digest)
    ]
    done = {copy for report in ranks.gather("copies linked", linked) for copy in report}
    return [copy for copy in needed if copy not in done]
