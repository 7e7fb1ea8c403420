"""Lets ranks wait for work that one rank does alone, through the key-value store instead of a collective."""

from collections import Counter
from datetime import timedelta

import torch.distributed as dist

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.registry import is_distributed, job_store
from trainer_fsdp_fix.errors import CheckpointError

_events: Counter[str] = Counter()


def next_event(what: str, ranks: Ranks) -> str:
    """Return a name for work that one rank does alone. Every rank gets the same name at the same point of the script.

    The count starts again at each collective, so an earlier call that only some ranks made does no harm.
    """
    place = f"{what}, after {ranks.position}"
    _events[place] += 1
    return f"{place}, call {_events[place]}"


def withdraw(event: str) -> None:
    """Delete any announcement of `event` that this rank made before the job was restarted.

    The store can outlive a restart, and events that come before the first collective get the same names again.
    """
    if is_distributed():
        job_store("events").delete_key(f"{dist.get_rank()}/{event}")


def announce(event: str, failure: str | None = None) -> None:
    """Tell the waiting ranks that this one has finished `event`, or why it has failed. Does not block."""
    if is_distributed():
        job_store("events").set(f"{dist.get_rank()}/{event}", failure or "")  # The store holds only strings.


def await_announcement(rank: int, event: str, timeout: float) -> None:
    """Wait until `rank` has announced `event`, and raise its failure if it had one."""
    store, key = job_store("events"), f"{rank}/{event}"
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
