"""The start-up drill: a checked collective, then a tiny model that takes a step under FSDP, saves and loads."""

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
from trainer_fsdp_fix.checkpoint.load import opening
from trainer_fsdp_fix.checkpoint.save.saver import Saver
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.checkpoint.state.model_weights import load_weights, save_model_state
from trainer_fsdp_fix.checkpoint.state.optimizer import SavedOptimizer, save_optimizer_state
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.messages import listing

# NCCL may take minutes to connect a thousand GPUs.
_MAX_SECONDS = 300
# 4 MB: well past the sizes that NCCL sends by its protocols for small messages.
COLLECTIVE_LENGTH = 1 << 20
_WIDTH = 16
_ADVICE = (
    "DeepSpeed would use the same links, so it is no cure. On PCIe hosts the usual cause is ACS or the IOMMU: run with "
    "NCCL_P2P_DISABLE=1, or have them turned off. Between nodes, check NCCL_SOCKET_IFNAME and the firewall."
)


class _Attempt(NamedTuple):
    hung: bool
    failure: str
    host: str


def check_collective(device: torch.device, ranks: Ranks) -> float:
    """A collective. Raises if the training group hangs or gives wrong values; returns the seconds of one all-reduce."""
    seconds = []

    def reduce() -> None:
        pattern = torch.arange(COLLECTIVE_LENGTH, device=device, dtype=torch.int32) % 251
        for _ in range(2):  # The first one connects.
            values, began = pattern + ranks.rank, time.perf_counter()
            dist.all_reduce(values)
            if wrong := int((values != pattern * ranks.size + sum(range(ranks.size))).sum()):
                raise CheckpointError(f"{wrong} of {COLLECTIVE_LENGTH} sums are wrong")
            seconds.append(time.perf_counter() - began)

    if failure := _bounded(reduce, "an all-reduce", device, ranks):
        raise UnsupportedSetupError(f"an all-reduce failed: {failure}. {_ADVICE}")
    return seconds[-1]


def run_smoke_test(plugin: Any, device: torch.device, ranks: Ranks) -> str:
    """A collective. `plugin` is accelerate's, with the user's FSDP settings. Returns what failed, or nothing."""
    before = rng.capture([device])
    try:
        return _bounded(
            functools.partial(_train_save_and_load, plugin, device, _time_limit(ranks)), "the FSDP drill", device, ranks
        )
    finally:
        rng.restore(before, [device])


def _time_limit(ranks: Ranks) -> float:
    return min(ranks.timeout / 2, _MAX_SECONDS)


def _bounded(work: Callable[[], None], what: str, device: torch.device, ranks: Ranks) -> str:
    """Runs `work` in a thread, because a collective that hangs cannot be interrupted."""
    failures = []

    def attempt() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            work()
        except Exception as error:
            failures.append(f"{type(error).__name__}: {error}".splitlines()[0])

    ranks.barrier(what)
    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_time_limit(ranks))
    attempts = list(enumerate(ranks.gather(what, _Attempt(thread.is_alive(), "".join(failures), ranks.host))))
    failed = listing((f"rank {rank} on {one.host}: {one.failure}" for rank, one in attempts if one.failure), 1)
    if hung := listing(f"{rank} on {one.host}" for rank, one in attempts if one.hung):
        beside = f" ({failed})" if failed else ""
        raise UnsupportedSetupError(f"{what} hung for {_time_limit(ranks):g} s on rank {hung}{beside}. {_ADVICE}")
    return failed


def _train_save_and_load(plugin: Any, device: torch.device, timeout: float) -> None:
    ranks, model = registry.job_ranks(timeout, "drill"), _tiny_model(plugin, device)
    optimizer, inputs = torch.optim.AdamW(model.parameters(), lr=0.1), torch.ones(2, _WIDTH, device=device)

    def step() -> float:
        loss = model(inputs).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    try:
        with tempfile.TemporaryDirectory() as scratch:
            step()
            backend, folder = backend_of(model), Path(scratch, "drill")
            with Saver(ranks, 1, quiet=True).checkpoint(folder) as draft:
                backend.reshard()
                save_model_state(draft, "model", backend, backend.weights(), ())
                save_optimizer_state(draft, "optimizer", live_optimizer(optimizer, {"": model}))
            expected = (step(), step())
            checkpoint = opening.open_checkpoint(folder, ranks, copy_count=None)
            with ranks.together("load the drill's checkpoint"):
                load_weights(checkpoint, "model", backend, ())
                SavedOptimizer(checkpoint, "optimizer", live_optimizer(optimizer, {"": model})).restore()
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
