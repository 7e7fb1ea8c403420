"""Fills live pieces from stored ones, by intersecting their ranges. Resharding is nothing more than this."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.distributed.transfer import WINDOW, Route, Want
from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.formats import safetensors_file
from trainer_fsdp_fix.formats.safetensors_file import Located
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import progress
from trainer_fsdp_fix.sharding.region import chunks, overlaps
from trainer_fsdp_fix.sharding.shard import Key, Piece
from trainer_fsdp_fix.sharding.tensors import as_bytes
from trainer_fsdp_fix.storage import files


class _Stored(NamedTuple):
    """One tensor in one file. Without `place`, the file's header says where it is."""

    path: str
    entry: str
    dtype: torch.dtype
    numel: int
    place: Located | None


class _Need(NamedTuple):
    """Elements `start:stop` of `piece`, which lie in `stored` from element `skip` on."""

    piece: Piece
    start: int
    stop: int
    stored: _Stored
    skip: int


def fill(pieces: Sequence[Piece], checkpoint: Checkpoint) -> None:
    """A collective."""
    Reader(checkpoint).fill(pieces)


class Reader:
    """A rank reads the files in its own storage domain itself, and is sent the ranges that it lacks."""

    def __init__(self, checkpoint: Checkpoint, *, quiet: bool = False) -> None:
        self._checkpoint, self._shows_progress = checkpoint, checkpoint.ranks.is_main and not quiet
        self._header = functools.cache(lambda path: safetensors_file.read_header(checkpoint.path_of(path)))
        self._row_major = functools.lru_cache(1)(self._read_strided)
        self._last_whole: tuple[StoredTensor, torch.Tensor] | None = None

    def fill(self, pieces: Sequence[Piece], tensors: Mapping[Key, StoredTensor] | None = None) -> None:
        """A collective. `tensors` are the manifest's, unless given."""
        tensors = self._checkpoint.manifest.tensors if tensors is None else tensors
        needs, indirect = list[_Need](), []
        for piece in pieces:
            if not (piece.dim_order or tensors[piece.key].recipe):
                needs += _needs(piece, tensors[piece.key])
            elif piece.stop > piece.start:
                indirect.append(piece)
        self._fill_ranges(needs)
        turns = len(indirect)
        if len(self._checkpoint.domains.members) > 1:  # A rank that is done must go on sending what the others lack.
            turns = max(self._checkpoint.ranks.gather_counts("whole tensors", turns))
        for piece in indirect:
            piece.write(piece.start, piece.part_of(self.read_whole(tensors[piece.key])))
        for _ in range(turns - len(indirect)):
            self._fill_ranges([])

    def read_whole(self, tensor: StoredTensor) -> torch.Tensor:
        """Read or compute all of a tensor. Every rank must call it.

        A process on its own keeps the last one, because `export` asks for it a window at a time.
        """
        if self._last_whole and self._last_whole[0] is tensor and self._checkpoint.ranks.size == 1:
            return self._last_whole[1]
        self._last_whole = None
        needs = list[_Need]()
        compute = _plan_whole(tensor, needs)
        self._fill_ranges(needs)
        self._last_whole = (tensor, compute())
        return self._last_whole[1]

    def _fill_ranges(self, needs: list[_Need]) -> None:
        checkpoint = self._checkpoint
        domains, holders = checkpoint.domains, checkpoint.holders
        remote, wants = [], []
        total = sum((need.stop - need.start) * need.stored.dtype.itemsize for need in needs)
        with progress(f"Loading {checkpoint.folder.name}", total, shown=self._shows_progress) as advance:
            for need in needs:
                size, length, found = need.stored.dtype.itemsize, need.stop - need.start, holders[need.stored.path]
                if domains.mine in found:
                    self._fill_from_disk(need)
                    advance(length * size)
                else:
                    source = domains.member(found[domains.rank % len(found)], domains.rank)
                    remote.append(need)
                    wants.append(Want(source, need.stored, need.skip * size, (need.skip + length) * size))

            def deliver(index: int, offset: int, data: torch.Tensor) -> None:
                piece, start, _, stored, _ = remote[index]
                piece.write(start + offset // stored.dtype.itemsize, data.view(stored.dtype))
                advance(len(data))

            if len(domains.members) > 1:
                Route(checkpoint.ranks, wants).run(checkpoint.ranks, self._read, deliver)

    def _fill_from_disk(self, need: _Need) -> None:
        piece, start, stop, stored, skip = need
        size = stored.dtype.itemsize
        if piece.data.is_cpu and piece.data.is_contiguous() and piece.data.dtype == stored.dtype:
            self._read_into(
                stored, skip * size, as_bytes(piece.data.view(-1)[start - piece.start : stop - piece.start])
            )
            return
        for low, high in chunks(0, stop - start, WINDOW // size):
            piece.write(start + low, self._read(stored, (skip + low) * size, (skip + high) * size).view(stored.dtype))

    def _read(self, stored: _Stored, start: int, stop: int) -> torch.Tensor:
        return self._read_into(stored, start, torch.empty(stop - start, dtype=torch.uint8, device="cpu"))

    def _read_into(self, stored: _Stored, start: int, buffer: torch.Tensor) -> torch.Tensor:
        place = stored.place or self._header(stored.path).get(stored.entry)
        if not place or not (stored.place or (place.spec.dtype, place.spec.numel) == (stored.dtype, stored.numel)):
            raise DamagedCheckpointError(f"{stored.path} does not hold {stored.entry} as the manifest describes it.")
        if place.strides:
            return buffer.copy_(self._row_major(stored.path, place)[start : start + len(buffer)])
        files.read_into(self._checkpoint.path_of(stored.path), place.offset + start, buffer.numpy().data)
        return buffer

    def _read_strided(self, path: str, place: Located) -> torch.Tensor:
        """`torch.save` keeps a transposed tensor as it lay in memory."""
        raw = torch.empty(place.span, dtype=place.spec.dtype, device="cpu")
        files.read_into(self._checkpoint.path_of(path), place.offset, as_bytes(raw).numpy().data)
        return as_bytes(raw.as_strided(place.spec.shape, place.strides or ()))


def _plan_whole(tensor: StoredTensor, needs: list[_Need]) -> Callable[[], torch.Tensor]:
    """Add to `needs` all that must be read. Once it has been, the function that is returned gives the tensor."""
    if recipe := tensor.recipe:  # Its sources may have recipes too: a repaired tensor can also need converting.
        sources = {name: _plan_whole(source, needs) for name, source in recipe.sources.items()}
        return lambda: recipe.make({name: compute() for name, compute in sources.items()})
    value = torch.empty(tensor.spec.shape, dtype=tensor.spec.dtype, device="cpu")
    needs.extend(_needs(Piece(Key("source", ""), tensor.spec, 0, value), tensor))
    return lambda: value


def _needs(piece: Piece, tensor: StoredTensor) -> Iterator[_Need]:
    for extent in tensor.extents:
        for holder, base, start, stop in overlaps([extent.run], piece.start, piece.stop):
            stored = _Stored(extent.path(holder), extent.entry, tensor.spec.dtype, extent.run.length, extent.place)
            yield _Need(piece, start, stop, stored, extent.skip + start - base)
