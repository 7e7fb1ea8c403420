"""A job with a remote and next to no state, for tests that need many launches. Every value it saves is one number."""

import contextlib
import dataclasses
import os

import torch
import torch.distributed as dist

from tests.support.ranks import rank, run
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.load.reader import Load, Reader
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager, SaveOptions
from trainer_fsdp_fix.checkpoint.remote.catalog import RemoteCatalog
from trainer_fsdp_fix.checkpoint.remote.tier import RemoteOptions
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite, SliceEntry, TensorFile, TensorWrite
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.registry import job_ranks
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec
from trainer_fsdp_fix.storage.stores.opening import open_store

WEIGHT, MOMENT = TensorKey("model", "weight"), TensorKey("optimizer", "weight", "moment")
FROZEN = TensorKey("model", "frozen")


@dataclasses.dataclass
class Job:
    """Runs in a rank. Use it in a `with` block, which begins and ends as `train()` does, with `auto_resume`.

    `resumed` is then the name of the checkpoint that it has loaded, and the values in it.
    """

    root: object
    remote: object
    limit: int | None = None
    timeout: float = 30
    numel: int = 4
    frozen: bool = False
    resumes: bool | str = True
    resumed: tuple | None = None

    def __enter__(self):
        if "WORLD_SIZE" in os.environ and not dist.is_initialized():
            dist.init_process_group("gloo")
        self.manager = manager = CheckpointManager(job_ranks(self.timeout), copy_count=2)
        manager.use_remote(RemoteOptions(str(self.remote), self.root), writes=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(manager.folders.owning(self.root))
            checkpoint = self._open()
            manager.start(checkpoint)
            self.resumed = checkpoint and (checkpoint.folder.name, self.values_in(checkpoint))
            manager.remote.take_over()
            manager.remote.begin(
                manager.folders.job.origin, manager.folders.at(self.root), Retention(remote_limit=self.limit)
            )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind, *_):
        with self._stack:
            if kind is None:
                self.manager.drain()

    def save(self, step, value=None, **retention):
        value = step if value is None else value
        with self.manager.saving(self.root / f"checkpoint-{step}", SaveOptions()) as pending:
            pending.retention = Retention(remote_limit=self.limit, **retention)
            pending.add_write(self._whole("model", WEIGHT, "model.safetensors", value))
            pending.add_write(
                TensorWrite("optimizer", [self._shard(MOMENT, value)], (), "optimizer/rank-*.safetensors")
            )
            if self.frozen:
                pending.add_write(self._whole("frozen", FROZEN, "frozen.safetensors", -1))
            if rank() == 0:
                pending.add_write(BytesWrite("optimizer/state.pt", f"state {value}".encode()))

    def upload(self, step, value=None, **retention):
        self.save(step, value, **retention)
        self.manager.drain()

    def values_in(self, checkpoint):
        source = checkpoint.source
        shards = [self._shard(key, 0) for key in (WEIGHT, MOMENT) if key in source.tensors]
        Reader(source.files).load(Load(shard, source.tensors[shard.key]) for shard in shards)
        return {value for shard in shards for value in shard.data.unique().tolist()}

    def _open(self):
        if isinstance(self.resumes, str):
            return self.manager.open(self.root / self.resumes)
        latest = self.manager.latest(self.root) if self.resumes else None
        return None if latest is None or latest.has_none else latest.require(self.root, self.manager.ranks)

    def _shard(self, key, value):
        part = self.numel // self.manager.ranks.size
        spec = TensorSpec(torch.float32, (self.numel,))
        return LocalShard(key, spec, Region.at(part * rank(), part), torch.full((part,), float(value)))

    def _whole(self, name, key, path, value):
        shard = self._shard(key, value)
        return TensorWrite(name, [shard], [TensorFile(path, (SliceEntry.whole(key.name, shard.spec, key),))])


def alone(job):
    """Run `job` in a process of its own, and return its result."""
    return run(job, ranks=1)[0]


def upload(root, remote, *steps, **options):
    """Runs in a rank: a job that saves some steps, and waits for each upload."""
    with Job(root, remote, **options) as job:
        for step in steps:
            job.upload(step)


def resume(root, remote, **options):
    """Runs in a rank: what a job resumes from."""
    with Job(root, remote, **options) as job:
        return job.resumed


def statuses(remote):
    """Runs in a rank: what the catalog says of each checkpoint in a store."""
    entries = RemoteCatalog(open_store(str(remote))).scan(Ranks())
    return {name: entry.status.value for name, entry in entries.items()}
