"""Assigns the files of whole tensors to the ranks that write them. With fewer files than writers, several share a file.

A shared file is split at the boundaries of its checksum blocks. Its writers are all on one host, because a network
filesystem may corrupt a file that two clients write to.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

from trainer_fsdp_fix.checkpoint.save.coverage import Coverage
from trainer_fsdp_fix.checkpoint.save.writes import FileEntry, SliceEntry, TensorFile
from trainer_fsdp_fix.formats.safetensors_file import encode_header
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorSpec
from trainer_fsdp_fix.storage.checksum import BLOCK, block_count


@dataclass(frozen=True)
class FilePart:
    """The byte range `span` of a safetensors file. `header` and `entries` are cut down to what lies in that range."""

    path: str
    span: Region
    header: bytes
    entries: tuple[FileEntry, ...]

    @classmethod
    def of(cls, file: TensorFile, index: int = 0, count: int = 1) -> "FilePart":
        """Return part `index` of `count`. `count` may exceed 1 only if `deal_files` gave the file several writers."""
        header, size = encode_header(file.specs), _size_of(file)
        if count == 1:
            return cls(file.path, Region.whole(size), header, file.entries)
        start, stop = (min(size, block_count(size) * turn // count * BLOCK) for turn in (index, index + 1))
        span, position, entries = Region(start, stop), len(header), []
        for entry in file.entries:
            assert isinstance(entry, SliceEntry)
            place = Region.at(position, entry.spec.nbytes)
            part = span.intersect(place).relative_to(place).unscale(entry.spec.dtype.itemsize)
            if not part.is_empty:
                spec = TensorSpec(entry.spec.dtype, (part.numel,))
                entries.append(replace(entry, spec=spec, region=part.shift(entry.region.start)))
            position = place.stop
        return cls(file.path, span, header[span.slice], tuple(entries))


def deal_files(
    files: Sequence[TensorFile], coverage: Coverage, writers: Sequence[int], hosts: Mapping[int, str]
) -> dict[str, list[int]]:
    """Return the ranks that write each file, in the order of their parts."""
    by_host = defaultdict(list)
    for rank in writers:
        by_host[hosts[rank]].append(rank)
    in_turn = [rank for ranks in itertools.zip_longest(*by_host.values()) for rank in ranks if rank is not None]
    dealt = {file.path: [in_turn[index % len(in_turn)]] for index, file in enumerate(files)}
    idle = in_turn[len(files) :]
    blocks = {file.path: block_count(_size_of(file)) for file in files if idle and _can_be_cut(file, coverage)}
    for rank in idle:
        near = [path for path in blocks if hosts[dealt[path][0]] == hosts[rank] and len(dealt[path]) < blocks[path]]
        if near:
            dealt[max(near, key=lambda path: blocks[path] / len(dealt[path]))].append(rank)
    return dealt


def is_streamed(entry: FileEntry, coverage: Coverage) -> TypeGuard[SliceEntry]:
    """Return whether an entry's bytes go straight to its file. For any other, the writer assembles whole tensors."""
    return isinstance(entry, SliceEntry) and entry.key not in coverage.dim_orders


def _size_of(file: TensorFile) -> int:
    return len(encode_header(file.specs)) + sum(spec.nbytes for spec in file.specs.values())


def _can_be_cut(file: TensorFile, coverage: Coverage) -> bool:
    """Return whether all of a file is streamed, and no element can lie across the border of a block."""
    position = len(encode_header(file.specs))
    for entry in file.entries:
        if not is_streamed(entry, coverage) or position % entry.spec.dtype.itemsize:
            return False
        position += entry.spec.nbytes
    return True
