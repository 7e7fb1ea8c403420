"""Writes frozen weights once. Later checkpoints hard-link their files, for as long as the values stay the same."""

from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.save.tensor_plan import TensorPlan
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.checksum import Digest

# All checkpoints share a linked file, so silent corruption has to be noticed soon. A background save verifies its
# checksum every time. A blocking save does so once in this many saves, and otherwise only compares its stamp.
_SAVES_BETWEEN_READS = 10


class FrozenFiles(NamedTuple):
    """One rank's record of the files of frozen weights in a save. The next save uses it to decide whether to link."""

    plan: TensorPlan
    values: int
    """The fingerprint of its shards. They are compared at each save, since code can change a frozen weight."""
    digests: dict[str, Digest]
    """The digests of the files that this rank wrote, taken before any other code could edit them."""
    stamps: dict[str, files.Stamp | None]
    unread_for: int = 0
    """How many saves in a row have linked the files without reading them."""

    @classmethod
    def in_folder(
        cls, folder: Path, plan: TensorPlan, values: int, digests: dict[str, Digest], unread_for: int = 0
    ) -> "FrozenFiles":
        """Return the record of files that have just been written or linked."""
        return cls(plan, values, digests, {path: files.stamp(folder / path) for path in digests}, unread_for)


def link_if_unchanged(
    plan: TensorPlan, values: int, before: FrozenFiles, source: Path, target: Path, ranks: Ranks, *, blocks: bool
) -> FrozenFiles | None:
    """Link an earlier save's files from `source` into `target`, if no rank's values have changed.

    Every rank must call it. Returns `None` if all files have to be written anew. `blocks` says whether training waits.
    """
    if not all(ranks.gather_counts("frozen unchanged", before.plan is plan and before.values == values)):
        return None
    unread_for = (before.unread_for + 1) % _SAVES_BETWEEN_READS if blocks else 0
    linked = all(
        files.link_if_intact(source / path, target / path, digest, before.stamps[path] if unread_for else None)
        for path, digest in before.digests.items()
    )
    if not all(ranks.gather_counts("frozen linked", linked)):
        return None
    return FrozenFiles.in_folder(target, plan, values, before.digests, unread_for)
