"""The ranks of this job, taken from torch.distributed."""

import os
import weakref
from datetime import timedelta

import torch.distributed as dist

from trainer_fsdp_fix.cluster.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.hf import compat

# By default group, and weakly, or `destroy_process_group` could not end that group's threads.
_known: weakref.WeakKeyDictionary[object, dict[tuple[str, float], Ranks]] = weakref.WeakKeyDictionary()


def job_ranks(timeout: float, purpose: str = "main") -> Ranks:
    """One connection for each purpose, so that a thread never shares one with another."""
    if not is_distributed():
        return Ranks()
    known, key = _known.setdefault(dist.group.WORLD, {}), (purpose, float(timeout))
    if key not in known:
        known[key] = Ranks(dist.get_rank(), dist.get_world_size(), _store(f"{purpose}/{timeout:g}"), timeout)
    return known[key]


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def announce(event: str, failure: str = "") -> None:
    """Tell any rank that cares that this one has done something alone. Waits for nobody."""
    if is_distributed():
        _store("events").set(f"{dist.get_rank()}/{event}", failure)


def await_announcement(rank: int, event: str, timeout: float) -> None:
    """Wait until `rank` has announced `event`, and raise its failure if it had one."""
    store, key = _store("events"), f"{rank}/{event}"
    try:
        store.wait([key], timedelta(seconds=timeout))
        failure = store.get(key).decode()
    except dist.DistNetworkError:  # The store lived in that rank, which has ended: there is nothing left to wait for.
        return
    except RuntimeError as error:
        raise CheckpointError(
            f"rank {rank} did not finish {event} within {timeout:g} s. It does the writing, so it must call it too."
        ) from error
    if failure:
        raise CheckpointError(failure)


def _store(name: str) -> dist.Store:
    # torchrun's store outlives a restart of the workers, and would hand out the addresses of dead ones.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"fsdp_safe/{attempt}/{name}", compat.default_store())
