"""The life of a folder in one storage domain: staged, published, retired. Each change of state is one rename."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterable
from enum import Enum
from pathlib import Path

from trainer_fsdp_fix.storage import files


class Purpose(Enum):
    """What a hidden file or folder of ours is for. The value is part of its name."""

    SAVE = "staging"
    """A checkpoint that is being written. Recovery finishes its commit or removes it."""
    TRASH = "trash"
    """A checkpoint that is being deleted."""
    SCRATCH = "scratch"
    """Anything that the next run may delete unseen."""
    EXPORT = "export"
    """The result of the `export` command, which a run that starts beside it must leave alone."""
    PROBE = "probe"
    """A marker by which ranks find out whether they share a disk."""


HIDDEN_PREFIX = ".fsdp_safe-"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")


def new_id() -> str:
    """Random, and not from any generator that training seeds or draws from."""
    return secrets.token_hex(8)


def step_of(name: str) -> int | None:
    """500 for `checkpoint-500`; `None` for any other name."""
    match = _CHECKPOINT.fullmatch(name)
    return int(match[1]) if match else None


def checkpoints_in(root: Path) -> list[Path]:
    """The `checkpoint-N` folders in `root`, lowest step first."""
    found = [path for path in _children(root) if step_of(path.name) is not None and path.is_dir()]
    return sorted(found, key=lambda path: step_of(path.name) or 0)


def hidden(parent: Path, purpose: Purpose, save_id: str) -> Path:
    return parent / f"{HIDDEN_PREFIX}{purpose.value}-{save_id}"


def hidden_in(parent: Path, purpose: Purpose) -> dict[str, Path]:
    """What we have left in `parent` for this purpose, by id. Nothing that a user would name matches."""
    pattern = re.compile(f"{re.escape(HIDDEN_PREFIX)}{purpose.value}-([0-9a-f]{{16}})")
    return {match[1]: path for path in _children(parent) if (match := pattern.fullmatch(path.name))}


def sync_tree(folder: Path) -> None:
    """Make the names of all files under `folder` durable."""
    for path, _, _ in os.walk(folder):
        files.sync(Path(path))


def publish(staged: Path, target: Path) -> None:
    """Give a finished folder its name. Whatever had that name must have been retired."""
    os.rename(staged, target)
    files.sync(target.parent)


def merge(staged: Path, target: Path, *, last: Iterable[str] = (), obsolete: Iterable[str] = ()) -> None:
    """Move finished files into a folder that holds other things too. Can be run again after a crash.

    The files in `last` say that the others are there (an index, the manifest), so they move at the end.
    """
    for path in obsolete:
        (target / path).unlink(missing_ok=True)
    ends = set(last)
    paths = sorted(files.walk(staged, links=True), key=lambda path: path in ends)
    for path in paths:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staged / path, target / path)
    for parent in {(target / path).parent for path in paths}:
        files.sync(parent)


def move_to_trash(folder: Path, save_id: str | None = None) -> Path:
    """Take a checkpoint's name away, so that it is never seen half deleted. Returns what to `remove`."""
    trash = hidden(folder.parent, Purpose.TRASH, save_id or new_id())
    remove(trash)
    os.rename(folder, trash)
    files.sync(folder.parent)
    return trash


def quarantine(folder: Path, tag: str) -> Path:
    """Keep a damaged checkpoint under a name that neither a resume nor rotation looks at."""
    kept = folder.with_name(f"damaged-{folder.name}-{tag[:8]}")
    os.rename(folder, kept)
    files.sync(folder.parent)
    return kept


def remove(path: Path) -> None:
    """Delete something hidden of ours. What cannot be deleted now is tried again at the start of the next run."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def discard(temp_dir: Path) -> None:
    """Delete staging, and the hidden folder around it unless another domain on the same disk still uses that.

    It is renamed first. A job that is still writing it then either publishes all of it, or finds all of it gone.
    """
    rubbish = hidden(temp_dir.parent.parent, Purpose.SCRATCH, new_id())
    with contextlib.suppress(OSError):
        os.rename(temp_dir, rubbish)
    remove(rubbish)
    with contextlib.suppress(OSError):
        temp_dir.parent.rmdir()


def _children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
