"""Checks that all ranks can use a store, before a run depends on it."""

import contextlib

from trainer_fsdp_fix.distributed.long_work import run_long, run_on_main
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import RemoteError
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.storage.folders import new_id
from trainer_fsdp_fix.storage.stores.base import NO_CONDITIONAL_WRITES, TEMPORARY, UPLOADS, Store


def check_access(store: Store, ranks: Ranks) -> None:
    """Raise unless each rank can write, read and delete an object, rank 0 can list them, and all see the same store.

    Every rank must call it, inside `ranks.together`.
    """
    filename = f"{new_id()}{TEMPORARY}"
    path, everyones = f"{UPLOADS}/{filename}", ranks.gather("probes", filename)
    run_long(ranks, lambda: _write_and_read(store, path))
    listed = run_on_main(ranks, lambda: store.objects(UPLOADS))
    run_long(ranks, lambda: store.delete([path]))
    if apart := [rank for rank, probe in enumerate(everyones) if probe not in listed]:
        raise RemoteError(
            f"what rank {listing(apart)} writes to {store.location} does not show there on rank 0. Give all nodes the "
            "same store: one endpoint, or a folder on a filesystem that they share."
        )


def _write_and_read(store: Store, path: str) -> None:
    """Write an object at `path`, check that a conditional write cannot overwrite it, and read it back."""
    store.prepare()
    content = path.encode()
    store.replace(path, content)  # It has the short timeout, so a store that does not answer is refused soon.
    if store.create_exclusively(path, b""):
        store.delete([path])
        raise RemoteError(f"cannot use {store.location}: {NO_CONDITIONAL_WRITES}")
    with contextlib.suppress(FileNotFoundError):
        if store.read(path) == content:
            return
    raise RemoteError(f"{store.location_of(path)} was written, and did not come back as it was. Check the store.")
