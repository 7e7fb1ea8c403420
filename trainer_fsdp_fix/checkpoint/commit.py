"""Gives finished staging its name, in every storage domain, and finishes that job after a crash.

A manifest enters staging only after all ranks have voted that every file is durable. So staging with a manifest, in any
domain, is a whole checkpoint that has not been renamed yet, and staging without one anywhere is rubbish.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from trainer_fsdp_fix.cluster.domains import Domains
from trainer_fsdp_fix.cluster.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.report import logger
from trainer_fsdp_fix.storage import files, folders, manifest
from trainer_fsdp_fix.storage.manifest import Manifest

# The name of staging that lies inside its target and is merged into it. Other staging bears its target's name.
IN_PLACE = "in-place"


def staging_for(target: Path, save_id: str, *, in_place: bool) -> Path:
    if in_place:
        return folders.hidden(target, "staging", save_id) / IN_PLACE
    return folders.hidden(target.parent, "staging", save_id) / target.name


def commit(staging: Path, record: Manifest, domains: Domains, ranks: Ranks) -> None:
    """A collective."""
    if domains.is_leader:
        folders.sync_tree(staging.parent)
        files.sync(staging.parent.parent)
    ranks.barrier("files durable")
    if domains.is_leader:
        manifest.write(record, staging)
    ranks.barrier("manifests written")  # No domain renames until each can show that its staging is whole.
    replaced = put_in_place(staging, record) if domains.is_leader else None
    ranks.barrier("renamed")  # Nothing old is deleted until the new checkpoint has its name everywhere.
    if domains.is_leader:
        folders.remove(staging.parent)
    if replaced:
        folders.remove(replaced)


def put_in_place(staging: Path, record: Manifest) -> Path | None:
    """Publish one domain's staging. Returns the trash that holds what it replaced, if anything."""
    home = staging.parent.parent
    if staging.name == IN_PLACE:
        old = peek(home)
        obsolete = [path for path in old.files if path not in record.files] if old else []
        folders.merge(staging, home, last=[manifest.NAME], obsolete=obsolete)
        return None
    target, trash = home / staging.name, None
    if os.path.lexists(target):
        if is_damaged(target, peek(target)):
            logger.warning("%s is damaged. It is kept as %s.", target, folders.set_aside(target, record.save_id))
        else:
            trash = folders.retire(target)
    folders.publish(staging, target)
    return trash


def recover(home: Path, domains: Domains, ranks: Ranks) -> None:
    """A collective: finish the commits and prunings that a crash interrupted in `home`, then clear what is left.

    No other job may be saving there.
    """
    stagings = folders.hidden_in(home, "staging") if domains.is_leader else {}
    trash = folders.hidden_in(home, "trash") if domains.is_leader else {}
    reports = ranks.gather("leftovers", (list(stagings), list(trash)))
    unfinished = {save_id for ids, _ in reports for save_id in ids}
    pruned = {save_id for _, ids in reports for save_id in ids}
    if not unfinished and not pruned:
        return
    staged = {save_id: path for save_id, parent in stagings.items() for path in _only_child(parent)}
    published = [home, *folders.checkpoints_in(home)] if domains.is_leader else []
    seen = {path: record for path in (*published, *staged.values()) if (record := peek(path))}
    voted = {record.save_id: record for record in seen.values() if record.save_id in unfinished}
    for other in ranks.gather_distinct("voted", voted).values():
        voted.update(other)
    for save_id, staging in staged.items():
        if (record := voted.get(save_id)) and _is_newer(record, staging):
            manifest.write(record, staging)
            put_in_place(staging, record)
            logger.warning("Finished a save in %s that was interrupted while it was being committed.", home)
    ranks.barrier("recovered")  # Staging that another domain needs as proof of the vote must outlive this.
    for path in published[1:]:
        if (record := peek(path)) and record.save_id in pruned:
            folders.retire(path, record.save_id)
    ranks.barrier("pruned")
    if domains.is_leader:
        for path in (*stagings.values(), *folders.hidden_in(home, "trash").values()):
            folders.remove(path)


def peek(folder: Path) -> Manifest | None:
    """The manifest of `folder`, if it has one that can be read."""
    with contextlib.suppress(CheckpointError):
        return manifest.read(folder)
    return None


def is_damaged(folder: Path, record: Manifest | None, *, quick: bool = False) -> bool:
    """Whether this domain's part of a checkpoint is known to be bad. `record` is from `peek`; `quick` trusts sizes."""
    if record is None:
        return (folder / manifest.NAME).exists()
    for path, (digest, _, hosts) in record.files.items():
        try:
            if (folder / path).stat().st_size != digest.size or not (quick or files.adopt(folder / path) == digest):
                return True
        except FileNotFoundError:
            if len(hosts) == record.info.get("domains"):  # Otherwise it may belong to other domains.
                return True
        except OSError:
            return True
    return False


def _only_child(parent: Path) -> Iterator[Path]:
    return (path for path in parent.iterdir() if path.is_dir())


def _is_newer(record: Manifest, staging: Path) -> bool:
    """A node that was away may bring back staging that a later save has superseded."""
    home = staging.parent.parent
    current = peek(home if staging.name == IN_PLACE else home / staging.name)
    return current is None or current.created < record.created
