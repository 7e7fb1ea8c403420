"""Where the ranks compute: on the CPU, or with `TEST_DEVICE=cuda` on however many GPUs there are."""

import os
import time

import torch
import torch.distributed as dist

ON_GPU = os.environ.get("TEST_DEVICE") == "cuda"
DEVICE = "cuda" if ON_GPU else "cpu"
_CYCLES_A_SECOND = 2_000_000_000


def take_a_gpu(rank, ranks):
    """Runs first in a rank. If there are too few GPUs, the ranks share them and talk over gloo, since NCCL refuses."""
    gpus = torch.cuda.device_count()
    if ranks > 1:
        os.environ["LOCAL_RANK"] = str(rank % gpus)
    torch.cuda.set_device(rank % gpus)
    if collective_library(ranks) == "gloo":
        # accelerate and DeepSpeed use a group that they find. Beside a plain "gloo", an older mesh would start NCCL.
        dist.init_process_group("cpu:gloo,cuda:gloo")


def collective_library(ranks):
    return "nccl" if ON_GPU and ranks <= torch.cuda.device_count() else "gloo"


def keep_the_device_busy(seconds):
    """On a GPU it returns at once, and whatever is queued afterwards has to wait."""
    if ON_GPU:
        torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))
    else:
        time.sleep(seconds)


def allow_sharding():
    """What a script without a trainer does first."""
    from trainer_fsdp_fix import enable_cpu_sharding

    if not ON_GPU:
        enable_cpu_sharding()


def join_ranks():
    allow_sharding()
    if not dist.is_initialized():
        dist.init_process_group(collective_library(int(os.environ["WORLD_SIZE"])))
