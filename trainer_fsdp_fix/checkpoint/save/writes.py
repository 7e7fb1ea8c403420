"""What to write: this rank's pieces, and the files of whole tensors to assemble from everyone's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec


@dataclass(frozen=True)
class SliceEntry:
    """A tensor in a file that is a range of a live one, from `start` on: all of it, or one expert of many."""

    name: str
    spec: TensorSpec
    key: TensorKey
    region: Region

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
        return {self.name: self.region.read(sources[self.key])}


@dataclass(frozen=True)
class ComputedEntry:
    """Tensors in a file that must be computed from whole live ones, by a transpose for example."""

    outputs: Mapping[str, TensorSpec]
    sources: tuple[TensorKey, ...]
    make: Callable[[dict[TensorKey, torch.Tensor]], Mapping[str, torch.Tensor]] = field(compare=False, repr=False)


FileEntry = SliceEntry | ComputedEntry


@dataclass(frozen=True)
class TensorFile:
    path: str
    entries: tuple[FileEntry, ...]

    @classmethod
    def of(cls, path: str, entries: Sequence[FileEntry]) -> "TensorFile":
        """Widest types first, so that each tensor is aligned and can be mapped."""
        return cls(
            path, tuple(sorted(entries, key=lambda entry: -min(s.dtype.itemsize for s in entry.outputs.values())))
        )

    @property
    def sources(self) -> set[str]:
        """The names of the live tensors that it is made of."""
        return {key.name for entry in self.entries for key in entry.sources}

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return {name: spec for entry in self.entries for name, spec in entry.outputs.items()}


@dataclass(frozen=True)
class TensorWrite:
    """`files` is the same on every rank, and is written in the main storage domain.

    A tensor that those files do not hold exactly stays in pieces, in one file for each rank, named by `rank_files`
    with a `*` for the rank. Without that pattern, such tensors are not saved.
    """

    name: str
    shards: Sequence[LocalShard]
    files: Sequence[TensorFile] = ()
    rank_files: str | None = None
    frozen: bool = False
    """Whether the values are likely to be the same at the next save."""
    supplementary: bool = False
    """Whether these tensors are only a part of a model, so that `name` is not listed among a checkpoint's owners."""
