"""Finds out which ranks see the same folder. Such a set of ranks is a storage domain."""

import contextlib
import os
import secrets
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trainer_fsdp_fix.distributed.ranks import Ranks


@dataclass(frozen=True)
class DiskTopology:
    """The storage domain of each rank. A domain goes by its lowest rank, its leader; the main domain is 0."""

    rank: int
    disk_of: tuple[int, ...]
    hosts: tuple[str, ...]

    @property
    def my_disk(self) -> int:
        return self.disk_of[self.rank]

    @property
    def is_first_on_disk(self) -> bool:
        return self.my_disk == self.rank

    @cached_property
    def ranks_on(self) -> dict[int, list[int]]:
        """The ranks of each domain, by leader."""
        ranks_on: dict[int, list[int]] = {}
        for rank, leader in enumerate(self.disk_of):
            ranks_on.setdefault(leader, []).append(rank)
        return ranks_on

    def rank_on(self, disk: int, turn: int) -> int:
        """The ranks of `disk` in turn, for dealing out work."""
        ranks = self.ranks_on[disk]
        return ranks[turn % len(ranks)]


def detect_topology(folder: Path, ranks: Ranks, *, must_write: bool = True) -> DiskTopology:
    """Group the ranks by whether their `folder`, which need not exist, is the same one.

    Each rank leaves a marker with a new random name, which no client of a network filesystem can have cached as absent.
    Without `must_write`, a rank that cannot leave one is grouped only with ranks of its host that see the same inode.
    """
    if ranks.size == 1:
        return DiskTopology(0, (0,), (ranks.host,))
    folder = folder.resolve()
    anchor = next(path for path in (folder, *folder.parents) if path.is_dir())
    marker: Path | None = anchor / f".fsdp_safe-probe-{secrets.token_hex(8)}"
    try:
        assert marker
        marker.touch(exist_ok=False)
    except OSError:
        if must_write:
            raise
        marker = None
    try:
        status = anchor.stat()
        identity = (ranks.host, status.st_dev, status.st_ino)
        seen = ranks.gather("probe", (marker.name if marker else None, folder.parts[len(anchor.parts) :], identity))
        # Another rank's marker may lie higher or lower than ours, if the folder was made between the two looks.
        candidates = {folder.parts[len(path.parts) :]: path for path in (folder, *folder.parents)}

        def shares(name: str | None, below: tuple[str, ...], other: tuple[str, int, int]) -> bool:
            if below not in candidates:
                return False
            return os.path.exists(candidates[below] / name) if name else other == identity

        leader = next(rank for rank, report in enumerate(seen) if shares(*report))
        leaders = ranks.gather("domains", leader)
    finally:
        if marker:
            with contextlib.suppress(OSError):
                marker.unlink()
    for rank, leader in enumerate(leaders):
        leaders[rank] = leaders[leader]
    return DiskTopology(ranks.rank, tuple(leaders), tuple(host for _, _, (host, _, _) in seen))
