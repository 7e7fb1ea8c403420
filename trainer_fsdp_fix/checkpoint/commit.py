"""Gives finished staging its name, in every storage domain.

A manifest enters staging only after all ranks have voted that every file is durable. So staging with a manifest, in any
domain, is a whole checkpoint that has not been renamed yet, and staging without one anywhere is rubbish.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path

from trainer_fsdp_fix.checkpoint.draft import Draft
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.report import logger
from trainer_fsdp_fix.storage import files, folders, manifest
from trainer_fsdp_fix.storage.manifest import Manifest

# The name of staging that lies inside its target and is merged into it. Other staging bears its target's name.
IN_PLACE = "in-place"
# Weights and training state, ours or stock's. Left beside a new checkpoint, they could be loaded in its place.
_IS_STATE = re.compile(
    r"\.?fsdp_safe|(model(_\d+)?_state|optimizer(_\d+)?|rng|loop|global_step\d+|pytorch_model\w*)/|latest$"
    r"|(adapter_|pytorch_)?model(_fsdp|-\d+-of-\d+)?\.(safetensors|bin)"
    r"|(optimizer|scheduler|scaler|rng_state(_\d+)?)\.(pt|bin)"
)


def staging_for(target: Path, save_id: str, *, in_place: bool) -> Path:
    if in_place:
        return folders.hidden(target, "staging", save_id) / IN_PLACE
    return folders.hidden(target.parent, "staging", save_id) / target.name


def commit(draft: Draft, record: Manifest) -> None:
    """A collective."""
    staging, domains, ranks = draft.folder, draft.domains, draft.ranks
    if domains.is_leader:
        folders.sync_tree(staging.parent)
        files.sync(staging.parent.parent)
    draft.voted = True
    try:
        ranks.barrier("files durable")
    except CheckpointError:
        # A rank that loses contact here cannot tell whether another has counted the vote and gone on.
        draft.voted = not ranks.in_contact
        raise
    if domains.is_leader:
        manifest.write(record, staging)
    ranks.barrier("manifests written")  # No domain renames until each can show that its staging is whole.
    replaced = put_in_place(staging, record) if domains.is_leader else None
    ranks.barrier("renamed")  # Nothing old is deleted until the new checkpoint has its name everywhere.
    if domains.is_leader:
        folders.discard(staging)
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
            _carry_over(target, staging)
            trash = folders.retire(target)
    folders.publish(staging, target)
    return trash


def _carry_over(target: Path, staging: Path) -> None:
    """A callback may have put files under the checkpoint's name before the save, and stock would have left them."""
    for path in files.walk(target):
        if not (_IS_STATE.match(path) or (staging / path).exists()):
            (staging / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(target / path, copy := staging.with_name(folders.new_id()))  # A crash must not leave half.
            files.sync(copy)
            copy.rename(staging / path)


def peek(folder: Path) -> Manifest | None:
    """The manifest of `folder`, if it has one that can be read."""
    with contextlib.suppress(CheckpointError):
        return manifest.read(folder)
    return None


def looks_ours(folder: Path) -> bool:
    """Tells a checkpoint whose manifest is lost or unreadable from one that stock Trainer wrote."""
    return any((folder / path).exists() for path in (manifest.NAME, "rng/rank-00000.pt", "optimizer/state.pt"))


def is_damaged(folder: Path, record: Manifest | None, *, quick: bool = False) -> bool:
    """Whether this domain's part of a checkpoint is known to be bad. `record` is from `peek`; `quick` trusts sizes."""
    if record is None:
        return looks_ours(folder)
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
