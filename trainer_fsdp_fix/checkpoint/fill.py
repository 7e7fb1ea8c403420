"""Fills live pieces from stored ones, by intersecting their ranges. Resharding is nothing more than this."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from trainer_fsdp_fix.checkpoint.find import Checkpoint
from trainer_fsdp_fix.cluster.transfer import WINDOW, Route, Want
from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.pieces import Piece, as_bytes, chunks, overlaps
from trainer_fsdp_fix.storage import files, tensor_files
from trainer_fsdp_fix.storage.manifest import StoredTensor


class _Stored(NamedTuple):
    """One tensor in one file, as the manifest describes it."""

    path: str
    entry: str
    dtype: torch.dtype
    numel: int


class _Need(NamedTuple):
    """Elements `start:stop` of `piece`, which lie in `stored` from element `skip` on."""

    piece: Piece
    start: int
    stop: int
    stored: _Stored
    skip: int


def fill(pieces: Sequence[Piece], checkpoint: Checkpoint) -> None:
    """A collective. A rank reads the files in its own storage domain itself, and is sent the ranges that it lacks."""
    domains, holders = checkpoint.domains, checkpoint.holders
    header = functools.cache(lambda path: tensor_files.read_header(checkpoint.folder / path))

    def read_into(stored: _Stored, start: int, buffer: torch.Tensor) -> torch.Tensor:
        found = header(stored.path).get(stored.entry)
        if not found or (found.spec.dtype, found.spec.numel) != (stored.dtype, stored.numel):
            raise DamagedCheckpointError(f"{stored.path} does not hold {stored.entry} as the manifest describes it.")
        files.read_into(checkpoint.folder / stored.path, found.offset + start, buffer.numpy().data)
        return buffer

    def read(stored: _Stored, start: int, stop: int) -> torch.Tensor:
        return read_into(stored, start, torch.empty(stop - start, dtype=torch.uint8, device="cpu"))

    remote, wants = [], []
    for need in (need for piece in pieces for need in _needs(piece, checkpoint.manifest.tensors[piece.key])):
        piece, start, stop, stored, skip = need
        size = stored.dtype.itemsize
        if domains.mine not in holders[stored.path]:
            domain = holders[stored.path][domains.rank % len(holders[stored.path])]
            remote.append(need)
            wants.append(Want(domains.member(domain, domains.rank), stored, skip * size, (skip + stop - start) * size))
        elif piece.data.is_cpu and piece.data.is_contiguous() and piece.data.dtype == stored.dtype:
            read_into(stored, skip * size, as_bytes(piece.data.view(-1)[start - piece.start : stop - piece.start]))
        else:
            for low, high in chunks(0, stop - start, WINDOW // size):
                piece.write(start + low, read(stored, (skip + low) * size, (skip + high) * size).view(stored.dtype))

    def deliver(index: int, offset: int, data: torch.Tensor) -> None:
        piece, start, _, stored, _ = remote[index]
        piece.write(start + offset // stored.dtype.itemsize, data.view(stored.dtype))

    Route(checkpoint.ranks, wants).run(read, deliver)


def _needs(piece: Piece, tensor: StoredTensor) -> Iterator[_Need]:
    for extent in tensor.extents:
        for holder, base, start, stop in overlaps([extent.run], piece.start, piece.stop):
            stored = _Stored(extent.path(holder), extent.entry, tensor.spec.dtype, extent.run.length)
            yield _Need(piece, start, stop, stored, start - base)
