"""Where the ranks compute: on the CPU, or with `TEST_DEVICE=cuda` on however many GPUs there are."""

import os

import torch
import torch.distributed as dist

ON_GPU = os.environ.get("TEST_DEVICE") == "cuda"
DEVICE = "cuda" if ON_GPU else "cpu"


def take_a_gpu(rank, ranks, per_node):
    """Runs first in a rank. If there are too few GPUs, the ranks share them, and still talk over NCCL."""
    gpus = torch.cuda.device_count()
    if ranks > min(gpus, per_node):
        # NCCL refuses two ranks on one GPU of a host, so each rank is a host of its own to it.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ["LOCAL_RANK"] = str(rank % per_node % gpus)
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))


def allow_sharding():
    """What a script without a trainer does first."""
    from trainer_fsdp_fix import enable_cpu_sharding

    if not ON_GPU:
        enable_cpu_sharding()


def join_ranks():
    allow_sharding()
    if not dist.is_initialized():
        dist.init_process_group("nccl" if ON_GPU else "gloo")
