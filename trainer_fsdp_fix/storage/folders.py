"""Names, publishes and deletes checkpoint folders on one disk.

A checkpoint is written in a hidden temporary directory, renamed into place, and renamed to the trash before it is
deleted. So a folder named `checkpoint-N` is never half written or half deleted, whenever the job is killed.
"""

import contextlib
import os
import re
import secrets
import shutil
import stat
from collections.abc import Collection, Iterable
from enum import Enum
from pathlib import Path

from trainer_fsdp_fix.storage import files, owner
from trainer_fsdp_fix.storage.activity import working_on
from trainer_fsdp_fix.storage.retry import retried


class Purpose(Enum):
    """What a hidden file or folder of ours is for. The value is part of its name."""

    SAVE = "staging"
    """A checkpoint that is being written. Recovery finishes its commit or removes it."""
    CLAIM = "writer"
    """Stands for the one job that may save and prune in the folder around it."""
    TRASH = "trash"
    """A checkpoint that is being deleted."""
    SCRATCH = "scratch"
    """Temporary files, which the next run deletes without looking at them."""
    EXPORT = "export"
    """The result of the `export` command, which a run that starts beside it must leave alone."""
    PROBE = "probe"
    """A marker by which ranks find out whether they share a disk."""


HIDDEN_PREFIX = ".fsdp_safe-"


def new_id() -> str:
    """Return 16 random hexadecimal digits, without touching any generator that training seeds or draws from."""
    return secrets.token_hex(8)


def hidden(parent: Path, purpose: Purpose, save_id: str) -> Path:
    """Return the path in `parent` for a hidden file or folder, such as `.fsdp_safe-trash-<id>`."""
    return parent / f"{HIDDEN_PREFIX}{purpose.value}-{save_id}"


def hidden_in(parent: Path, purpose: Purpose) -> dict[str, Path]:
    """Return the paths in `parent` that `hidden` has named for this purpose, by id. An id may have two parts."""
    pattern = re.compile(f"{re.escape(HIDDEN_PREFIX)}{purpose.value}-([0-9a-f]{{16}}(-[0-9a-f]{{16}})?)")
    return {match[1]: Path(child) for child in children(parent) if (match := pattern.fullmatch(child.name))}


def sync_tree(folder: Path) -> None:
    """Flush the entries of `folder` and of every folder under it to the disk."""
    for path, _, _ in os.walk(folder):
        files.sync(Path(path))


def publish(temp_dir: Path, target: Path) -> None:
    """Rename a finished temporary directory to `target`. The caller must have moved any old `target` away."""
    os.rename(temp_dir, target)
    files.sync(target.parent)


def merge(
    temp_dir: Path, target: Path, *, last: Iterable[str] = (), obsolete: Iterable[str] = (), leave: Collection[str] = ()
) -> None:
    """Move finished files into a folder that holds other things too. Can be run again after a crash.

    The files in `obsolete` are deleted from `target` first. Those in `last` move at the end, because a reader takes
    them (an index, the manifest) as a sign that the others are there. Those in `leave` do not move.
    """
    for path in obsolete:
        if not (target / path).is_dir():  # Before a crash, a new folder may have taken its name.
            (target / path).unlink(missing_ok=True)
    last = set(last)
    paths = [path for path in files.walk(temp_dir, links=True) if path not in leave]
    paths.sort(key=lambda path: path in last)
    for path in paths:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        os.replace(temp_dir / path, target / path)
    for parent in {(target / path).parent for path in paths}:
        files.sync(parent)


def move_to_trash(path: Path, home: Path, save_id: str | None = None) -> Path:
    """Rename a checkpoint to a hidden name in `home`, so that it is never seen half deleted. Returns that path."""
    trash = hidden(home, Purpose.TRASH, save_id or new_id())
    if os.path.lexists(trash):  # A copy of the same save.
        trash = hidden(home, Purpose.TRASH, new_id())
    os.rename(path, trash)
    files.sync(path.parent)
    return trash


def rename(folder: Path, name: str) -> Path:
    """Give a folder another name in the same parent, durably, and return the new path."""
    os.rename(folder, folder.with_name(name))
    files.sync(folder.parent)
    return folder.with_name(name)


def is_read_only(folder: Path) -> bool:
    """Return whether someone has taken away the permission to write to a folder. It counts for root too."""
    is_writable = os.access(folder, os.W_OK)
    try:
        return not (os.stat(folder).st_mode & stat.S_IWUSR and is_writable)
    except FileNotFoundError:
        return False


@retried
def is_protected(folder: Path) -> bool:
    """Return whether a checkpoint is a symbolic link, or it or one of its subfolders is read-only."""
    subfolders = [Path(child) for child in children(folder) if child.is_dir(follow_symlinks=False)]
    return folder.is_symlink() or any(map(is_read_only, (folder, *subfolders)))


def remove(path: Path) -> None:
    """Delete a hidden file or folder of ours. Errors are ignored: the next run tries again when it starts."""
    if path.is_dir() and not path.is_symlink():
        with working_on("deleting", path):
            shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def discard(temp_dir: Path) -> None:
    """Delete a save's temporary directory, and the hidden folder around it if nothing else is in that.

    It is renamed first. A job that is still writing it then either publishes all of it, or finds all of it gone.
    """
    scratch = hidden(temp_dir.parent.parent, Purpose.SCRATCH, new_id())
    with contextlib.suppress(OSError):
        os.rename(temp_dir, scratch)
    remove(scratch)
    remove_if_unused(temp_dir.parent)


def remove_if_unused(parent: Path) -> None:
    """Delete the hidden folder around a temporary directory, unless another is in it.

    Nodes that save to different folders of one parent share it.
    """
    with contextlib.suppress(OSError):
        if os.listdir(parent) == [owner.MARKER]:
            (parent / owner.MARKER).unlink()
        parent.rmdir()


@retried
def children(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder, which may not exist. Unlike `Path.glob`, it raises if the folder cannot be read."""
    try:
        with working_on("listing", folder), os.scandir(folder) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError):
        return []
