"""Finds out which ranks share a disk.

A disk here is a set of ranks that see the same folder at a path. With a shared filesystem there is one, and with local
storage there is one for each node.
"""

import contextlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.activity import working_on


@dataclass(frozen=True)
class DiskTopology:
    """The disk and the host of each rank, as seen from `rank`. A disk's number is its first rank, so rank 0's is 0."""

    rank: int
    disk_of: tuple[int, ...]
    hosts: tuple[str, ...]

    @property
    def my_disk(self) -> int:
        """The disk of this rank."""
        return self.disk_of[self.rank]

    @property
    def is_first_on_disk(self) -> bool:
        """Whether this rank is the one that does what must be done once on its disk, such as a rename."""
        return self.my_disk == self.rank

    @cached_property
    def ranks_on(self) -> dict[int, list[int]]:
        """The ranks on each disk."""
        ranks_on: dict[int, list[int]] = {}
        for rank, disk in enumerate(self.disk_of):
            ranks_on.setdefault(disk, []).append(rank)
        return ranks_on

    def rank_on(self, disk: int, turn: int) -> int:
        """Return the rank on `disk` that does task number `turn`, when tasks are dealt out in turn."""
        ranks = self.ranks_on[disk]
        return ranks[turn % len(ranks)]


class _Probe(NamedTuple):
    """What a rank tells the others about its anchor: the innermost folder on the path that exists."""

    marker: str | None
    """The name of the file that it has made in the anchor, if it could."""
    below_anchor: tuple[str, ...]
    """The rest of the path."""
    host: str
    inode: tuple[int, int]
    """The anchor's device and inode numbers."""


def detect_topology(folder: Path, ranks: Ranks, *, must_write: bool = True) -> DiskTopology:
    """Group the ranks by whether their `folder`, which need not exist, is the same one. Every rank must call it.

    Each rank leaves a marker with a new random name, which no client of a network filesystem can have cached as absent.
    Without `must_write`, a rank that cannot leave one is grouped only with ranks of its host that see the same inode.
    """
    if ranks.size == 1:
        return DiskTopology(0, (0,), (ranks.host,))
    folder = folder.resolve()
    anchor = next(path for path in (folder, *folder.parents) if path.is_dir())
    marker = _leave_marker(anchor, must_write=must_write)
    try:
        status, below_anchor = anchor.stat(), folder.relative_to(anchor).parts
        mine = _Probe(marker.name if marker else None, below_anchor, ranks.host, (status.st_dev, status.st_ino))
        probes = ranks.gather("probe", mine)
        first_seen = next((rank for rank, probe in enumerate(probes) if _shares_disk(folder, mine, probe)), None)
        if first_seen is None or not _shares_disk(folder, mine, mine):  # The others' markers may be gone too.
            raise CheckpointError(f"{marker} was deleted while it was in use. Has another job just started there?")
        disk_of = ranks.gather("disks", first_seen)
    finally:
        if marker:
            with contextlib.suppress(OSError):
                marker.unlink()
    # The lowest rank that one rank sees may itself see a lower one. All three are then on one disk.
    for rank, first_seen in enumerate(disk_of):
        disk_of[rank] = disk_of[first_seen]
    return DiskTopology(ranks.rank, tuple(disk_of), tuple(probe.host for probe in probes))


def _leave_marker(anchor: Path, *, must_write: bool) -> Path | None:
    marker = folders.hidden(anchor, folders.Purpose.PROBE, folders.new_id())
    try:
        with working_on("writing", marker):
            marker.touch(exist_ok=False)
    except OSError:
        if must_write:
            raise
        return None
    return marker


def _shares_disk(folder: Path, mine: _Probe, other: _Probe) -> bool:
    # The other rank's anchor may be higher or lower on the path than ours, if a folder was made between the two looks.
    for anchor in (folder, *folder.parents):
        if folder.relative_to(anchor).parts == other.below_anchor:
            if other.marker:
                return os.path.exists(anchor / other.marker)
            return (other.host, other.inode) == (mine.host, mine.inode)
    return False
