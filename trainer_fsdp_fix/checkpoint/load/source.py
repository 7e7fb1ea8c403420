"""`CheckpointSource`: what a load can ask of a checkpoint, whichever program wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from trainer_fsdp_fix.backends.base import OptimizerParam, Segment
from trainer_fsdp_fix.checkpoint.lifecycle.file_copies import FileLocations
from trainer_fsdp_fix.checkpoint.optimizer_metadata import OptimizerMetadata
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology, detect_topology
from trainer_fsdp_fix.formats.external.base import StoredWeights
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.shard import TensorKey

GroupedNames = Sequence[Sequence[str]]
"""The names of an optimizer's parameters, group by group."""


@dataclass(frozen=True)
class CheckpointFiles:
    """Where the good files of a checkpoint are. `folder` is this rank's path to it."""

    folder: Path
    locations: FileLocations
    topology: DiskTopology
    ranks: Ranks
    paths: Mapping[str, Path] = field(default_factory=dict)
    """The path of each file, for a checkpoint that was collected from the nodes into several folders."""

    @classmethod
    def in_one_process(cls, folder: Path, paths: Mapping[str, Path]) -> "CheckpointFiles":
        """Return the files for a command, which has no other ranks."""
        ranks = Ranks()
        return cls(folder, {path: [0] for path in paths}, detect_topology(folder, ranks), ranks, paths)

    def __contains__(self, path: str) -> bool:
        return path in self.locations

    def is_on_this_disk(self, path: str) -> bool:
        """Return whether this rank can read a good copy of a file by itself."""
        return self.topology.my_disk in self.locations[path]

    def path_of(self, path: str) -> Path:
        """Return where this rank would open a file."""
        return self.paths.get(path) or self.folder / path


class RunInfo(NamedTuple):
    """What a checkpoint says about the run that saved it."""

    backend: str | None
    ranks: int
    global_batch: int | None = None
    step: int | None = None
    owes_evaluation: bool = False
    """Whether it was saved ahead of an evaluation that was due at its step."""
    ranks_per_batch: int | None = None
    """How many consecutive ranks shared each batch, under tensor or context parallelism. `None` if it does not say."""

    @property
    def data_parallel_size(self) -> int:
        return self.ranks // (self.ranks_per_batch or 1)


class SavedModuleState(NamedTuple):
    """One rank's buffers where they differ from rank 0's, and its modules' extra state by the modules' prefixes."""

    buffers: Mapping[str, torch.Tensor]
    extra: Mapping[str, Any]


class SavedOptimizer(NamedTuple):
    """An optimizer's metadata and element-wise slots, under the names of the live parameters."""

    metadata: OptimizerMetadata
    slots: Mapping[TensorKey, StoredTensor]


class LiveParameters(NamedTuple):
    """The live shapes and groups, used to find the names for a torch optimizer state dict's parameter indices."""

    shapes: Mapping[str, tuple[int, ...]]
    orders: Iterable[GroupedNames] = ()
    """The groups that the indices may refer to, likeliest first."""
    prefix: str = ""
    """What the live optimizer puts before the names of its model's parameters."""


class CheckpointSource(ABC):
    """A checkpoint that has been found and checked. Reading from it changes neither it nor any live state.

    Attributes:
        items: The names of the models and optimizers in it.
        tensors: All of their tensors, under the names that the checkpoint has for them.
        ranks_per_batch: How many consecutive ranks share each batch in the job that loads it.
    """

    has_manifest: ClassVar[bool]
    """Whether the checkpoint lists what it holds. If so, a file that it lacks was never saved, and it has each weight
    once and under its live name. If not, a file may have been lost, and names have to be matched."""

    def __init__(
        self, files: CheckpointFiles, info: RunInfo, items: Sequence[str], tensors: Mapping[TensorKey, StoredTensor]
    ) -> None:
        self.files, self.info, self.items, self.tensors = files, info, items, tensors
        self.ranks_per_batch = 1

    def set_parallelism(self, tensor_parallel_size: int, context_parallel_size: int) -> None:
        """Say how the job that loads it shares its batches, before any per-rank state is read."""
        self.ranks_per_batch = tensor_parallel_size * context_parallel_size
        if self.info.ranks_per_batch is None and self.info.ranks == self.ranks.size:
            # No readable checkpoint that leaves this out is from tensor parallelism. Assume that the rest is unchanged.
            self.info = self.info._replace(ranks_per_batch=context_parallel_size)

    @property
    def folder(self) -> Path:
        return self.files.folder

    @property
    def ranks(self) -> Ranks:
        """The ranks that are loading it."""
        return self.files.ranks

    @property
    def lost_optimizer(self) -> bool:
        """Whether it was saved with an optimizer's state that has since been removed."""
        return False

    @property
    def has_same_ranks(self) -> bool:
        """Whether as many ranks saved it as are loading it, and as many of them shared each batch."""
        return (self.info.ranks, self.info.ranks_per_batch or 1) == (self.ranks.size, self.ranks_per_batch)

    @property
    def counterpart(self) -> int:
        """The saving rank whose buffers and objects this one loads: itself if `has_same_ranks`, else one of batch 0."""
        return self.ranks.rank if self.has_same_ranks else self._position_in_batch

    @property
    def donor(self) -> int:
        """The saving rank whose random state and position in the data this one takes over.

        The old batches are dealt out round-robin, so generators that were in sync stay in sync.
        """
        batch = self.ranks.rank // self.ranks_per_batch % self.info.data_parallel_size
        return batch * (self.info.ranks_per_batch or 1) + self._position_in_batch

    @property
    def _position_in_batch(self) -> int:
        """This rank's index among those that share its batch. If their number has changed, all count as the first."""
        return self.ranks.rank % self.ranks_per_batch if self.ranks_per_batch == self.info.ranks_per_batch else 0

    def holds(self, item: str) -> bool:
        """Return whether a model or optimizer of this name is in it."""
        return item in self.items

    def tensors_of(self, item: str) -> dict[TensorKey, StoredTensor]:
        """Return the tensors of one item."""
        return {key: tensor for key, tensor in self.tensors.items() if key.item == item}

    @property
    @abstractmethod
    def size(self) -> int:
        """The bytes in the files that a load reads."""

    @abstractmethod
    def files_of(self, item: str) -> set[str]:
        """Return the files that hold the tensors of a model or an optimizer."""

    @abstractmethod
    def read_state(self, path: str) -> Any:
        """Return the small Python state that a checkpoint of ours keeps at `path`, or `None` if there is none."""

    @abstractmethod
    def weights(self, item: str) -> StoredWeights:
        """Return where the weights of a model are, under the names that the checkpoint has for them."""

    @abstractmethod
    def module_state(self, item: str, rank: int, prefixes: Collection[str]) -> SavedModuleState:
        """Return what one rank saved of a model beside its weights. Every rank must call it.

        `prefixes` are those of the live modules that take extra state.
        """

    @abstractmethod
    def optimizer(self, item: str, describe_live: Callable[[], LiveParameters] | None = None) -> SavedOptimizer:
        """Return the state of an optimizer. `describe_live` is called only if its parameters have no names yet.

        Raises:
            OptimizerMismatchError: If the parameters cannot be named.
        """

    def read_own_state(self, path: str) -> Any:
        """Return the small state in a rank's file, even if that is on another disk. Every rank must call it."""
        return self.read_state(path)

    def fetch(self, paths: Collection[str]) -> None:  # noqa: B027
        """Copy to each rank's disk the files that the rank names, if the source can. Every rank must call it."""

    def segments_as_saved(self, param: OptimizerParam) -> Sequence[Segment] | None:
        """Return a live parameter's segments as the release that saved would have computed them, for the layout hash.

        Returns `None` if the saved state lay in another order.
        """
        return param.segments
