"""Which folder a custom loop saves to and loads from, with accelerate's automatic naming too."""

import os
import re
from pathlib import Path

from accelerate.utils import ProjectConfiguration

from trainer_fsdp_fix.checkpoint.lifecycle.catalog import is_newer
from trainer_fsdp_fix.checkpoint.lifecycle.retention import expired
from trainer_fsdp_fix.checkpoint.save.saver import Saver
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.storage import folders

_NUMBERED = re.compile(r"checkpoint_([0-9]+)")


def to_save(project: ProjectConfiguration, folder: str | os.PathLike[str] | None) -> Path:
    if project.automatic_checkpoint_naming:
        return _root(project) / f"checkpoint_{project.iteration}"
    return _given(folder)


def to_load(project: ProjectConfiguration, folder: str | os.PathLike[str] | None, ranks: Ranks) -> Path:
    """A collective. With automatic naming, the next save gets the number after the highest on any node."""
    if not project.automatic_checkpoint_naming:
        return _given(folder)
    names = _names(_root(project), ranks)
    if names:
        project.iteration = max(project.iteration, _number(names[-1]) + 1)
    elif folder is None:
        raise NoCheckpointError(f"there is no checkpoint in {_root(project)} on any node.")
    return _root(project) / names[-1] if folder is None else _given(folder)


def after_saving(project: ProjectConfiguration, saver: Saver) -> None:
    """A collective. Old checkpoints go once the new one is whole, not before as with accelerate."""
    project.iteration += 1
    if not (project.automatic_checkpoint_naming and saver.last):
        return
    with saver.ranks.together("delete old checkpoints"):
        root = _root(project)
        for name in expired(_names(root, saver.ranks), project.total_limit, [saver.last.folder.name]):
            if saver.last.topology.is_first_on_disk and (root / name).is_dir() and not is_newer(root / name):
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
