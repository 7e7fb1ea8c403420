"""Gives finished staging its name, in every storage domain.

A manifest enters staging only after all ranks have voted that every file is durable. So staging with a manifest, in any
domain, is a whole checkpoint that has not been renamed yet, and staging without one anywhere is rubbish.
"""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle import stale_files
from trainer_fsdp_fix.checkpoint.lifecycle.catalog import is_damaged, peek, refuse_newer
from trainer_fsdp_fix.checkpoint.save.file_index import require_files
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage import files, folders

# The name of staging that lies inside its target and is merged into it. Other staging bears its target's name.
IN_PLACE = "in-place"


def staging_for(target: Path, save_id: str, *, in_place: bool) -> Path:
    if in_place:
        return folders.hidden(target, folders.Purpose.SAVE, save_id) / IN_PLACE
    return folders.hidden(target.parent, folders.Purpose.SAVE, save_id) / target.name


def commit(draft: Draft, record: Manifest, held: Collection[str]) -> None:
    """Publish the draft in every domain. Every rank must call it. `held` are the files that its domain should have."""
    temp_dir, topology, ranks = draft.folder, draft.topology, draft.ranks
    if topology.is_first_on_disk:
        folders.sync_tree(temp_dir.parent)
        files.sync(temp_dir.parent.parent)
    draft.voted = True
    try:
        ranks.barrier("files durable")
    except CheckpointError:
        # A rank that loses contact here cannot tell whether another has counted the vote and gone on.
        draft.voted = not ranks.in_contact
        raise
    if topology.is_first_on_disk:
        manifest.write(record, temp_dir)
        try:
            _require_files(temp_dir, record, held)
        except CheckpointError:
            folders.discard(temp_dir)
            raise
    ranks.barrier("manifests written")  # No domain renames until each can show that its staging is whole.
    replaced = None
    if topology.is_first_on_disk:
        replaced = put_in_place(temp_dir, record)
        _require_files(target_of(temp_dir), record, held)
    ranks.barrier("renamed")  # Nothing old is deleted until the new checkpoint has its name everywhere.
    if topology.is_first_on_disk:
        folders.discard(temp_dir)
    if replaced:
        folders.remove(replaced)


def put_in_place(temp_dir: Path, record: Manifest) -> Path | None:
    """Publish one domain's staging. Returns the trash that holds what it replaced, if anything."""
    target, trash = target_of(temp_dir), None
    refuse_newer(target)
    old = peek(target)
    if old and old.save_id == record.save_id and not temp_dir.exists():  # A job that was starting has published it.
        return None
    if temp_dir.name == IN_PLACE:
        _merge(temp_dir, record, old)
        return None
    if os.path.lexists(target):
        if is_damaged(target, old):
            logger.warning("%s is damaged. It is kept as %s.", target, folders.quarantine(target, record.save_id))
        else:
            _carry_over(target, temp_dir, old)
            trash = folders.move_to_trash(target)
    try:
        folders.publish(temp_dir, target)
    except OSError:
        if trash and not os.path.lexists(target):
            folders.publish(trash, target)
        raise
    return trash


def target_of(temp_dir: Path) -> Path:
    home = temp_dir.parent.parent
    return home if temp_dir.name == IN_PLACE else home / temp_dir.name


def _require_files(folder: Path, record: Manifest, paths: Collection[str]) -> None:
    require_files(folder, {path: record.files[path].digest.size for path in paths})


def _merge(temp_dir: Path, record: Manifest, old: Manifest | None) -> None:
    """Move a checkpoint into a folder that holds other things too. Can be run again after a crash."""
    home = target_of(temp_dir)
    obsolete = stale_files.replaced_weights(home, record.files)
    if old:
        obsolete |= old.files.keys() - record.files.keys()
    for path, (digest, _, _) in record.files.items():
        # The new version of a file may have gone to other domains only.
        if (
            not (temp_dir / path).exists()
            and (home / path).is_file()
            and files.sync_and_checksum(home / path) != digest
        ):
            obsolete.add(path)
    for path in obsolete:
        (home / path).unlink(missing_ok=True)
    stale_files.separate_model_from_adapter(home, record.files)
    folders.merge(temp_dir, home, last=[MANIFEST])


def _carry_over(target: Path, temp_dir: Path, old: Manifest | None) -> None:
    """A callback may have put files under the checkpoint's name before the save, and stock would have left them."""
    was_finished = old is not None or (target / "trainer_state.json").exists()
    for path in files.walk(target):
        is_stale = (old and path in old.files) or stale_files.belongs_to_earlier_save(path, was_finished=was_finished)
        if not (is_stale or (temp_dir / path).exists()):
            shutil.copy2(target / path, copy := temp_dir.with_name(folders.new_id()))  # A crash must not leave half.
            files.sync(copy)
            # Never create `temp_dir` itself, which another job may have taken.
            for parent in reversed(Path(path).parents[:-1]):
                (temp_dir / parent).mkdir(exist_ok=True)
            copy.rename(temp_dir / path)
