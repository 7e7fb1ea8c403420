"""Uploads and downloads, ours and bare obstore's, and the stall of a save beside them, taking turns in one job."""

import collections
import contextlib
import ctypes
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch.distributed as dist

from benchmarks.measure import SMOLLM2_135M, context_of, peak_memory, stall_and_total, warm_trainer
from tests.support import models
from tests.support.buckets import Bucket, running_server, variables_for
from tests.support.ranks import rank
from trainer_fsdp_fix.checkpoint.remote.by_url import CheckpointAtUrl
from trainer_fsdp_fix.checkpoint.remote.download import fetch
from trainer_fsdp_fix.checkpoint.remote.sharing import deal
from trainer_fsdp_fix.checkpoint.remote.tier import RemoteOptions
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.formats.filenames import MANIFEST

MIB = 1 << 20
KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}  # As `Bucket` has them.
LAYERS, LAYERS_FOR_MOTO = SMOLLM2_135M["num_hidden_layers"], 2
"""moto is slow, and holds several copies of an object in memory."""


@contextlib.contextmanager
def bucket_at(endpoint):
    """The URL of a new bucket, on moto unless there is an `endpoint`. The variables point all clients there."""
    with contextlib.nullcontext(endpoint) if endpoint else running_server() as address:
        others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        with mock.patch.dict(os.environ, others | variables_for(address) | KEYS, clear=True):
            yield f"s3://{Bucket(address).name}"


class Bare:
    """obstore by itself, with no checksums. Each rank moves the files that it would move for us, all at once."""

    def __init__(self, url, sizes):
        from obstore.store import from_url

        self.store = from_url(url, client_options={"allow_http": True, "timeout": "300s"})
        movers = deal(sizes, dict.fromkeys(sizes, range(dist.get_world_size())))
        self._sizes = {path: size for path, size in sizes.items() if movers[path] == rank()}

    def upload(self, folder):
        _each(self._sizes, lambda path: self.store.put(f"bare/{path}", folder / path, chunk_size=16 * MIB))

    def download(self, folder, block):
        """In ranges of `block` bytes."""

        def write(job):
            path, start = job
            answer = self.store.get(f"bare/{path}", options={"range": (start, min(start + block, self._sizes[path]))})
            with (folder / path).open("r+b") as file:
                file.seek(start)
                file.writelines(answer.stream(min_chunk_size=4 * MIB))
                file.flush()
                os.fsync(file.fileno())

        for path in self._sizes:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).touch()
        _each([(path, start) for path, size in self._sizes.items() for start in range(0, size, block)], write)

    def has(self, path):
        with contextlib.suppress(FileNotFoundError):
            return bool(self.store.head(path))
        return False

    def empty_the_bucket(self):
        dist.barrier()
        if rank() == 0:
            self.store.delete([found["path"] for found in self.store.list().collect()])
        dist.barrier()


class Job:
    """One rank's measurements. Each upload goes to an empty bucket, or the store would copy the unchanged files."""

    def __init__(self, root, url, layers):
        self.seconds, self.upload_memory = collections.defaultdict(list), 0
        self._root, self._url = root, url
        shape = SMOLLM2_135M | {"num_hidden_layers": layers}
        options = {"safe": {"async_save": True, "timeout": 600}, "save_total_limit": 2}
        self._trainer = warm_trainer(root / "work", "fsdp2", lambda: models.llama(**shape), **options)
        self._manager = context_of(self._trainer).manager
        self._save()  # It makes plans and buffers.
        self.sizes = {path: one.digest.size for path, one in self._manager.last.manifest.files.items()}
        self._bare = Bare(url, self.sizes)

    def transfers(self, *, ours_first):
        manager, bare, saved, target = self._manager, self._bare, self._manager.last, self._root / "downloaded"
        remote, order = self._connect(), 1 if ours_first else -1

        def upload():
            with peak_memory() as peak:
                remote.submit(saved, manager.ranks)
                remote.wait(manager.ranks)
            self.upload_memory = max(self.upload_memory, peak[0])

        ctypes.CDLL(None).malloc_trim(0)  # Or memory that a save has freed would not count.
        for name, work in [("upload", upload), ("bare upload", lambda: bare.upload(saved.folder))][::order]:
            self.seconds[name].append(stall_and_total(work)["total"])
        found = CheckpointAtUrl.find(f"{self._url}/run/{saved.folder.name}", manager.ranks)
        for name, work in [
            ("download", lambda: fetch(found.store, found.entry, target / saved.folder.name, manager.ranks)),
            ("bare download, whole files", lambda: bare.download(target, block=max(self.sizes.values()))),
            ("bare download, ranges", lambda: bare.download(target, block=64 * MIB)),
        ][::order]:
            self.seconds[name].append(stall_and_total(work)["total"])
            if rank() == 0:
                shutil.rmtree(target)
        self._disconnect()

    def stalls(self):
        """Returns the URL of the last checkpoint, which stays in the bucket until `transfers` is called again."""
        self.seconds["stall, no remote"].append(self._save())
        backlog = self._connect()._uploader._backlog
        self.seconds["stall, remote"].append(self._save())
        earlier = f"run/{self._manager.last.folder.name}/{MANIFEST}"

        def has_begun():
            sending = backlog.sending
            return bool(sending and sending.meter.own) or self._bare.has(earlier)

        while not has_begun():  # It first lists the store, which costs nothing.
            time.sleep(0.05)

        def require_upload():
            assert not self._bare.has(earlier), "the earlier upload has ended too soon"

        self.seconds["stall, during an upload"].append(self._save(require_upload))
        self._manager.drain()
        return f"{self._url}/run/{self._manager.last.folder.name}"

    def _save(self, after_stall=lambda: None):
        """A background save, as the training loop makes it. Returns its stall, once it is on the disk."""
        trainer = self._trainer
        trainer.state.global_step += 1

        def finish():
            after_stall()
            self._manager.wait()

        with trainer._fsdp_safe.checkpointer.scheduled():
            return stall_and_total(lambda: trainer._save_checkpoint(trainer.model_wrapped, None), finish)["stall"]

    def _connect(self):
        self._disconnect()
        self._manager.use_remote(RemoteOptions(f"{self._url}/run", self._root / "work"), writes=True)
        self._manager.remote.take_over()
        return self._manager.remote

    def _disconnect(self):
        self._manager.leave_remote()
        self._bare.empty_the_bucket()


def measure(root, url, layers, rounds):
    """Leaves a checkpoint in the bucket for `download_memory`."""
    job = Job(root, url, layers)
    for number in range(rounds):
        job.transfers(ours_first=number % 2 == 0)
        last = job.stalls()
    return {"bytes": sum(job.sizes.values()), "seconds": dict(job.seconds), "memory": job.upload_memory, "last": last}


def download_memory(root, url):
    """In a new job, as at a resume, so that no earlier transfer has left memory to reuse."""
    dist.init_process_group("gloo")
    ranks = registry.job_ranks(600)
    found = CheckpointAtUrl.find(url, ranks)
    with peak_memory() as peak:
        found.fetch_into(root / "resumed", ranks, copy_count=1)
    Bare(url.partition("/run/")[0], {}).empty_the_bucket()
    return peak[0]


def _each(items, work):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, items))
