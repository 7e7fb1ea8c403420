"""The model of the benchmark, and its instruments."""

import contextlib
import os
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from tests.support import models
from tests.support.device import DEVICE, ON_GPU, collective_library
from tests.support.training import make_trainer
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState

SMOLLM2_135M = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2_135M |= {"num_attention_heads": 9, "num_key_value_heads": 3}


def describe_setup():
    """Runs in a rank, because the process that forks them must not touch CUDA."""
    setup = {"device": DEVICE, "ranks": int(os.environ["WORLD_SIZE"]), "cores": os.cpu_count()}
    if ON_GPU:
        setup["library"] = collective_library(setup["ranks"])
        setup["gpus"] = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return setup | {"torch": str(torch.__version__), "transformers": transformers.__version__}


def warm_trainer(folder, backend, build=lambda: models.llama(**SMOLLM2_135M), **options):
    """It has taken one step, so its optimizer has state."""
    settings = {"per_device_train_batch_size": 1, "max_steps": 1, "save_strategy": "no"}
    trainer = make_trainer(folder, backend, model=build, **settings, **options)
    trainer.train()
    return trainer


def save(trainer, *, background=False):
    """One more checkpoint, as the training loop would write it. Returns the stall and the time to the disk."""
    trainer.state.global_step += 1
    with trainer._fsdp_safe.checkpointer.scheduled() if background else contextlib.nullcontext():
        wait = context_of(trainer).manager.wait
        return stall_and_total(lambda: trainer._save_checkpoint(trainer.model_wrapped, None), wait)


def load(trainer, folder):
    """Check a checkpoint, and load its weights and optimizer."""
    context = context_of(trainer)
    items = [ModelWeights("model", context.model().backend), OptimizerState("optimizer", context.optimizer())]
    context.manager.load(context.manager.open(folder), items)
    synchronise()


def context_of(trainer):
    return trainer._fsdp_safe.context


def stall_and_total(start, finish=lambda: None):
    """Seconds on the slowest rank."""
    os.sync()
    dist.barrier()
    synchronise()
    began = time.perf_counter()
    start()
    stall = time.perf_counter() - began
    finish()
    total = time.perf_counter() - began
    return {"stall": slowest(stall), "total": slowest(total)}


def slowest(seconds):
    reports = [None] * dist.get_world_size()
    dist.all_gather_object(reports, seconds)
    return max(reports)


def forget(folder):
    """Drop a folder's files from the page cache."""
    for path in (path for path in Path(folder).rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def anonymous_memory():
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


@contextlib.contextmanager
def peak_memory():
    """Yields a list whose one item is the most memory that the block has added."""
    before, peak, done = anonymous_memory(), [0], threading.Event()

    def watch():
        while not done.wait(0.003):
            peak[0] = max(peak[0], anonymous_memory() - before)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def local_state(trainer):
    context = context_of(trainer)
    return [one.data for one in (*context.model().weights, *context.optimizer().shards("optimizer"))]


def copier(trainer):
    """A function that copies this rank's state into warm host memory, and that memory."""
    tensors = local_state(trainer)
    host = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).zero_() for tensor in tensors]

    def copy():
        for target, tensor in zip(host, tensors, strict=True):
            target.copy_(tensor, non_blocking=True)
        synchronise()

    return copy, host


def synchronise():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
