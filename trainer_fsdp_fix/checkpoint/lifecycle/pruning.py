"""Carries out what `catalog.retention` decides: deletes, thins and sets aside checkpoints on every disk."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from trainer_fsdp_fix.checkpoint.catalog.catalog import Catalog
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, require_all_readable
from trainer_fsdp_fix.checkpoint.catalog.naming import damaged_name
from trainer_fsdp_fix.checkpoint.catalog.optimizer_files import is_optimizer_file, without_optimizer
from trainer_fsdp_fix.checkpoint.catalog.retention import Decision
from trainer_fsdp_fix.checkpoint.lifecycle.amendment import read_if_valid
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.sharding.names import OPTIMIZER
from trainer_fsdp_fix.storage import folders


def decide_on_proof(
    catalog: Catalog, ranks: Ranks, decide: Callable[[Mapping[str, Entry]], Decision], suspects: set[str]
) -> Decision:
    """Decide what to prune, and examine again each cached entry that the decision relies on. Every rank must call it.

    `suspects` are examined again in any case. Raises `UnreadableCheckpointError` if any checkpoint cannot be read.
    """
    examined, entries = set(suspects), _readable(catalog.refresh(suspects, ranks))
    while True:
        decision = decide(entries)
        suspects = decision.rests_on - examined
        examined |= suspects
        remembered, entries = entries, _readable(catalog.refresh(suspects, ranks))
        if all(entries.get(name) == remembered[name] for name in suspects):
            return decision


def _readable(entries: dict[str, Entry]) -> dict[str, Entry]:
    require_all_readable(entries.values())
    return entries


def carry_out(decision: Decision, root: Path, trash_home: Path) -> list[Path]:
    """Apply a decision to `root` by renaming, without deleting files. Returns the trash, for `folders.remove`."""
    trash = []
    for entry in decision.delete:
        if os.path.lexists(root / entry.name):
            trash.append(folders.move_to_trash(root / entry.name, trash_home, entry.save_id))
    for entry in decision.thin:
        trash += _thin(root / entry.name, entry, trash_home)
    for entry in decision.corrupt:
        if os.path.lexists(root / entry.name):
            set_aside_as_damaged(root / entry.name, entry.save_id or folders.new_id())
    return trash


def set_aside_as_damaged(folder: Path, tag: str) -> None:
    """Rename a corrupt checkpoint, for a person to look at and delete."""
    name = damaged_name(folder.name, tag)
    if os.path.lexists(folder.with_name(name)):
        name = damaged_name(folder.name, folders.new_id())
    logger.warning("%s is damaged. It is kept as %s.", folder, folders.rename(folder, name))


def _thin(folder: Path, entry: Entry, trash_home: Path) -> list[Path]:
    """Take the optimizer's state out of a checkpoint.

    The first rename leaves what a user's `rm -r optimizer` would, which is whole as weights. The manifest changes last,
    so after a crash it still lists the files, and the next pruning finishes the work.
    """
    record = read_if_valid(folder)
    if record is None or record.save_id != entry.save_id:
        return []
    paths = list(filter(is_optimizer_file, record.files))
    if not paths:
        return []
    optimizers = sorted({path.partition("/")[0] for path in paths if path.startswith(OPTIMIZER)})
    masters = [path for path in paths if not path.startswith(OPTIMIZER)]
    present = [folder / path for path in (*optimizers, *masters) if os.path.lexists(folder / path)]
    trash = [folders.move_to_trash(path, trash_home) for path in present]
    manifest.write(dataclasses.replace(without_optimizer(record), revision=record.revision + 1), folder)
    return trash
