"""Carries out a `TensorPlan`: streams bytes from the ranks that hold them into the files that they belong in."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from trainer_fsdp_fix.checkpoint.save.coverage import Coverage
from trainer_fsdp_fix.checkpoint.save.file_parts import FilePart, is_streamed
from trainer_fsdp_fix.checkpoint.save.tensor_plan import TensorPlan
from trainer_fsdp_fix.checkpoint.save.weaving import receive
from trainer_fsdp_fix.checkpoint.save.writes import FileEntry, SliceEntry
from trainer_fsdp_fix.distributed.file_sink import Consumer, IncomingFile, receive_files
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.sharding.tensors import as_bytes, unflatten
from trainer_fsdp_fix.storage.checksum import Digest
from trainer_fsdp_fix.storage.files import FileWriter


def write_files(
    plan: TensorPlan, shards: Mapping[TensorKey, LocalShard], folder: Path, ranks: Ranks
) -> dict[str, Digest]:
    """Write this rank's files durably, and return their digests. Every rank must call it, to supply its shards."""

    def read(ref: tuple[TensorKey, torch.dtype], in_bytes: Region) -> torch.Tensor:
        key, dtype = ref
        return shards[key].read(in_bytes.unscale(dtype.itemsize), dtype)

    for path, writers in plan.shared.items():
        if writers[0] == ranks.rank:
            FileWriter(folder / path, 0).close()
    if plan.shared:
        ranks.barrier("shared files created")
    incoming = []
    for part in plan.files:
        consume, offset = functools.partial(_write_part, part, plan.coverage), part.span.start
        incoming.append(IncomingFile(part.path, part.span.numel, consume, offset if part.path in plan.shared else None))
    digests = receive_files(incoming, folder, plan.transfer, read, ranks)
    return _joined(digests, plan.shared, ranks) if plan.shared else digests


def _joined(digests: dict[str, Digest], shared: Mapping[str, list[int]], ranks: Ranks) -> dict[str, Digest]:
    """Join the digests of each shared file's parts. Only the file's first writer returns the result."""
    parts = ranks.gather("parts written", {path: digest for path, digest in digests.items() if path in shared})
    joined = {path: digest for path, digest in digests.items() if path not in shared}
    for path, writers in shared.items():
        if writers[0] == ranks.rank:
            own = [parts[rank][path] for rank in writers]
            joined[path] = Digest(sum(one.size for one in own), tuple(text for one in own for text in one.checksums))
    return joined


def _write_part(part: FilePart, coverage: Coverage, writer: FileWriter) -> Consumer:
    """Write the header and then each entry. Each chunk that the transfer delivers lies within one tensor."""
    writer.write(part.header)
    for entry in part.entries:
        if is_streamed(entry, coverage):
            yield from receive(entry, coverage, lambda data: writer.write(data.numpy().data))
        else:
            yield from _assemble_and_write(entry, coverage, writer)


def _assemble_and_write(entry: FileEntry, coverage: Coverage, writer: FileWriter) -> Consumer:
    sources = {}
    for key in entry.sources:
        spec = coverage.specs[key]
        flat = torch.empty(spec.numel, dtype=spec.dtype, device="cpu")
        yield from receive(SliceEntry.whole(key.name, spec, key), coverage, _filler(as_bytes(flat)))
        sources[key] = unflatten(flat, spec.shape, coverage.dim_orders.get(key, ())).contiguous()
    made = entry.make(sources)
    for name, spec in entry.outputs.items():
        writer.write(as_bytes(made[name].detach().to("cpu", spec.dtype)).numpy().data)


def _filler(unfilled: torch.Tensor) -> Callable[[torch.Tensor], None]:
    """Return a function that copies each of its arguments into the next bytes of a buffer."""

    def fill(data: torch.Tensor) -> None:
        nonlocal unfilled
        unfilled[: len(data)] = data
        unfilled = unfilled[len(data) :]

    return fill
