"""Lets a subclass's `_save_checkpoint` write into staging while it believes that it writes into the output folder.

It is shown a mirror of that folder, made of symbolic links, in which `checkpoint-N` leads to staging.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from transformers import Trainer

from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.storage import folders


class Redirect:
    """`mirror` is what `_get_output_dir` should return, if anything."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._output_dir: str | None = None
        self.mirror: Path | None = None

    @contextlib.contextmanager
    def into(self, draft: Draft, root: Path) -> Iterator[None]:
        """A collective. Whatever else the block adds to the mirror is moved to `root` afterwards."""
        args, ranks, is_first_on_disk = self._trainer.args, draft.ranks, draft.topology.is_first_on_disk
        scratch = folders.hidden(root, folders.Purpose.SCRATCH, ranks.broadcast("mirror id", folders.new_id()))
        mirror = scratch / root.resolve().name  # Model cards take the model's name from the folder's.
        try:
            linked = all(ranks.gather("mirror made", not is_first_on_disk or _link(mirror, root, draft.folder)))
            self.mirror, self._output_dir = mirror if linked else draft.folder.parent, args.output_dir
            shown = str(mirror) if linked and Path(args.output_dir or "") == root else args.output_dir
            with replaced(args, "output_dir", shown):
                yield
            ranks.barrier("subclass done")
            if is_first_on_disk and linked:
                _move_new(mirror, root)
        finally:
            self.mirror = None
            if is_first_on_disk:
                folders.remove(scratch)

    @staticmethod
    def names_mirror(path: str | None) -> bool:
        """Whether a path that the subclass kept leads through a mirror or staging, and so will not last."""
        return folders.HIDDEN_PREFIX in (path or "")

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Show the real folder for the length of a block."""
        if self.mirror is None:
            yield
            return
        with replaced(self._trainer.args, "output_dir", self._output_dir), replaced(self, "mirror", None):
            yield


def _link(mirror: Path, root: Path, temp_dir: Path) -> bool:
    """False on a filesystem without symbolic links."""
    mirror.mkdir(parents=True)
    children = [child for child in root.iterdir() if not child.name.startswith(folders.HIDDEN_PREFIX)]
    try:
        for name, target in {path.name: path for path in (*children, temp_dir)}.items():
            (mirror / name).symlink_to(target.absolute())
    except OSError:
        return False
    return True


def _move_new(mirror: Path, root: Path) -> None:
    for path in mirror.iterdir():
        if path.is_symlink() and path.readlink().name == path.name:
            continue
        if path.is_dir() and not path.is_symlink() and (root / path.name).is_dir():
            folders.merge(path, root / path.name)
        else:
            path.replace(root / path.name)
