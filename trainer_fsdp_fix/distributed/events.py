"""Lets ranks wait for work that one rank does alone, through the key-value store instead of a collective."""

from collections import Counter
from datetime import timedelta

import torch.distributed as dist

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.registry import _store, is_distributed
from trainer_fsdp_fix.errors import CheckpointError

_events: Counter[str] = Counter()


def next_event(what: str, ranks: Ranks) -> str:
    """A name for something that one rank does alone. Each rank gets the same at the same point of the script.

    Calls are counted from the last collective, so a call that only some ranks made before that does no harm.
    """
    place = f"{what}, after {ranks.position}"
    _events[place] += 1
    return f"{place}, call {_events[place]}"


def withdraw(event: str) -> None:
    """Forget what this rank announced before a restart, which is possible for events ahead of the first collective."""
    if is_distributed():
        _store("events").delete_key(f"{dist.get_rank()}/{event}")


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
            f"rank {rank} did not finish {event.partition(',')[0]} within {timeout:g} s. It does the writing, so it "
            "must call it too."
        ) from error
    if failure:
        raise CheckpointError(failure)
