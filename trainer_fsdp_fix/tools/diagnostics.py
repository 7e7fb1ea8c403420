"""The checks behind `doctor`: versions, GPUs, disks, the remote, a transfer, an all-reduce and the FSDP smoke test."""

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

from trainer_fsdp_fix.checkpoint.remote.access import check_access
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.distributed.transfer import WINDOW, ReadRequest, TransferPlan
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.hf.fallback import smoke_test
from trainer_fsdp_fix.hf.fallback.hardware import describe_hardware, installed_version
from trainer_fsdp_fix.hf.fallback.policy import deepspeed_objection, first_listed_gpu
from trainer_fsdp_fix.hf.patches import version_check
from trainer_fsdp_fix.hf.patches.cpu_sharding import enable_cpu_sharding
from trainer_fsdp_fix.messages import listing, readable_size
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.storage import files, folders
from trainer_fsdp_fix.storage.stores.opening import open_store

# The size of the timed write and transfer: more than a drive takes in its first burst, and still quick on a slow one.
_SAMPLE_BYTES = 64 << 20
_PACKAGES = ("torch", "transformers", "accelerate", "deepspeed", "obstore")


class Finding(NamedTuple):
    """The outcome of one check. `result` is what was measured, or what went wrong. The fields are keys of `--json`."""

    check: str
    ok: bool
    result: str


class Diagnosis(NamedTuple):
    """The findings of all checks that ran. Every rank has them, and the main rank should print them."""

    findings: list[Finding]
    is_main_rank: bool

    @property
    def failed_checks(self) -> list[str]:
        return [finding.check for finding in self.findings if not finding.ok]


def diagnose(output_dir: Path, timeout: float, remote: str | None = None) -> Diagnosis:
    """Start torch.distributed and run the checks. Every rank must call it.

    `remote` is what `urls.location_of` has returned.
    """
    device = _start_process_group(timeout)
    ranks = registry.job_ranks(timeout)
    findings = [
        _run_check("versions", lambda: _check_versions(ranks), ranks),
        _run_check("GPUs", lambda: _check_gpus(device, ranks), ranks),
        _run_check("disks", lambda: _check_disks(output_dir, ranks), ranks),
    ]
    if any(ranks.gather_counts("has a remote", remote is not None)):
        findings.append(_run_check("remote", lambda: _check_remote(remote, ranks), ranks))
    findings.append(_run_check("transfer", lambda: _check_transfer(ranks), ranks))
    # A failure of either of the last two may leave a collective hanging, so the process group is not touched again.
    findings.append(all_reduce := _run_check("collective", lambda: _check_all_reduce(device, ranks), ranks))
    if all_reduce.ok:
        findings.append(fsdp := _run_check("drill", lambda: _check_fsdp(device, ranks), ranks))
        if fsdp.ok:
            dist.destroy_process_group()
    return Diagnosis(findings, ranks.is_main)


def _run_check(name: str, check: Callable[[], str], ranks: Ranks) -> Finding:
    """Run one check, which fails on all ranks if it raises on any."""
    try:
        with ranks.together(f"check the {name}"):
            result = check()
    except CheckpointError as error:
        return Finding(name, ok=False, result=str(error))
    return Finding(name, ok=True, result=result)


def _start_process_group(timeout: float) -> torch.device:
    """Join the launcher's process group, or make one of a single rank. Return this rank's device."""
    if torch.cuda.is_available():
        backend, device = "nccl", torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    else:
        backend, device = "gloo", torch.device("cpu")
        enable_cpu_sharding()
    limit = timedelta(seconds=timeout)
    if "RANK" in os.environ:
        dist.init_process_group(backend, timeout=limit)
    else:
        dist.init_process_group(backend, timeout=limit, store=dist.HashStore(), rank=0, world_size=1)
    return device


def _check_versions(ranks: Ranks) -> str:
    mine = ", ".join(f"{package} {installed_version(package) or 'absent'}" for package in _PACKAGES)
    distinct = ranks.gather_distinct("versions", mine)
    if len(distinct) > 1:
        differences = listing((f"rank {rank} has {versions}" for rank, versions in distinct.items()), 3, "; ")
        raise CheckpointError(f"they differ: {differences}")
    version_check.check()
    return mine


def _check_gpus(device: torch.device, ranks: Ranks) -> str:
    """Report the hardware, and what the default fallback setting would do on it."""
    hardware = describe_hardware(device, ranks)
    if hardware.gpu_names:
        devices = f"{listing(hardware.gpu_names)} with {readable_size(hardware.gpu_memory)}"
    else:
        devices = "the CPU"
    report = f"{ranks.size} ranks on {devices}; {readable_size(hardware.host_memory)} on the smallest host."
    if not first_listed_gpu(hardware.gpu_names, FSDPSafeConfig().fallback_gpus):
        return report
    if objection := deepspeed_objection(hardware):
        return f"{report} Runs stay on FSDP, because {objection}."
    return f"{report} A run that asks for FSDP falls back to DeepSpeed if a config needs about as little memory."


def _check_disks(output_dir: Path, ranks: Ranks) -> str:
    """Report which ranks share a disk, and the free space and write speed of each disk."""
    topology = detect_topology(output_dir, ranks)
    nearest_folder = next(path for path in (output_dir, *output_dir.absolute().parents) if path.is_dir())
    mine = None
    if topology.is_first_on_disk:
        speed = readable_size(_measure_write_speed(nearest_folder))
        free = readable_size(shutil.disk_usage(nearest_folder).free)
        members = topology.ranks_on[topology.my_disk]
        hosts = listing(dict.fromkeys(topology.hosts[rank] for rank in members))
        mine = f"ranks {listing(members)} on {hosts}: {free} free, writes {speed}/s"
    reports = [report for report in ranks.gather("disks", mine) if report is not None]
    summary = "one disk for all" if len(reports) == 1 else f"{len(reports)} separate disks"
    return "\n".join([summary, *reports])


def _measure_write_speed(folder: Path) -> float:
    """Return the bytes per second at which a temporary file is written to `folder`."""
    path = folders.hidden(folder, folders.Purpose.SCRATCH, folders.new_id())
    sample = os.urandom(_SAMPLE_BYTES)
    began = time.perf_counter()
    try:
        files.write_file(path, sample)
        return _SAMPLE_BYTES / (time.perf_counter() - began)
    finally:
        folders.remove(path)


def _check_remote(remote: str | None, ranks: Ranks) -> str:
    """Try the remote out as a run does before its first step."""
    distinct = ranks.gather_distinct("remote", remote)
    if remote is None or len(distinct) > 1:
        differences = listing((f"rank {rank} has {theirs or 'none'}" for rank, theirs in distinct.items()), 3, "; ")
        raise CheckpointError(f"the ranks have different remotes: {differences}")
    check_access(open_store(remote, ranks.timeout), ranks)
    return f"every rank wrote, read and deleted an object in {remote}"


def _check_transfer(ranks: Ranks) -> str:
    """Time the path of a checkpoint's bytes: the first rank of each host fetches a sample from the next host's."""
    if ranks.size == 1:
        return "one rank, so nothing is sent"
    hosts = ranks.gather("hosts", ranks.host)
    ring = [hosts.index(host) for host in dict.fromkeys(hosts)]
    if len(ring) == 1:
        ring = [0, 1]
    requests = []
    if ranks.rank in ring:
        source = ring[(ring.index(ranks.rank) + 1) % len(ring)]
        requests.append(ReadRequest(source, None, Region(0, _SAMPLE_BYTES)))
    plan, sample = TransferPlan(ranks, requests), torch.zeros(WINDOW, dtype=torch.uint8)
    ranks.barrier("transfer planned")
    began = time.perf_counter()
    plan.run(ranks, read=lambda _, region: sample[: region.numel], deliver=lambda *_: None)
    seconds = ranks.gather("transfer time", time.perf_counter() - began)
    interfaces = dict.fromkeys(ranks.gather("interface", ranks.interface or "the host name's interface"))
    slowest = max(ring, key=lambda rank: seconds[rank])
    speed = readable_size(_SAMPLE_BYTES / seconds[slowest])
    return f"checkpoints cross {listing(interfaces)} at {speed}/s or more; {hosts[slowest]} is the slowest"


def _check_all_reduce(device: torch.device, ranks: Ranks) -> str:
    seconds = smoke_test.check_collective(device, ranks)
    size = readable_size(torch.int32.itemsize * smoke_test.COLLECTIVE_LENGTH)
    return f"{size} all-reduced over {dist.get_backend()} in {1000 * seconds:.1f} ms, with the right values"


def _check_fsdp(device: torch.device, ranks: Ranks) -> str:
    """Run the smoke test. Under `accelerate launch`, it uses the FSDP settings of the launcher's config file."""
    plugin = FullyShardedDataParallelPlugin(fsdp_version=int(os.environ.get("FSDP_VERSION", 2)))
    if failure := smoke_test.run_smoke_test(plugin, device, ranks):
        raise CheckpointError(failure.cause)
    return f"a tiny model took a step under FSDP{plugin.fsdp_version}, saved, loaded and went on exactly"
