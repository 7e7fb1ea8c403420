"""Tests FSDP before training: an all-reduce with known sums, then a tiny model that steps, saves and loads."""

import contextlib
import functools
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from trainer_fsdp_fix.backends.detect import backend_of, live_optimizer
from trainer_fsdp_fix.backends.fsdp1 import release_groups
from trainer_fsdp_fix.checkpoint.load.opening import open_checkpoint
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.checkpoint.state.item import StatefulItem
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER

# NCCL may take minutes to connect a thousand GPUs.
_MAX_SECONDS = 300
# 4 MB: well past the sizes that NCCL sends by its protocols for small messages.
COLLECTIVE_LENGTH = 1 << 20
_WIDTH = 16
_ADVICE = (
    "DeepSpeed would use the same links, so it is no cure. On PCIe hosts the usual cause is ACS or the IOMMU: run with "
    "NCCL_P2P_DISABLE=1, or have them turned off. Between nodes, check NCCL_SOCKET_IFNAME and the firewall."
)


class Failure(NamedTuple):
    """What went wrong in a test."""

    cause: str
    fsdp_is_to_blame: bool
    """False if the machine ran out of disk space or memory, or gave an I/O error. ZeRO would fare no better."""


class _Attempt(NamedTuple):
    hung: bool
    failure: Failure | None
    host: str


def check_collective(device: torch.device, ranks: Ranks) -> float:
    """Time an all-reduce on the training group, and raise if it hangs or is wrong. Every rank must call it."""
    seconds = []

    def reduce() -> None:
        pattern = torch.arange(COLLECTIVE_LENGTH, device=device, dtype=torch.int32) % 251
        for _ in range(2):  # The first one connects.
            values, began = pattern + ranks.rank, time.perf_counter()
            dist.all_reduce(values)
            if wrong := int((values != pattern * ranks.size + sum(range(ranks.size))).sum()):
                raise CheckpointError(f"{wrong} of {COLLECTIVE_LENGTH} sums are wrong")
            seconds.append(time.perf_counter() - began)

    if failure := _with_time_limit(reduce, "an all-reduce", device, ranks):
        raise UnsupportedSetupError(f"an all-reduce failed: {failure.cause}. {_ADVICE}")
    return seconds[-1]


def run_smoke_test(plugin: Any, device: torch.device, ranks: Ranks) -> Failure | None:
    """Train, save and load a tiny model, and return what failed, if anything. Every rank must call it.

    `plugin` is accelerate's, with the user's FSDP settings.
    """
    with rng.preserved([device]):
        return _with_time_limit(
            functools.partial(_train_save_and_load, plugin, device, _time_limit(ranks)), "the FSDP drill", device, ranks
        )


def _time_limit(ranks: Ranks) -> float:
    return min(ranks.timeout / 2, _MAX_SECONDS)


def _with_time_limit(work: Callable[[], None], what: str, device: torch.device, ranks: Ranks) -> Failure | None:
    """Run `work`, and return the first rank's failure, if any. Raises if it hangs on any rank.

    It runs in a thread, because a collective that hangs cannot be interrupted.
    """
    failures = []

    def attempt() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            work()
        except Exception as error:
            failures.append(_failure_from(error))

    ranks.barrier(what)
    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_time_limit(ranks))
    attempts = list(enumerate(ranks.gather(what, _Attempt(thread.is_alive(), next(iter(failures), None), ranks.host))))
    found = [
        one.failure._replace(cause=f"rank {rank} on {one.host}: {one.failure.cause}")
        for rank, one in attempts
        if one.failure
    ]
    # A rank with a full disk makes the others fail too, so its failure is the one to report.
    first = min(found, key=lambda failure: failure.fsdp_is_to_blame, default=None)
    if hung := listing(f"{rank} on {one.host}" for rank, one in attempts if one.hung):
        beside = f" ({first.cause})" if first else ""
        raise UnsupportedSetupError(f"{what} hung for {_time_limit(ranks):g} s on rank {hung}{beside}. {_ADVICE}")
    return first


def _failure_from(error: Exception) -> Failure:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError):
            folder = tempfile.tempdir or "of this node"
            return Failure(f"the temporary folder {folder} cannot be used ({cause}). Free it, or set TMPDIR.", False)
        if isinstance(cause, MemoryError | torch.OutOfMemoryError):
            return Failure("there is no memory even for a tiny model. Look for other processes there.", False)
        cause = cause.__cause__
    return Failure(f"{type(error).__name__}: {error}".splitlines()[0], True)


def _train_save_and_load(plugin: Any, device: torch.device, timeout: float) -> None:
    manager = CheckpointManager(registry.job_ranks(timeout, "smoke test"), quiet=True)
    model = _tiny_model(plugin, device)
    optimizer, inputs = torch.optim.AdamW(model.parameters(), lr=0.1), torch.ones(2, _WIDTH, device=device)

    def step() -> float:
        loss = model(inputs).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    def items() -> list[StatefulItem]:
        live = live_optimizer(optimizer, {"": model})
        return [ModelWeights(MODEL, backend_of(model)), OptimizerState(OPTIMIZER, live)]

    try:
        step()
        with contextlib.ExitStack() as stack:
            with manager.ranks.together("make a temporary folder"):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
            manager.save(folder, items())
            expected = (step(), step())
            manager.load(open_checkpoint(folder, manager.ranks), items())
            torch.testing.assert_close((step(), step()), expected, rtol=1e-4, atol=0, msg="the resumed losses differ")
    finally:
        release_groups(model)


def _tiny_model(plugin: Any, device: torch.device) -> nn.Module:
    model = nn.Sequential(nn.Linear(_WIDTH, 7), nn.Linear(7, 1))
    for param in model.parameters():
        param.detach().view(-1).copy_(torch.linspace(-0.5, 1, param.numel()))
    if plugin.fsdp_version == 2:
        policy = plugin.mixed_precision_policy or MixedPrecisionPolicy()
        for module in (*model, model):
            fully_shard(
                module,
                reshard_after_forward=plugin.reshard_after_forward,
                offload_policy=plugin.cpu_offload,
                mp_policy=policy,
            )
        return model
    shared = (
        "cpu_offload",
        "backward_prefetch",
        "forward_prefetch",
        "use_orig_params",
        "limit_all_gathers",
        "sync_module_states",
    )
    return FullyShardedDataParallel(
        model,
        sharding_strategy=plugin.sharding_strategy or plugin.reshard_after_forward,
        auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
        mixed_precision=plugin.mixed_precision_policy,
        device_id=torch.device("cpu") if device.type == "cpu" else device,  # To FSDP1, `cpu:0` is another device.
        **{name: getattr(plugin, name) for name in shared},
    )
