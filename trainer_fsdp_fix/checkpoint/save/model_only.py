"""Implements `save_model`: a transaction like a checkpoint's, but without a manifest or redundant copies."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import Transaction
from trainer_fsdp_fix.checkpoint.save.copier import Copier
from trainer_fsdp_fix.checkpoint.save.file_index import FileIndex
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.save.plan import Planner
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.formats.manifest import Placement
from trainer_fsdp_fix.messages import logger, readable_size
from trainer_fsdp_fix.storage import folders


@contextlib.contextmanager
def saving_model(target: Path, ranks: Ranks, *, on_every_disk: bool = False) -> Iterator[PendingSave]:
    """Merge the files that the block writes into `target`, by default on the main disk. Every rank must call it."""
    began, transaction = time.perf_counter(), None
    try:
        with ranks.together(f"save the model to {target.name or target} with save_model"):
            topology = detect_topology(target, ranks)
            on_this_disk = on_every_disk or topology.my_disk == 0
            transaction = Transaction(
                target, Mode.MERGE, folders.Purpose.SCRATCH, topology, ranks, on_this_disk=on_this_disk
            )
            transaction.begin(ranks)
            pending = PendingSave(transaction.folder, topology, ranks, Planner(ranks))
            yield pending
            index = pending.index(ranks)
            if on_every_disk:
                records = {path: record._replace(placement=Placement.ALL) for path, record in index.records.items()}
                Copier(1).add_copies(transaction.folder, FileIndex(records, index.locations), topology, ranks)
            transaction.commit(ranks)
    except Exception:
        if transaction:
            transaction.abort()
        raise
    is_temporary = target.parent.name.startswith(folders.HIDDEN_PREFIX)
    if ranks.is_main and not is_temporary:
        seconds = time.perf_counter() - began
        logger.info("Saved the model to %s (%s) in %.2f s", target, readable_size(index.size), seconds)
