"""Writes a model for other people to load: staged and agreed like a checkpoint, but without a manifest or spares."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle import amendment, replication, stale_files
from trainer_fsdp_fix.checkpoint.lifecycle.catalog import peek, refuse_newer
from trainer_fsdp_fix.checkpoint.save.file_index import index_files
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.save.planner import Planner
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.manifest import Placement
from trainer_fsdp_fix.messages import logger, readable_size
from trainer_fsdp_fix.storage import files, folders

_INDEX = "model.safetensors.index.json"


@contextlib.contextmanager
def exporting(target: Path, ranks: Ranks, *, everywhere: bool = False) -> Iterator[Draft]:
    """A collective. Moves what the block writes into `target` in the main domain, or in all, beside what is there."""
    began, scratch = time.perf_counter(), None
    try:
        with ranks.together(f"save the model to {target.name or target} with save_model"):
            topology = detect_topology(target, ranks)
            scratch = folders.hidden(target, folders.Purpose.SCRATCH, ranks.broadcast("export id", folders.new_id()))
            if everywhere or topology.my_disk == 0:
                scratch.mkdir(parents=True, exist_ok=True)
            ranks.barrier("staged")
            draft = Draft(scratch, topology, ranks, Planner(ranks), Placement.MAIN)
            yield draft
            ranks.barrier("draft done")
            records, locations = index_files(scratch, draft.written, {}, {}, topology, ranks)
            if everywhere:
                records = {path: record._replace(placement=Placement.ALL) for path, record in records.items()}
                needed = replication.missing_copies(records, locations, topology.ranks_on, 1)
                replication.copy_files(needed, records, scratch, scratch, topology, ranks)
            if topology.is_first_on_disk and scratch.exists():
                _move_in(scratch, target)
                folders.remove(scratch)
    except Exception:
        if scratch and topology.is_first_on_disk:
            folders.remove(scratch)
        raise
    if ranks.is_main and not target.parent.name.startswith(folders.HIDDEN_PREFIX):
        size = readable_size(sum(record.digest.size for record in records.values()))
        logger.info("Saved the model to %s (%s) in %.2f s", target, size, time.perf_counter() - began)


def _move_in(scratch: Path, target: Path) -> None:
    """Move the new files in, and take away those of an earlier export that would be loaded in their place."""
    refuse_newer(target)
    new = set(files.walk(scratch))
    replaced = stale_files.replaced_weights(target, new)
    record = peek(target)  # A checkpoint must stay resumable.
    if record and stale_files.ADAPTER_CONFIG in record.files and stale_files.hides_adapter(new):
        raise CheckpointError(
            "it is an adapter's checkpoint, and from_pretrained would apply that adapter to the whole model. "
            "Nothing was written. Save the model to another folder."
        )
    record = amendment.with_changes(record, scratch, new | replaced) if record else None
    # Where new shards overwrite old ones, the old index goes first, so that a crash never leaves a mixture that loads.
    folders.merge(scratch, target, last=[_INDEX, "model.safetensors"], obsolete=new & {_INDEX})
    for name in replaced:
        (target / name).unlink()
    stale_files.separate_model_from_adapter(target, new)
    if record:
        manifest.write(record, target)
