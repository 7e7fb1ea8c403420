"""Makes the manifest of a save whose files are all written and copied, and commits its transaction."""

import time
from collections.abc import Collection

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.job import Job
from trainer_fsdp_fix.checkpoint.catalog.optimizer_files import is_optimizer_file
from trainer_fsdp_fix.checkpoint.catalog.sighting import number_in
from trainer_fsdp_fix.checkpoint.lifecycle.destination import Destination
from trainer_fsdp_fix.checkpoint.lifecycle.publish import DISPLACES
from trainer_fsdp_fix.checkpoint.lifecycle.transaction import Transaction
from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave, stamp_files
from trainer_fsdp_fix.checkpoint.save.file_index import FileIndex
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.version import __version__


def commit_checkpoint(
    pending: PendingSave,
    index: FileIndex,
    transaction: Transaction,
    destination: Destination,
    job: Job,
    ranks: Ranks,
    elsewhere: Collection[Entry] = (),
    least_generation: int = 0,
) -> CommittedSave:
    """Publish a save as the job's next checkpoint on every disk. Every rank must call it.

    Args:
        elsewhere: The checkpoints in the remote. The new one is ordered after them too. Rank 0's value is used.
        least_generation: The minimum generation of its lineage. Rank 0's value is used.
    """
    target, topology = transaction.target, transaction.topology
    mine = (target.name, time.time(), pending.info, pending.retention)
    name, created, info, retention = ranks.broadcast("info", mine)
    not_finite = next(filter(None, ranks.gather("not finite", pending.not_finite)), None)
    entries = destination.confirm(job, name, transaction.id, ranks)
    earlier = [*entries.values(), *elsewhere]
    lineage = job.next_lineage(destination.path, destination.root, earlier, ranks, least_generation)
    info = {**info, "ranks": ranks.size, "domains": len(topology.ranks_on), "owners": pending.items}
    info |= {"writer": __version__, "retention": retention.recorded()}
    status = Status.WHOLE if any(map(is_optimizer_file, index.records)) else Status.WEIGHTS_ONLY
    new = Entry(name, number_in(name), status, save_id=transaction.id, lineage=lineage, finite=not not_finite)
    if old := entries.get(name):
        old.require_readable()
        if destination.must_keep(old, new, entries, retention):
            info[DISPLACES] = old.status.value
    record = Manifest(
        transaction.id, created, info, index.records, pending.tensors, lineage=lineage, finite=not not_finite
    )
    transaction.commit(ranks, record, index.sizes_on(topology.my_disk))
    job.note_commit(record.save_id)
    stamps = stamp_files(target, index.locations, topology)
    return CommittedSave(
        target, new, record, topology, index.locations, stamps, pending.frozen, pending.headers, retention, not_finite
    )
