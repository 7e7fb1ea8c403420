"""Copies stored values into live shards, from this rank's disk or from another's."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from trainer_fsdp_fix.checkpoint.load.read_items import Entry, ReadItem, in_batches, read_items
from trainer_fsdp_fix.checkpoint.load.source import CheckpointFiles
from trainer_fsdp_fix.distributed.transfer import WINDOW, ReadRequest, TransferPlan
from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.formats import safetensors_file
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import progress
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.sharding.tensors import as_bytes
from trainer_fsdp_fix.sharding.tile import WHOLE
from trainer_fsdp_fix.storage.files import READERS, read_into, read_into_each
from trainer_fsdp_fix.storage.threads import for_each, worked_ahead

# If a tile has a range of columns with fewer bytes than this, whole rows are read, to save system calls.
_SHORTEST_READ = 512


class Load(NamedTuple):
    """A live shard, and the stored tensor from which to fill it."""

    shard: LocalShard
    tensor: StoredTensor


class Reader:
    """Reads a checkpoint's tensors. A rank reads the files on its own disk, and is sent the regions that it lacks."""

    def __init__(self, files: CheckpointFiles, *, quiet: bool = False) -> None:
        self._files, self._shows_progress = files, files.ranks.is_main and not quiet
        self._header = functools.cache(lambda path: safetensors_file.read_header(files.path_of(path)))
        self._row_major = functools.lru_cache(1)(self._read_strided)
        self._last_whole: tuple[StoredTensor, torch.Tensor] | None = None

    def load(self, loads: Iterable[Load]) -> None:
        """Copy stored values into this rank's shards. Every rank must call it."""
        items: list[ReadItem] = []
        through_whole = []  # These have to be reordered or computed, for which all of the tensor is read.
        for shard, tensor in loads:
            if not (shard.dim_order or tensor.transform):
                items += read_items(shard, tensor)
            elif not shard.region.is_empty:
                through_whole.append(Load(shard, tensor))
        self._run(items)
        turns = len(through_whole)
        if self._has_several_disks:  # A rank that is done must go on sending what the others lack.
            turns = max(self._files.ranks.gather_counts("whole tensors", turns))
        for shard, tensor in through_whole:
            shard.write(shard.region, shard.part_of(self.read_whole(tensor)))
        for _ in range(turns - len(through_whole)):
            self._run([])

    def read_whole(self, tensor: StoredTensor) -> torch.Tensor:
        """Read or compute all of a tensor. Every rank must call it.

        In a single process the last result is cached, because `export` asks for it once for each window.
        """
        if self._last_whole and self._last_whole[0] is tensor and self._files.ranks.size == 1:
            return self._last_whole[1]
        self._last_whole = None
        items: list[ReadItem] = []
        compute = _plan_whole(tensor, items)
        self._run(items)
        self._last_whole = (tensor, compute())
        return self._last_whole[1]

    @property
    def _has_several_disks(self) -> bool:
        return len(self._files.topology.ranks_on) > 1

    def _run(self, items: list[ReadItem]) -> None:
        files, total = self._files, sum(item.nbytes for item in items)
        with progress(f"Loading {files.folder.name}", total, shown=self._shows_progress) as advance:
            self._read_from_disk([item for item in items if files.is_on_this_disk(item.entry.path)], advance)
            if self._has_several_disks:
                elsewhere = [item for item in items if not files.is_on_this_disk(item.entry.path)]
                self._receive([window for item in elsewhere for window in item.windows()], advance)

    def _read_from_disk(self, items: list[ReadItem], advance: Callable[[int], object]) -> None:
        """Read in several threads. Only the calling thread copies to a GPU, as the others use another CUDA stream."""
        direct: list[ReadItem] = []
        buffered: list[ReadItem] = []
        for item in items:
            if self._place_of(item.entry).strides:  # It is read whole, so one at a time.
                item.shard.write_from(item.tile, item.part, self._read_values(item))
                advance(item.nbytes)
            elif item.needs_no_buffer:
                direct += item.windows()
            else:
                buffered += item.windows()

        def read_in_place(batch: list[ReadItem]) -> None:
            parts = [(self._offset_of(item), item.memory) for item in batch]
            read_into_each(self._files.path_of(batch[0].entry.path), parts)
            advance(sum(item.nbytes for item in batch))

        for_each(in_batches(direct), read_in_place, READERS)
        for item, values in zip(buffered, worked_ahead(buffered, self._read_values, READERS), strict=True):
            item.shard.write_from(item.tile, item.part, values)
            advance(item.nbytes)

    def _offset_of(self, item: ReadItem) -> int:
        return self._place_of(item.entry).offset + item.in_entry.start * item.entry.dtype.itemsize

    def _read_values(self, item: ReadItem) -> torch.Tensor:
        return self._read(item.entry, item.in_entry.scale(item.entry.dtype.itemsize)).view(item.entry.dtype)

    def _receive(self, items: list[ReadItem], advance: Callable[[int], object]) -> None:
        """Get these items from ranks on other disks, and serve their requests meanwhile. Every rank must call it."""
        topology, ranks = self._files.topology, self._files.ranks
        requests = []
        for item in items:
            disks = self._files.locations[item.entry.path]
            sender = topology.rank_on(disks[topology.rank % len(disks)], topology.rank)
            requests.append(ReadRequest(sender, item.entry, item.in_entry.scale(item.entry.dtype.itemsize)))

        def deliver(index: int, in_bytes: Region, data: torch.Tensor) -> None:
            shard, part, entry, in_entry, tile = items[index]
            arrived = in_bytes.unscale(entry.dtype.itemsize).relative_to(in_entry).shift(part.start)
            shard.write_from(tile, arrived, data.view(entry.dtype))
            advance(len(data))

        TransferPlan(ranks, requests).run(ranks, self._read, deliver)

    def _read(self, entry: Entry, in_bytes: Region) -> torch.Tensor:
        buffer = torch.empty(in_bytes.numel, dtype=torch.uint8, device="cpu")
        if entry.seen_through != WHOLE:
            return self._read_columns(entry, in_bytes, buffer)
        place = self._place_of(entry)
        if place.strides:
            return buffer.copy_(in_bytes.read(self._row_major(entry.path, place)))
        read_into(self._files.path_of(entry.path), place.offset + in_bytes.start, buffer.numpy().data)
        return buffer

    def _read_columns(self, entry: Entry, in_bytes: Region, buffer: torch.Tensor) -> torch.Tensor:
        """Fill `buffer` with the bytes `in_bytes` of the tile `entry.seen_through`."""
        place, itemsize = self._place_of(entry), entry.dtype.itemsize
        tile, first = entry.seen_through.scale(itemsize), entry.first * itemsize
        band = tile.band_of(in_bytes)
        if place.strides or min(part.numel for part in tile.columns) < _SHORTEST_READ:
            for chunk in band.chunks(WINDOW):
                values = self._read(entry._replace(seen_through=WHOLE), chunk.shift(-first))
                tile.part_in(chunk).relative_to(tile.part_in(band)).write(buffer, tile.gather(chunk, values))
            return buffer
        offset, memory = place.offset + band.start - first, buffer.numpy().data
        parts = [
            (offset + source.start, memory[target.slice])
            for in_band, in_tile in tile.runs_in(band)
            for source, target in zip(in_band.stretches(), in_tile.stretches(), strict=True)
        ]
        read_into_each(self._files.path_of(entry.path), sorted(parts, key=lambda part: part[0]))
        return buffer

    def _place_of(self, entry: Entry) -> TensorInFile:
        if entry.place:
            return entry.place
        place = self._header(entry.path).get(entry.name)
        if not place or (place.spec.dtype, place.spec.numel) != (entry.dtype, entry.numel):
            raise DamagedCheckpointError(f"{entry.path} does not hold {entry.name} as the manifest describes it.")
        return place

    def _read_strided(self, path: str, place: TensorInFile) -> torch.Tensor:
        """Return the row-major bytes of a tensor that `torch.save` kept as it lay in memory, transposed for example."""
        raw = torch.empty(place.span, dtype=place.spec.dtype, device="cpu")
        read_into(self._files.path_of(path), place.offset, as_bytes(raw).numpy().data)
        return as_bytes(raw.as_strided(place.spec.shape, place.strides or ()))


def _plan_whole(tensor: StoredTensor, items: list[ReadItem]) -> Callable[[], torch.Tensor]:
    """Append the reads for a whole tensor to `items`. Returns a function that gives the tensor once they have run."""
    if transform := tensor.transform:  # Its sources may have transforms too: a repaired tensor can need converting.
        sources = {name: _plan_whole(source, items) for name, source in transform.sources.items()}
        return lambda: transform.make({name: compute() for name, compute in sources.items()})
    value = torch.empty(tensor.spec.shape, dtype=tensor.spec.dtype, device="cpu")
    whole = LocalShard(TensorKey("source", ""), tensor.spec, Region.whole(tensor.spec.numel), value)
    items.extend(read_items(whole, tensor))
    return lambda: value
