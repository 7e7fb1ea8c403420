"""Carries out a `TensorPlan`: streams bytes from the ranks that hold them into the files that they belong in."""

import functools
from collections.abc import Mapping
from pathlib import Path

import torch

from trainer_fsdp_fix.checkpoint.save.coverage import Coverage
from trainer_fsdp_fix.checkpoint.save.tensor_plan import TensorPlan, is_streamed
from trainer_fsdp_fix.checkpoint.save.writes import FileEntry, TensorFile
from trainer_fsdp_fix.distributed.file_sink import Consumer, IncomingFile, append, receive_files
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.safetensors_file import encode_header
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

    incoming = []
    for file in plan.files:
        specs = file.specs
        header = encode_header(specs)
        size = len(header) + sum(spec.nbytes for spec in specs.values())
        incoming.append(IncomingFile(file.path, size, functools.partial(_write_file, file, header, plan.coverage)))
    return receive_files(incoming, folder, plan.transfer, read, ranks)


def _write_file(file: TensorFile, header: bytes, coverage: Coverage, writer: FileWriter) -> Consumer:
    """Write the header and then each entry. No delivery spans two tensors."""
    writer.write(header)
    for entry in file.entries:
        if is_streamed(entry, coverage):
            yield from append(entry.spec.nbytes, writer)
        else:
            yield from _assemble_and_write(entry, coverage, writer)


def _assemble_and_write(entry: FileEntry, coverage: Coverage, writer: FileWriter) -> Consumer:
    sources = {}
    for key in entry.sources:
        spec = coverage.specs[key]
        flat = torch.empty(spec.numel, dtype=spec.dtype, device="cpu")
        unfilled = as_bytes(flat)
        while len(unfilled):
            data = yield
            unfilled[: len(data)] = data
            unfilled = unfilled[len(data) :]
        sources[key] = unflatten(flat, spec.shape, coverage.dim_orders.get(key, ())).contiguous()
    made = entry.make(sources)
    for name, spec in entry.outputs.items():
        writer.write(as_bytes(made[name].detach().to("cpu", spec.dtype)).numpy().data)
