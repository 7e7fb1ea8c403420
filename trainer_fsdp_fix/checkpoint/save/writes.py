"""What to write: this rank's pieces, and the files of whole tensors to assemble from everyone's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from trainer_fsdp_fix.sharding.shard import Key, Piece, Spec


@dataclass(frozen=True)
class Entry:
    """A tensor in a file that is a range of a live one, from `start` on: all of it, or one expert of many."""

    name: str
    spec: Spec
    key: Key
    start: int = 0

    @property
    def sources(self) -> tuple[Key, ...]:
        return (self.key,)

    @property
    def outputs(self) -> dict[str, Spec]:
        return {self.name: self.spec}

    def make(self, sources: dict[Key, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return {self.name: sources[self.key].reshape(-1)[self.start : self.start + self.spec.numel]}


@dataclass(frozen=True)
class Derived:
    """Tensors in a file that must be computed from whole live ones, by a transpose for example."""

    outputs: Mapping[str, Spec]
    sources: tuple[Key, ...]
    make: Callable[[dict[Key, torch.Tensor]], Mapping[str, torch.Tensor]] = field(compare=False, repr=False)


Item = Entry | Derived


@dataclass(frozen=True)
class TensorFile:
    path: str
    items: tuple[Item, ...]

    @classmethod
    def of(cls, path: str, items: Sequence[Item]) -> "TensorFile":
        """Widest types first, so that each tensor is aligned and can be mapped."""
        return cls(path, tuple(sorted(items, key=lambda item: -min(s.dtype.itemsize for s in item.outputs.values()))))

    @property
    def sources(self) -> set[str]:
        """The names of the live tensors that it is made of."""
        return {key.name for item in self.items for key in item.sources}

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: spec for item in self.items for name, spec in item.outputs.items()}


@dataclass(frozen=True)
class Contents:
    """`files` is the same on every rank, and is written in the main storage domain.

    A tensor that those files do not hold exactly stays in pieces, in one file for each rank, named by `rank_files`
    with a `*` for the rank. Without that pattern, such tensors are not saved.
    """

    name: str
    pieces: Sequence[Piece]
    files: Sequence[TensorFile] = ()
    rank_files: str | None = None
    frozen: bool = False
    """Whether the values are likely to be the same at the next save."""
    supplementary: bool = False
    """Whether these tensors are only a part of a model, so that `name` is not listed among a checkpoint's owners."""
