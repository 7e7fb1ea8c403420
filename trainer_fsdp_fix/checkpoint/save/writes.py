"""What a stateful item asks to have written: shards of tensors, small files, and large pickles."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.formats.filenames import rank_of
from trainer_fsdp_fix.formats.manifest import Placement
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec
from trainer_fsdp_fix.sharding.tile import WHOLE, Tile


@dataclass(frozen=True)
class SliceEntry:
    """A tensor in a file that is a region of a live one: all of it, or one expert of many."""

    name: str
    spec: TensorSpec
    key: TensorKey
    region: Region
    tile: Tile = WHOLE
    """The tile whose elements `region` counts. It is other than `WHOLE` only in a rank's own file of shards."""

    @classmethod
    def whole(cls, name: str, spec: TensorSpec, key: TensorKey) -> "SliceEntry":
        """Return the entry for all of a live tensor."""
        return cls(name, spec, key, Region.whole(spec.numel))

    @property
    def sources(self) -> tuple[TensorKey, ...]:
        return (self.key,)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {self.name: self.spec}

    def make(self, sources: dict[TensorKey, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        """Cut the entry out of the whole live tensor."""
        return {self.name: self.region.read(sources[self.key])}


@dataclass(frozen=True)
class ComputedEntry:
    """Tensors in a file that `make` computes from whole live ones, by a transpose for example."""

    outputs: Mapping[str, TensorSpec]
    sources: tuple[TensorKey, ...]
    make: Callable[[dict[TensorKey, torch.Tensor]], Mapping[str, torch.Tensor]] = field(compare=False, repr=False)


FileEntry = SliceEntry | ComputedEntry


@dataclass(frozen=True)
class TensorFile:
    """A safetensors file, and the tensors that it will hold, in order."""

    path: str
    entries: tuple[FileEntry, ...]

    @classmethod
    def of(cls, path: str, entries: Sequence[FileEntry]) -> "TensorFile":
        """Return a file with the widest types first, so that each tensor is aligned and can be memory-mapped."""

        def element_size(entry: FileEntry) -> int:
            return min(spec.dtype.itemsize for spec in entry.outputs.values())

        return cls(path, tuple(sorted(entries, key=element_size, reverse=True)))

    @property
    def sources(self) -> set[str]:
        """The names of the live tensors that it is made of."""
        return {key.name for entry in self.entries for key in entry.sources}

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return {name: spec for entry in self.entries for name, spec in entry.outputs.items()}


@dataclass(frozen=True)
class TensorWrite:
    """Tensors that the ranks write together. Every rank asks for it, with its own shards."""

    name: str
    shards: Sequence[LocalShard]
    files: Sequence[TensorFile] = ()
    """Files of whole tensors, such as `model.safetensors`, which ranks on the main disk assemble from shards."""
    rank_files: str | None = None
    """The pattern of the files in which each rank keeps its shards of the tensors that `files` do not hold exactly.
    Without one, such tensors are not saved."""
    frozen: bool = False
    """Whether the values are likely to be the same at the next save, which can then link these files."""
    is_optimizer_state: bool = False
    """Whether nothing is expected to use the tensors before the optimizer's next step."""
    supplementary: bool = False
    """Whether the tensors are only a part of an item, so that the manifest does not list `name` as an item."""
    may_be_infinite: Collection[str] = ()
    """The tensors in which an infinity is no sign that training has diverged, such as a mask."""
    packed: Collection[str] = ()
    """The tensors of quantised layers. Any bits are valid in them, including those of a NaN."""
    backend: str | None = None
    """For a model's weights, the label of its backend. The manifest records the first model's."""


@dataclass(frozen=True)
class OwnTensorWrite(TensorWrite):
    """Whole tensors that this rank writes by itself to its own disk. The manifest lists only their file."""

    @classmethod
    def of(cls, item: str, path: str, tensors: Mapping[str, torch.Tensor]) -> "OwnTensorWrite":
        """Return the write of one file with these tensors."""
        shards = [whole_shard(TensorKey(item, name), tensor) for name, tensor in tensors.items()]
        entries = [SliceEntry.whole(shard.key.name, shard.spec, shard.key) for shard in shards]
        return cls(f"{item}, own", shards, [TensorFile.of(path, entries)])


@dataclass(frozen=True)
class BytesWrite:
    """A small file that this rank writes by itself."""

    path: str
    data: bytes

    @property
    def placement(self) -> Placement:
        """Which disks get the file: all, unless it belongs to a rank other than 0, which would cost too many copies."""
        return Placement.ANY if rank_of(self.path) else Placement.ALL

    @classmethod
    def pickled(cls, path: str, value: object, what: str) -> "BytesWrite":
        """Return the write of a small Python object. `what` names the object in errors."""
        return cls(path, safe_pickle.encode(value, what))


@dataclass(frozen=True)
class PickleWrite:
    """A Python object with large tensors in it, which this rank writes by itself to its own disk.

    It gets no snapshot, so even a background save writes it at once.
    """

    path: str
    value: object
    what: str
    """Names the object in errors."""
    packages: Collection[str] = ()
    """The packages whose classes the object may hold, in addition to the types that are always allowed."""


Write = TensorWrite | BytesWrite | PickleWrite


def whole_shard(key: TensorKey, tensor: torch.Tensor) -> LocalShard:
    """Return all of a tensor as a shard."""
    return LocalShard(key, TensorSpec.of(tensor), Region.whole(tensor.numel()), tensor)
