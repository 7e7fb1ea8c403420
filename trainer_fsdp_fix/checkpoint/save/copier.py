"""Gives a new checkpoint's files their copies on other disks."""

from collections.abc import Sequence
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.file_copies import Copy, copy_files, missing_copies, with_copies
from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave
from trainer_fsdp_fix.checkpoint.save.file_index import FileIndex
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.messages import logger, readable_size
from trainer_fsdp_fix.storage import files


class Copier:
    """Keeps each file on `copy_count` disks, and says once how much space that takes."""

    def __init__(self, copy_count: int) -> None:
        self._copy_count = copy_count
        self._has_warned = False

    def add_copies(
        self,
        folder: Path,
        index: FileIndex,
        topology: DiskTopology,
        ranks: Ranks,
        link_from: CommittedSave | None = None,
    ) -> FileIndex:
        """Make the missing copies, and return the index with them. Every rank must call it.

        If a disk has an identical file in the checkpoint `link_from`, that is hard-linked instead of being sent again.
        """
        needed = to_send = missing_copies(index.records, index.locations, topology.ranks_on, self._copy_count)
        if needed and link_from:
            to_send = _link_unchanged(needed, index, link_from, folder, topology, ranks)
        copy_files(to_send, index.records, folder, folder, topology, ranks)
        if needed and ranks.is_main:
            self._warn_about_space(sum(index.records[copy.path].digest.size for copy in needed), topology)
        locations = with_copies(index.locations, needed)
        hosts = {path: tuple(topology.hosts[disk] for disk in disks) for path, disks in locations.items()}
        return FileIndex({path: one._replace(hosts=hosts[path]) for path, one in index.records.items()}, locations)

    def _warn_about_space(self, size: int, topology: DiskTopology) -> None:
        if self._copy_count > 1 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The ranks write to %d separate disks, so each file is kept on %d of them, which takes %s more for "
                "each checkpoint. Set copies=1 to do without.",
                len(topology.ranks_on),
                min(self._copy_count, len(topology.ranks_on)),
                readable_size(size),
            )


def _link_unchanged(
    needed: Sequence[Copy],
    index: FileIndex,
    previous: CommittedSave,
    folder: Path,
    topology: DiskTopology,
    ranks: Ranks,
) -> list[Copy]:
    """Hard-link the copies of unchanged frozen files from the previous checkpoint. Returns those still to be sent."""
    linked = []
    for turn, copy in enumerate(needed):
        if topology.rank_on(copy.target, turn) != ranks.rank or not copy.path.endswith(".safetensors"):
            continue
        digest, before = index.records[copy.path].digest, previous.manifest.files.get(copy.path)
        is_unchanged = before is not None and before.digest == digest
        if is_unchanged and files.link_if_intact(previous.folder / copy.path, folder / copy.path, digest):
            linked.append(copy)
    done = {copy for report in ranks.gather("copies linked", linked) for copy in report}
    return [copy for copy in needed if copy not in done]
