"""Keeps a reader from mixing the files of two saves, while another job may be saving to the same folder."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode, unfinished_saves
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.filenames import MANIFEST

_ATTEMPTS = 3


def read_unchanged(folder: Path, ranks: Ranks, read: Callable[[], None]) -> None:
    """Call `read` until no save has replaced files in `folder` while it ran. Every rank must call it.

    Checksums do not show this, since a file is checked first and read afterwards.
    """
    for _ in range(_ATTEMPTS):
        before = _saves_in(folder, ranks)
        try:
            read()
        except CheckpointError:
            if not ranks.in_contact or _saves_in(folder, ranks) == before:
                raise
            continue
        if _saves_in(folder, ranks) == before and None not in before:
            return
    raise CheckpointError(
        f"could not load {folder.name}: another job keeps saving there, so what was read may be a mixture of two "
        "saves. Do not use it. Load a copy of the folder, or let that job save each checkpoint to a new one."
    )


def _saves_in(folder: Path, ranks: Ranks) -> set[str | None]:
    """Return the id of the folder's save on each disk, and `None` for one into which a commit is moving files."""
    with ranks.together(f"load {folder.name}"):
        # In this order, since a commit writes the folder's manifest before it deletes its temporary directory.
        merges = [temp_dir for temp_dir in unfinished_saves(folder) if temp_dir.mode is Mode.MERGE]
        mine: set[str | None] = {None for temp_dir in merges if (temp_dir.path / MANIFEST).exists()}
        with contextlib.suppress(DamagedCheckpointError):
            if summary := manifest.read_summary(folder):
                mine.add(summary.save_id)
        return set().union(*ranks.gather("saves", mine))
