"""A folder that the ranks are filling together, under a hidden name."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer_fsdp_fix.checkpoint.save import incremental
from trainer_fsdp_fix.checkpoint.save.file_index import SavedCheckpoint, Written
from trainer_fsdp_fix.checkpoint.save.planner import Plan, Planner
from trainer_fsdp_fix.checkpoint.save.replica_check import check_replicas
from trainer_fsdp_fix.checkpoint.save.snapshot import SnapshotBuffers
from trainer_fsdp_fix.checkpoint.save.writer import write_files
from trainer_fsdp_fix.checkpoint.save.writes import TensorWrite
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.formats.manifest import FileRecord, Placement
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.checksum import Digest


@dataclass
class Draft:
    """Other code may write into `folder` too; its files become part of the result.

    `model_placement` says which domains get the assembled files. With `snapshots`, what the `write` methods are given
    is only copied, and `flush` writes it. `previous` is the checkpoint whose frozen weights may be linked.
    """

    folder: Path
    topology: DiskTopology
    ranks: Ranks
    planner: Planner
    model_placement: Placement
    snapshots: SnapshotBuffers | None = None
    previous: SavedCheckpoint | None = None
    info: dict[str, Any] = field(default_factory=dict)
    """Goes into the manifest, from rank 0."""
    items: list[str] = field(default_factory=list)
    tensors: dict[TensorKey, StoredTensor] = field(default_factory=dict)
    written: dict[str, Written] = field(default_factory=dict)
    headers: dict[str, Mapping[str, TensorSpec]] = field(default_factory=dict)
    staged: dict[str, int] = field(default_factory=dict)
    """The size of each file that was in the folder when the save went into the background."""
    frozen: dict[str, incremental.Frozen] = field(default_factory=dict)
    voted: bool = False
    """Whether another domain may have begun to commit, so that these files must stay."""
    _pending: list[Callable[[], None]] = field(default_factory=list)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Around the block that fills the draft. Raises if the folder is deleted, even if a write recreates it."""
        descriptor = os.open(self.folder, os.O_RDONLY)  # While it is open, no new folder can get the same inode.
        try:
            yield
            if not (self.folder.is_dir() and os.path.samestat(os.fstat(descriptor), self.folder.stat())):
                raise CheckpointError("its hidden folder was deleted. Is another job using the same output folder?")
        finally:
            os.close(descriptor)
        if self.snapshots and self.topology.is_first_on_disk:
            self.staged = {path: (self.folder / path).stat().st_size for path in files.walk(self.folder)}

    def holds(self, item: str) -> bool:
        """Whether this model or optimizer has been written."""
        return item in self.items

    def write_tensors(self, contents: TensorWrite) -> None:
        """A collective: agree, then write."""
        if not contents.supplementary:
            self.items.append(contents.name)
        plan = self.planner.plan(contents, self.topology.ranks_on[0])
        self.tensors.update(plan.stored)
        self.headers.update({file.path: file.specs for file in contents.files})
        shards = self.snapshots.take(contents.name, contents.shards) if self.snapshots else contents.shards
        self._do(lambda: self._write_tensors(contents, plan, {shard.key: shard for shard in shards}))

    def write_bytes(self, path: str, data: bytes) -> None:
        """A small file from this rank, which every node gets."""
        self._do(lambda: self._note(path, files.write_file(self.folder / path, data), Placement.ALL))

    def write_object(self, path: str, value: object, what: str) -> None:
        """Small Python state from this rank, which every node gets. `what` names it in errors."""
        self.write_bytes(path, safe_pickle.encode(value, what))

    def write_large_object(self, path: str, value: object, what: str, packages: Collection[str] = ()) -> None:
        """Python state that holds large tensors, which stays on this node. It is always written at once."""
        safe_pickle.save(value, self.folder / path, what, packages)
        self._do(lambda: self._note(path, files.sync_and_checksum(self.folder / path), Placement.ANY))

    def flush(self, ranks: Ranks) -> None:
        """A collective on `ranks`, which the draft uses from here on."""
        self.ranks = ranks
        while self._pending:
            self._pending.pop(0)()

    def _do(self, work: Callable[[], None]) -> None:
        self._pending.append(work)
        if self.snapshots is None:
            self.flush(self.ranks)

    def _write_tensors(self, contents: TensorWrite, plan: Plan, shards: Mapping[TensorKey, LocalShard]) -> None:
        digests = None
        if contents.frozen:
            self.frozen[contents.name] = now = incremental.describe(plan, shards)
            before = self.previous.frozen.get(contents.name) if self.previous else None
            digests = incremental.link_if_unchanged(now, before, self.previous, self.folder, self.ranks)
        if digests is None:
            check_replicas(shards, plan.coverage, self.ranks)
            digests = write_files(plan, shards, self.folder, self.ranks)
        assembled = {file.path for file in contents.files}
        for path, digest in digests.items():
            self._note(path, digest, self.model_placement if path in assembled else Placement.ANY)
        self.ranks.barrier("tensors written")  # What follows may read a file that another rank wrote.

    def _note(self, path: str, digest: Digest, placement: Placement) -> None:
        self.written[path] = Written(FileRecord(digest, placement), files.stamp(self.folder / path))
