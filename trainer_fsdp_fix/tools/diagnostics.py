"""The checks behind `doctor`."""

import importlib.metadata
import os
import shutil
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from accelerate.utils import FullyShardedDataParallelPlugin

from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.hf.fallback import smoke_test
from trainer_fsdp_fix.hf.fallback.hardware import describe_hardware
from trainer_fsdp_fix.hf.fallback.policy import decide
from trainer_fsdp_fix.hf.patches import version_check
from trainer_fsdp_fix.hf.patches.cpu_sharding import enable_cpu_sharding
from trainer_fsdp_fix.messages import listing, readable_size
from trainer_fsdp_fix.storage import files, folders

# Enough to get past a drive's first burst, and quick on the slowest that is worth training on.
_SAMPLE = 64 << 20


class Finding(NamedTuple):
    check: str
    ok: bool
    result: str


def diagnose(output_dir: Path, timeout: float) -> tuple[list[Finding], bool]:
    """A collective, which starts torch.distributed. Returns the findings, and whether this rank should print them."""
    device = _start(timeout)
    ranks, findings = registry.job_ranks(timeout), []

    def check(name: str, look: Callable[[], str]) -> bool:
        try:
            with ranks.together(f"check the {name}"):
                result = look()
            findings.append(Finding(name, True, result))
        except CheckpointError as error:
            findings.append(Finding(name, False, str(error)))
        return findings[-1].ok

    def collective() -> str:
        seconds = smoke_test.check_collective(device, ranks)
        size = readable_size(4 * smoke_test.COLLECTIVE_LENGTH)
        return f"{size} all-reduced over {dist.get_backend()} in {1000 * seconds:.1f} ms, with the right values"

    check("versions", lambda: _versions(ranks))
    check("GPUs", lambda: _gpus(device, ranks))
    check("disks", lambda: _disks(output_dir, ranks))
    if check("collective", collective) and check("drill", lambda: _drill(device, ranks)):
        dist.destroy_process_group()
    return findings, ranks.is_main


def _start(timeout: float) -> torch.device:
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    else:
        device = torch.device("cpu")
        enable_cpu_sharding()
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout), **alone)  # type: ignore[arg-type]
    return device


def _versions(ranks: Ranks) -> str:
    def version(name: str) -> str:
        return next((found.version for found in importlib.metadata.distributions(name=name)), "absent")

    mine = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "accelerate", "deepspeed"))
    if len(found := ranks.gather_distinct("versions", mine)) > 1:
        raise CheckpointError(
            "they differ: " + listing((f"rank {rank} has {text}" for rank, text in found.items()), 3, "; ")
        )
    version_check.check()
    return mine


def _gpus(device: torch.device, ranks: Ranks) -> str:
    hardware = describe_hardware(device, ranks)
    kind = (
        f"{listing(hardware.gpu_names)} with {readable_size(hardware.gpu_memory)}" if hardware.gpu_names else "the CPU"
    )
    decision = decide(FSDPSafeConfig(), hardware, None)
    note = "A run that asks for FSDP falls back to DeepSpeed if a config fits." if decision.choice else decision.message
    return f"{ranks.size} ranks on {kind}; {readable_size(hardware.host_memory)} on the smallest host. {note}".strip()


def _disks(output_dir: Path, ranks: Ranks) -> str:
    topology = detect_topology(output_dir, ranks)
    home = next(path for path in (output_dir, *output_dir.absolute().parents) if path.is_dir())
    report = ""
    if topology.is_first_on_disk:
        path, sample = folders.hidden(home, folders.Purpose.SCRATCH, folders.new_id()), os.urandom(_SAMPLE)
        began = time.perf_counter()
        try:
            files.write_file(path, sample)
            speed = readable_size(_SAMPLE / (time.perf_counter() - began))
        finally:
            folders.remove(path)
        members = topology.ranks_on[topology.my_disk]
        hosts = listing(dict.fromkeys(topology.hosts[rank] for rank in members))
        report = (
            f"ranks {listing(members)} on {hosts}: {readable_size(shutil.disk_usage(home).free)} free, writes {speed}/s"
        )
    reports = [report for report in ranks.gather("disks", report) if report]
    return "\n".join(["one disk for all" if len(reports) == 1 else f"{len(reports)} separate disks", *reports])


def _drill(device: torch.device, ranks: Ranks) -> str:
    """Under `accelerate launch`, with the FSDP settings of its config file."""
    plugin = FullyShardedDataParallelPlugin(fsdp_version=int(os.environ.get("FSDP_VERSION", 2)))
    if failure := smoke_test.run_smoke_test(plugin, device, ranks):
        raise CheckpointError(failure)
    return f"a tiny model took a step under FSDP{plugin.fsdp_version}, saved, loaded and went on exactly"
