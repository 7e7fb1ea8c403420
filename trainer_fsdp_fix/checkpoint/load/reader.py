"""Fills live pieces from stored ones, by intersecting their ranges. Resharding is nothing more than this."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.distributed.transfer import WINDOW, ReadRequest, TransferPlan
from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.formats import safetensors_file
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import progress
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.sharding.tensors import as_bytes
from trainer_fsdp_fix.storage import files


class _Stored(NamedTuple):
    """One tensor in one file. Without `place`, the file's header says where it is."""

    path: str
    entry: str
    dtype: torch.dtype
    numel: int
    place: TensorInFile | None


class _ReadItem(NamedTuple):
    """One `part` of a shard's region, and where those elements lie in a stored tensor."""

    shard: LocalShard
    part: Region
    stored: _Stored
    in_stored: Region


def fill(shards: Sequence[LocalShard], checkpoint: Checkpoint) -> None:
    """A collective."""
    Reader(checkpoint).fill(shards)


class Reader:
    """A rank reads the files in its own storage domain itself, and is sent the ranges that it lacks."""

    def __init__(self, checkpoint: Checkpoint, *, quiet: bool = False) -> None:
        self._checkpoint, self._shows_progress = checkpoint, checkpoint.ranks.is_main and not quiet
        self._header = functools.cache(lambda path: safetensors_file.read_header(checkpoint.path_of(path)))
        self._row_major = functools.lru_cache(1)(self._read_strided)
        self._last_whole: tuple[StoredTensor, torch.Tensor] | None = None

    def fill(self, shards: Sequence[LocalShard], tensors: Mapping[TensorKey, StoredTensor] | None = None) -> None:
        """A collective. `tensors` are the manifest's, unless given."""
        tensors = self._checkpoint.manifest.tensors if tensors is None else tensors
        needs, indirect = list[_ReadItem](), []
        for shard in shards:
            if not (shard.dim_order or tensors[shard.key].transform):
                needs += _needs(shard, tensors[shard.key])
            elif not shard.region.is_empty:
                indirect.append(shard)
        self._fill_ranges(needs)
        turns = len(indirect)
        if len(self._checkpoint.topology.ranks_on) > 1:  # A rank that is done must go on sending what the others lack.
            turns = max(self._checkpoint.ranks.gather_counts("whole tensors", turns))
        for shard in indirect:
            shard.write(shard.region, shard.part_of(self.read_whole(tensors[shard.key])))
        for _ in range(turns - len(indirect)):
            self._fill_ranges([])

    def read_whole(self, tensor: StoredTensor) -> torch.Tensor:
        """Read or compute all of a tensor. Every rank must call it.

        A process on its own keeps the last one, because `export` asks for it a window at a time.
        """
        if self._last_whole and self._last_whole[0] is tensor and self._checkpoint.ranks.size == 1:
            return self._last_whole[1]
        self._last_whole = None
        needs = list[_ReadItem]()
        compute = _plan_whole(tensor, needs)
        self._fill_ranges(needs)
        self._last_whole = (tensor, compute())
        return self._last_whole[1]

    def _fill_ranges(self, needs: list[_ReadItem]) -> None:
        checkpoint = self._checkpoint
        topology, locations = checkpoint.topology, checkpoint.locations
        remote, wants = [], []
        total = sum(need.part.numel * need.stored.dtype.itemsize for need in needs)
        with progress(f"Loading {checkpoint.folder.name}", total, shown=self._shows_progress) as advance:
            for need in needs:
                size, length, found = need.stored.dtype.itemsize, need.part.numel, locations[need.stored.path]
                if topology.my_disk in found:
                    self._fill_from_disk(need)
                    advance(length * size)
                else:
                    source = topology.rank_on(found[topology.rank % len(found)], topology.rank)
                    remote.append(need)
                    wants.append(ReadRequest(source, need.stored, need.in_stored.scale(size)))

            def deliver(index: int, in_bytes: Region, data: torch.Tensor) -> None:
                shard, part, stored, in_stored = remote[index]
                arrived = in_bytes.unscale(stored.dtype.itemsize).relative_to(in_stored).shift(part.start)
                shard.write(arrived, data.view(stored.dtype))
                advance(len(data))

            if len(topology.ranks_on) > 1:
                TransferPlan(checkpoint.ranks, wants).run(checkpoint.ranks, self._read, deliver)

    def _fill_from_disk(self, need: _ReadItem) -> None:
        shard, part, stored, in_stored = need
        size = stored.dtype.itemsize
        if shard.data.is_cpu and shard.data.is_contiguous() and shard.data.dtype == stored.dtype:
            self._read_into(stored, in_stored.start * size, as_bytes(part.relative_to(shard.region).read(shard.data)))
            return
        for chunk, stored_chunk in zip(part.chunks(WINDOW // size), in_stored.chunks(WINDOW // size), strict=True):
            shard.write(chunk, self._read(stored, stored_chunk.scale(size)).view(stored.dtype))

    def _read(self, stored: _Stored, in_bytes: Region) -> torch.Tensor:
        return self._read_into(stored, in_bytes.start, torch.empty(in_bytes.numel, dtype=torch.uint8, device="cpu"))

    def _read_into(self, stored: _Stored, start: int, buffer: torch.Tensor) -> torch.Tensor:
        place = stored.place or self._header(stored.path).get(stored.entry)
        if not place or not (stored.place or (place.spec.dtype, place.spec.numel) == (stored.dtype, stored.numel)):
            raise DamagedCheckpointError(f"{stored.path} does not hold {stored.entry} as the manifest describes it.")
        if place.strides:
            return buffer.copy_(self._row_major(stored.path, place)[start : start + len(buffer)])
        files.read_into(self._checkpoint.path_of(stored.path), place.offset + start, buffer.numpy().data)
        return buffer

    def _read_strided(self, path: str, place: TensorInFile) -> torch.Tensor:
        """`torch.save` keeps a transposed tensor as it lay in memory."""
        raw = torch.empty(place.span, dtype=place.spec.dtype, device="cpu")
        files.read_into(self._checkpoint.path_of(path), place.offset, as_bytes(raw).numpy().data)
        return as_bytes(raw.as_strided(place.spec.shape, place.strides or ()))


def _plan_whole(tensor: StoredTensor, needs: list[_ReadItem]) -> Callable[[], torch.Tensor]:
    """Add to `needs` all that must be read. Once it has been, the function that is returned gives the tensor."""
    if transform := tensor.transform:  # Its sources may have recipes too: a repaired tensor can also need converting.
        sources = {name: _plan_whole(source, needs) for name, source in transform.sources.items()}
        return lambda: transform.make({name: compute() for name, compute in sources.items()})
    value = torch.empty(tensor.spec.shape, dtype=tensor.spec.dtype, device="cpu")
    needs.extend(
        _needs(LocalShard(TensorKey("source", ""), tensor.spec, Region.whole(tensor.spec.numel), value), tensor)
    )
    return lambda: value


def _needs(shard: LocalShard, tensor: StoredTensor) -> Iterator[_ReadItem]:
    for extent in tensor.extents:
        for rank, part in extent.series.split(shard.region):
            whole = extent.series.region_of(rank)
            stored = _Stored(extent.path(rank), extent.entry, tensor.spec.dtype, whole.numel, extent.place)
            yield _ReadItem(shard, part, stored, part.relative_to(whole).shift(extent.skip))
