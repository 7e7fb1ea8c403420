"""Makes the new folder of `export` or `copy`, all of it or nothing, and clears up after commands that were killed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import Transaction
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.storage import files, folders, owner
from trainer_fsdp_fix.storage.folders import Purpose


@contextlib.contextmanager
def publishing(out: Path, record: Manifest | None = None) -> Iterator[Path]:
    """Yield a hidden folder, which becomes `out` if the block succeeds. `record` is written last, as its manifest."""
    with _hidden_beside(out) as transaction:
        with transaction.watched():
            yield transaction.folder
        for path in files.walk(transaction.folder):
            files.sync(transaction.folder / path)
        transaction.commit(Ranks(), record)


@contextlib.contextmanager
def scratch_beside(out: Path) -> Iterator[Path]:
    """Yield a hidden folder on the disk of `out`, and delete it afterwards."""
    with _hidden_beside(out) as transaction:
        yield transaction.folder


def remove_killed_attempts(out: Path) -> None:
    """Delete the hidden folders beside `out` whose process has ended.

    If that cannot be known, as for a process on another machine, only those that were to become `out` are deleted.
    Call it before `publishing` and `scratch_beside`, since it would delete this process's own folders too.
    """
    for parent in folders.hidden_in(out.parent, Purpose.EXPORT).values():
        in_use = owner.is_in_use(parent)
        for child in folders.children(parent):
            if child.is_dir() and (in_use is False or (in_use is None and child.name == out.name)):
                folders.discard(Path(child))
        if in_use is False and (parent / owner.MARKER).exists():
            folders.remove_if_unused(parent)


@contextlib.contextmanager
def _hidden_beside(out: Path) -> Iterator[Transaction]:
    ranks = Ranks()
    transaction = Transaction(out, Mode.CREATE, Purpose.EXPORT, detect_topology(out, ranks), ranks)
    try:
        transaction.begin(ranks)
        yield transaction
    finally:
        transaction.abort()  # After a commit, there is nothing left to delete.
