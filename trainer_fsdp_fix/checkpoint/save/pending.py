"""A save between its beginning and its commit, while the ranks fill its temporary directory."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.lifecycle.amendment import Header
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import require_files
from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave
from trainer_fsdp_fix.checkpoint.save.file_index import FileIndex, WrittenFile, index_files
from trainer_fsdp_fix.checkpoint.save.incremental import FrozenFiles, link_if_unchanged
from trainer_fsdp_fix.checkpoint.save.plan import Captured, PlannedTensors, Planner, Saveable, SavePlan
from trainer_fsdp_fix.checkpoint.save.replica_check import check_replicas
from trainer_fsdp_fix.checkpoint.save.snapshot import Snapshots
from trainer_fsdp_fix.checkpoint.save.tensor_plan import plan_tensors
from trainer_fsdp_fix.checkpoint.save.writer import write_files
from trainer_fsdp_fix.checkpoint.save.writes import OwnTensorWrite, TensorWrite, Write
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.formats.manifest import FileRecord, Placement
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.fingerprint import fingerprint_of
from trainer_fsdp_fix.sharding.finite import first_not_finite
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.checksum import Digest


class PendingSave:
    """Takes the items of one save. Other code may write into `folder` too, and its files become part of the result.

    Args:
        model_placement: Which disks get the files of whole tensors.
        snapshots: If given, `add` only copies the items into these buffers, and `write` does the rest later.
        blocks: Whether training waits while the files are written.
        previous: The checkpoint whose frozen weights may be linked.

    Attributes:
        info: Plain data about the run, such as its step. Rank 0's goes into the manifest.
        retention: Which checkpoints beside this one to keep, once it is committed.
        not_finite: A tensor of which this rank has written a NaN or an infinity, if there is one.
    """

    def __init__(
        self,
        folder: Path,
        topology: DiskTopology,
        ranks: Ranks,
        planner: Planner,
        *,
        model_placement: Placement = Placement.MAIN,
        snapshots: Snapshots | None = None,
        blocks: bool = True,
        previous: CommittedSave | None = None,
    ) -> None:
        self.folder, self.topology, self.ranks = folder, topology, ranks
        self.info: dict[str, Any] = {}
        self.retention = Retention()
        self.not_finite: TensorKey | None = None
        self.items: list[str] = []
        self.tensors: dict[TensorKey, StoredTensor] = {}
        self.headers: dict[str, Header] = {}
        self.frozen: dict[str, FrozenFiles] = {}
        self._planner, self._snapshots, self._blocks = planner, snapshots, blocks
        self._model_placement, self._previous = model_placement, previous
        self._unwritten: list[SavePlan] = []
        self._written: dict[str, WrittenFile] = {}
        self._sizes_when_closed: dict[str, int] = {}

    def holds(self, item: str) -> bool:
        """Return whether a model or optimizer of this name has been added."""
        return item in self.items

    def add(self, items: Iterable[Saveable | Captured]) -> None:
        """Write some items, or take a snapshot of them. Every rank must call it, unless they have no tensors."""
        self._carry_out(self._planner.plan(items, writers=self.topology.ranks_on[0]))

    def add_write(self, write: Write) -> None:
        """Carry out a single write that belongs to no item, as `add` would."""
        self._carry_out(self._planner.plan_writes([write], writers=self.topology.ranks_on[0]))

    def close(self) -> None:
        """Record the files' sizes before a save moves to the background, so that `index` notices if one is lost."""
        if self._snapshots and self.topology.is_first_on_disk:
            self._sizes_when_closed = {path: (self.folder / path).stat().st_size for path in files.walk(self.folder)}

    def write(self, ranks: Ranks) -> None:
        """Write the snapshots, if there are any. Every rank must call it."""
        if self._snapshots:
            self._snapshots.finish()
        while self._unwritten:
            self._write_plan(self._unwritten.pop(0), ranks)

    def index(self, ranks: Ranks) -> FileIndex:
        """List and checksum the finished folder on every disk. Every rank must call it."""
        ranks.barrier("files written")
        require_files(self.folder, self._sizes_when_closed)
        return index_files(self.folder, self._written, self.tensors, self.headers, self.topology, ranks)

    def _carry_out(self, plan: SavePlan) -> None:
        """Write a plan's files now, or with snapshots copy its tensors and leave the writing to `write`."""
        for write, tensor_plan in plan.tensors:
            if not write.supplementary:
                self.items.append(write.name)
            if write.backend:
                self.info.setdefault("backend", write.backend)
            self.tensors.update(tensor_plan.stored)
            self.headers.update({file.path: file.specs for file in write.files})
        for large in plan.pickles:
            safe_pickle.save(large.value, self.folder / large.path, large.what, large.packages)
        if self._snapshots:
            self._unwritten.append(_snapshot_of(plan, self._snapshots))
        else:  # The caller's next lines may read these files.
            self._write_plan(plan, self.ranks)

    def _write_plan(self, plan: SavePlan, ranks: Ranks) -> None:
        for tensors in plan.tensors:
            self._write_tensors(tensors, ranks)
        for own in plan.own_tensors:
            self._write_own_tensors(own)
        for small in plan.small_files:
            self._record(small.path, files.write_file(self.folder / small.path, small.data), small.placement)
        for large in plan.pickles:  # `_carry_out` has written them.
            self._record(large.path, files.sync_and_checksum(self.folder / large.path), Placement.ANY)

    def _write_tensors(self, tensors: PlannedTensors, ranks: Ranks) -> None:
        if tensors.write.frozen:
            digests = self._link_or_write(tensors, ranks)
        else:
            with self._checking_values(tensors.write):
                digests = self._check_and_write(tensors, ranks)
        assembled = {file.path for file in tensors.write.files}
        for path, digest in digests.items():
            self._record(path, digest, self._model_placement if path in assembled else Placement.ANY)
        ranks.barrier("tensors written")  # What follows may read a file that another rank wrote.

    def _write_own_tensors(self, write: OwnTensorWrite) -> None:
        alone = Ranks()
        tensors = PlannedTensors(write, plan_tensors(write, [0], alone))
        with self._checking_values(write):
            digests = write_files(tensors.plan, tensors.shards, self.folder, alone)
        for path, digest in digests.items():
            self._record(path, digest, Placement.ANY)

    @contextlib.contextmanager
    def _checking_values(self, write: TensorWrite) -> Iterator[None]:
        """Check the shards for NaN and infinity, if possible in a thread that overlaps with the block's I/O."""
        numbers = [shard for shard in write.shards if shard.key.name not in write.packed]
        check = functools.partial(first_not_finite, numbers, write.may_be_infinite)
        # A background save gains nothing from a thread. On a GPU, another thread would use another CUDA stream.
        is_exiting = not threading.main_thread().is_alive()  # An exit handler can start no thread.
        if not self._blocks or is_exiting or any(shard.data.is_cuda for shard in write.shards):
            found = check()
            yield
        else:
            with ThreadPoolExecutor(1) as pool:
                future = pool.submit(check)
                yield
            found = future.result()
        self.not_finite = self.not_finite or found

    def _check_and_write(self, tensors: PlannedTensors, ranks: Ranks) -> dict[str, Digest]:
        check_replicas(tensors.shards, tensors.plan.coverage, ranks)
        return write_files(tensors.plan, tensors.shards, self.folder, ranks)

    def _link_or_write(self, tensors: PlannedTensors, ranks: Ranks) -> dict[str, Digest]:
        (write, plan), previous, linked = tensors, self._previous, None
        values = fingerprint_of(shard.data for shard in write.shards)
        if previous and (before := previous.frozen.get(write.name)):
            linked = link_if_unchanged(plan, values, before, previous.folder, self.folder, ranks, blocks=self._blocks)
        frozen = linked or FrozenFiles.in_folder(self.folder, plan, values, self._check_and_write(tensors, ranks))
        self.frozen[write.name] = frozen
        return frozen.digests

    def _record(self, path: str, digest: Digest, placement: Placement) -> None:
        self._written[path] = WrittenFile(FileRecord(digest, placement), files.stamp(self.folder / path))


def _snapshot_of(plan: SavePlan, snapshots: Snapshots) -> SavePlan:
    """Return the same plan without any reference to live memory."""
    tensors = [PlannedTensors(snapshots.of(write), tensor_plan) for write, tensor_plan in plan.tensors]
    own_tensors = [snapshots.of(write) for write in plan.own_tensors]
    pickles = [replace(large, value=None) for large in plan.pickles]
    return replace(plan, tensors=tensors, own_tensors=own_tensors, pickles=pickles)
