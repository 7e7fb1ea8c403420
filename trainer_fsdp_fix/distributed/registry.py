"""Makes and keeps the `Ranks` of this job, from the default process group of torch.distributed."""

import weakref

import torch.distributed as dist

from trainer_fsdp_fix.distributed.ranks import Ranks

# Keyed by the default process group. A strong reference would keep `destroy_process_group` from ending its threads.
_known: weakref.WeakKeyDictionary[object, dict[tuple[str, float], Ranks]] = weakref.WeakKeyDictionary()


def job_ranks(timeout: float, purpose: str = "main") -> Ranks:
    """Return the ranks of this job, or a process on its own if there is no process group.

    Each `purpose` has a connection of its own. A thread must use a purpose that no other thread does.
    """
    if not is_distributed():
        return Ranks(timeout=timeout)
    known, key = _known.setdefault(dist.group.WORLD, {}), (purpose, float(timeout))
    if key not in known:
        known[key] = Ranks(dist.get_rank(), dist.get_world_size(), job_store(f"{purpose}/{timeout:g}"), timeout)
    return known[key]


def is_distributed() -> bool:
    """Return whether this process is one of several ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def job_store(name: str) -> dist.Store:
    """Return a namespace of our own in the key-value store through which the job's ranks found each other."""
    return dist.PrefixStore(f"fsdp_safe/{name}", default_store())


def default_store() -> dist.Store:
    """Return the key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()
