"""Carries out a plan: streams bytes from the ranks that hold them to the end of the file that they belong in."""

from collections.abc import Generator, Mapping
from pathlib import Path

import torch

from trainer_fsdp_fix.checkpoint.save.coverage import Coverage
from trainer_fsdp_fix.checkpoint.save.planner import Plan, is_streamed
from trainer_fsdp_fix.checkpoint.save.writes import FileEntry, SliceEntry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats.safetensors_file import encode_header
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.sharding.tensors import as_bytes, unflatten
from trainer_fsdp_fix.storage.checksum import Digest
from trainer_fsdp_fix.storage.files import FileWriter

_Sink = Generator[None, torch.Tensor, None]


def write_files(plan: Plan, shards: Mapping[TensorKey, LocalShard], folder: Path, ranks: Ranks) -> dict[str, Digest]:
    """A collective. Returns the digests of the files that this rank wrote, which are durable by then."""

    def read(ref: tuple[TensorKey, torch.dtype], in_bytes: Region) -> torch.Tensor:
        key, dtype = ref
        return shards[key].read(in_bytes.unscale(dtype.itemsize), dtype)

    digests: dict[str, Digest] = {}
    sink = _fill_files(plan, folder, digests)
    try:
        next(sink)
        plan.route.run(ranks, read, lambda _want, _offset, data: sink.send(data))
    finally:
        sink.close()
    return digests


def _fill_files(plan: Plan, folder: Path, digests: dict[str, Digest]) -> _Sink:
    """Takes the route's deliveries one by one. No delivery spans two tensors."""
    for file in plan.files:
        specs = file.specs
        header = encode_header(specs)
        writer = FileWriter(folder / file.path, len(header) + sum(spec.nbytes for spec in specs.values()))
        try:
            writer.write(header)
            for entry in file.entries:
                if is_streamed(entry, plan.coverage):
                    yield from _append(entry, writer)
                else:
                    yield from _derive(entry, plan.coverage, writer)
            digests[file.path] = writer.finish()
        finally:
            writer.close()
    yield


def _append(entry: SliceEntry, writer: FileWriter) -> _Sink:
    left = entry.spec.nbytes
    while left:
        data = yield
        writer.write(data.numpy().data)
        left -= len(data)


def _derive(entry: FileEntry, coverage: Coverage, writer: FileWriter) -> _Sink:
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
