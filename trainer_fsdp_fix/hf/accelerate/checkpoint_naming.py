"""Chooses the folder that a custom loop saves to and loads from, also under accelerate's automatic naming."""

import os
from pathlib import Path

from accelerate.utils import ProjectConfiguration

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.errors import UnsupportedSetupError


def given(folder: str | os.PathLike[str] | None) -> Path:
    """Return the folder that the script has named."""
    if folder is None:
        raise ValueError("Name a folder, or set automatic_checkpoint_naming in the accelerator's ProjectConfiguration.")
    if urls.is_url(folder):
        raise ValueError(
            "Checkpoints are saved to a folder, and this is a URL. Give the URL as the setting remote, and they are "
            "then uploaded in the background."
        )
    return Path(os.path.abspath(Path(folder).expanduser()))


def root_of(project: ProjectConfiguration) -> Path:
    """Return the folder that holds the automatically named checkpoints."""
    return given(project.project_dir) / "checkpoints"


def next_folder(project: ProjectConfiguration, manager: CheckpointManager) -> Path:
    """Return the folder for the next save under automatic naming. Every rank must call it."""
    with manager.ranks.together("choose the checkpoint's name"):  # An interrupted commit may still add a number.
        manager.folders.prepare(manager.folders.at(root_of(project), Naming.SAVES))
    skip_used_numbers(project, manager)
    return root_of(project) / f"{Naming.SAVES.value}{project.iteration}"


def skip_used_numbers(project: ProjectConfiguration, manager: CheckpointManager) -> None:
    """Make the next save's number higher than any that a node has, so that it replaces nothing."""
    entries = manager.history(root_of(project), Naming.SAVES).entries
    project.iteration = max([project.iteration, *(entry.number + 1 for entry in entries)])


def retention_of(project: ProjectConfiguration, config: FSDPSafeConfig) -> Retention:
    """Return what to keep under automatic naming. Unlike accelerate's limit, it applies once the new save is whole."""
    limit = project.total_limit if project.total_limit and project.total_limit > 0 else None
    if config.keep_best and limit:
        raise UnsupportedSetupError(
            "keep_best needs a trainer's metric, so total_limit would prune a custom loop's best checkpoints. Leave "
            "keep_best out, and save the best state to a folder of its own."
        )
    return Retention(
        limit=limit,
        keep_every=config.keep_every,
        keep_resumable=config.keep_resumable,
        remote_limit=config.remote_limit,
    )
