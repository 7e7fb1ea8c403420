"""Knows where a trainer's checkpoints go, and sends what a subclass writes there into the pending save.

A subclass's `_save_checkpoint` works out the path of `checkpoint-N` by itself. While it runs, it is shown a mirror of
the output folder, made of symbolic links, in which `checkpoint-N` leads to the save's temporary directory.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer

from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.storage import folders


class OutputDir:
    """The output folder of one trainer.

    Attributes:
        trial: The current trial of a hyperparameter search, which has a subfolder of its own.
        mirror: What `_get_output_dir` returns in place of the real folder, if anything.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._real_argument: str | None = None
        self.trial: Any = None
        self.mirror: Path | None = None

    @property
    def root(self) -> Path:
        """The real folder that holds this run's checkpoints."""
        with self.unmirrored():
            return Path(self._trainer._get_output_dir(self.trial))

    @contextlib.contextmanager
    def mirrored(self, pending: PendingSave) -> Iterator[None]:
        """Show the block a mirror, then move what else it has added there to `root`. Every rank must call it."""
        args, root = self._trainer.args, self.root
        ranks, is_first_on_disk = pending.ranks, pending.topology.is_first_on_disk
        scratch = folders.hidden(root, folders.Purpose.SCRATCH, ranks.broadcast("mirror id", folders.new_id()))
        mirror = scratch / root.resolve().name  # Model cards take the model's name from the folder's.
        try:
            linked = all(ranks.gather("mirror made", not is_first_on_disk or _link(mirror, root, pending.folder)))
            self.mirror = mirror if linked else pending.folder.parent
            self._real_argument = args.output_dir
            shown = str(mirror) if linked and Path(args.output_dir or "") == root else args.output_dir
            with replaced(args, "output_dir", shown):
                yield
            ranks.barrier("subclass done")
            if is_first_on_disk and linked:
                _move_new_files(mirror, root)
        finally:
            self.mirror = None
            if is_first_on_disk:
                folders.remove(scratch)

    @contextlib.contextmanager
    def unmirrored(self) -> Iterator[None]:
        """Show the real folder for the length of a block."""
        if self.mirror is None:
            yield
            return
        mirror, self.mirror = self.mirror, None
        try:
            with replaced(self._trainer.args, "output_dir", self._real_argument):
                yield
        finally:
            self.mirror = mirror


def is_temporary(path: str | None) -> bool:
    """Return whether a path leads through a mirror or a temporary directory, and so will not outlast the save."""
    return folders.HIDDEN_PREFIX in (path or "")


def _link(mirror: Path, root: Path, temp_dir: Path) -> bool:
    """Fill the mirror with links. Returns false on a filesystem that has none."""
    mirror.mkdir(parents=True)
    children = [child for child in root.iterdir() if not child.name.startswith(folders.HIDDEN_PREFIX)]
    try:
        for name, target in {path.name: path for path in (*children, temp_dir)}.items():
            (mirror / name).symlink_to(target.absolute())
    except OSError:
        return False
    return True


def _move_new_files(mirror: Path, root: Path) -> None:
    """Move all but the links that `_link` made from the mirror to the real folder."""
    for path in mirror.iterdir():
        if path.is_symlink() and path.readlink().name == path.name:
            continue
        if path.is_dir() and not path.is_symlink() and (root / path.name).is_dir():
            folders.merge(path, root / path.name)
        else:
            path.replace(root / path.name)
