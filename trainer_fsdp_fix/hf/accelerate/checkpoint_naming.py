"""Chooses the folder that a custom loop saves to and loads from, also under accelerate's automatic naming."""

import os
import re
from pathlib import Path

from accelerate.utils import ProjectConfiguration

from trainer_fsdp_fix.checkpoint.lifecycle.catalog import is_newer
from trainer_fsdp_fix.checkpoint.lifecycle.retention import Retention
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.storage import folders

_NUMBERED = re.compile(r"checkpoint_([0-9]+)")


def to_save(project: ProjectConfiguration, folder: str | os.PathLike[str] | None) -> Path:
    """Return the folder for the next save."""
    if project.automatic_checkpoint_naming:
        return _root(project) / f"checkpoint_{project.iteration}"
    return _given(folder)


def to_load(project: ProjectConfiguration, folder: str | os.PathLike[str] | None, ranks: Ranks) -> Path:
    """Return the folder to load. Every rank must call it.

    With automatic naming, it also makes the next save get the number after the highest on any node.
    """
    if not project.automatic_checkpoint_naming:
        return _given(folder)
    names = _names(_root(project), ranks)
    if names:
        project.iteration = max(project.iteration, _number(names[-1]) + 1)
    elif folder is None:
        raise NoCheckpointError(f"there is no checkpoint in {_root(project)} on any node.")
    return _root(project) / names[-1] if folder is None else _given(folder)


def after_saving(project: ProjectConfiguration, manager: CheckpointManager) -> None:
    """Count a save, and apply `total_limit`. Every rank must call it.

    Old checkpoints are deleted once the new one is whole, whereas accelerate deletes them before it saves.
    """
    project.iteration += 1
    saved = manager.last
    if not (project.automatic_checkpoint_naming and saved):
        return
    with manager.ranks.together("delete old checkpoints"):
        root = _root(project)
        for name in Retention(project.total_limit, [saved.folder.name]).expired(_names(root, manager.ranks)):
            if saved.topology.is_first_on_disk and (root / name).is_dir() and not is_newer(root / name):
                folders.remove(folders.move_to_trash(root / name))


def _given(folder: str | os.PathLike[str] | None) -> Path:
    if folder is None:
        raise ValueError("Name a folder, or set automatic_checkpoint_naming in the accelerator's ProjectConfiguration.")
    return Path(os.path.abspath(Path(folder).expanduser()))


def _root(project: ProjectConfiguration) -> Path:
    return _given(project.project_dir) / "checkpoints"


def _names(root: Path, ranks: Ranks) -> list[str]:
    seen = ranks.gather("numbered", [path.name for path in root.glob("checkpoint_*") if _NUMBERED.fullmatch(path.name)])
    return sorted({name for names in seen for name in names}, key=_number)


def _number(name: str) -> int:
    return int(name.rpartition("_")[2])
