"""The ranks of this job, taken from torch.distributed."""

import weakref

import torch.distributed as dist

from trainer_fsdp_fix.distributed.ranks import Ranks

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


def _store(name: str) -> dist.Store:
    return dist.PrefixStore(f"fsdp_safe/{name}", default_store())


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()
