"""Makes the manifest of a save whose files are all written and copied, and commits its transaction."""

import time

from trainer_fsdp_fix.checkpoint.lifecycle.transaction import Transaction
from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave, stamp_files
from trainer_fsdp_fix.checkpoint.save.file_index import FileIndex
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.version import __version__


def commit_checkpoint(pending: PendingSave, index: FileIndex, transaction: Transaction, ranks: Ranks) -> CommittedSave:
    """Publish a save as a checkpoint on every disk. Every rank must call it."""
    target, topology = transaction.target, transaction.topology
    info = {**pending.info, "ranks": ranks.size, "domains": len(topology.ranks_on), "owners": pending.items}
    created, info = ranks.broadcast("info", (time.time(), {**info, "writer": __version__}))
    record = Manifest(transaction.id, created, info, index.records, pending.tensors)
    transaction.commit(ranks, record, index.sizes_on(topology.my_disk))
    stamps = stamp_files(target, index.locations, topology)
    return CommittedSave(target, record, topology, index.locations, stamps, pending.frozen, pending.headers)
