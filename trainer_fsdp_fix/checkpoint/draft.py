"""A folder that the ranks are filling together, under a hidden name."""

from pathlib import Path
from typing import Any

from trainer_fsdp_fix.checkpoint.contents import Contents
from trainer_fsdp_fix.checkpoint.coverage import check_replicas
from trainer_fsdp_fix.checkpoint.inventory import Written
from trainer_fsdp_fix.checkpoint.plan import Planner
from trainer_fsdp_fix.checkpoint.write import write_files
from trainer_fsdp_fix.cluster.domains import Domains
from trainer_fsdp_fix.cluster.ranks import Ranks
from trainer_fsdp_fix.pieces import Key
from trainer_fsdp_fix.storage import files, pickles
from trainer_fsdp_fix.storage.manifest import FileRecord, Placement, StoredTensor


class Draft:
    """Other code may write into `folder` too; its files become part of the result.

    `info` goes into the manifest, from rank 0. `model_placement` says which domains get the assembled files.
    """

    def __init__(
        self, folder: Path, domains: Domains, ranks: Ranks, planner: Planner, model_placement: Placement
    ) -> None:
        self.folder, self.domains, self.ranks = folder, domains, ranks
        self.info: dict[str, Any] = {"ranks": ranks.size, "owners": []}
        self.tensors: dict[Key, StoredTensor] = {}
        self.written: dict[str, Written] = {}
        self.voted = False
        """Whether all ranks have found every file durable."""
        self._planner, self._model_placement = planner, model_placement

    def holds(self, owner: str) -> bool:
        """Whether this model or optimizer has been written."""
        return owner in self.info["owners"]

    def write_tensors(self, contents: Contents) -> None:
        """A collective: agree, then write."""
        self.info["owners"].append(contents.name)
        plan = self._planner.plan(contents, self.domains.members[0])
        pieces = {piece.key: piece for piece in contents.pieces}
        check_replicas(pieces, plan.coverage, self.ranks)
        assembled = {file.path for file in contents.files}
        for path, digest in write_files(plan, pieces, self.folder).items():
            self._note(path, digest, self._model_placement if path in assembled else "any")
        self.tensors.update(plan.stored)
        self.ranks.barrier("tensors written")  # What follows may read a file that another rank wrote.

    def write_bytes(self, path: str, data: bytes) -> None:
        """A small file from this rank, which every node gets."""
        self._note(path, files.write_file(self.folder / path, data), "all")

    def write_object(self, path: str, value: object, what: str) -> None:
        """Small Python state from this rank, which every node gets. `what` names it in errors."""
        self.write_bytes(path, pickles.encode(value, what))

    def write_large_object(self, path: str, value: object, what: str) -> None:
        """Python state that holds large tensors, which stays on this node."""
        pickles.save(value, self.folder / path, what)
        self._note(path, files.adopt(self.folder / path), "any")

    def _note(self, path: str, digest: files.Digest, placement: Placement) -> None:
        self.written[path] = Written(FileRecord(digest, placement), files.stamp(self.folder / path))
