"""Copies tensors from a checkpoint into new safetensors files, a window at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from typing_extensions import override

from trainer_fsdp_fix.checkpoint.load.reader import Load, Reader
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.save.tensor_plan import plan_tensors
from trainer_fsdp_fix.checkpoint.save.writer import write_files
from trainer_fsdp_fix.checkpoint.save.writes import TensorFile, TensorWrite
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import progress
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.sharding.tensors import as_bytes


@dataclass(frozen=True, eq=False)
class _ShardOnDisk(LocalShard):
    """A whole tensor with no data in memory. `fetch` reads each part of it as the writer asks for that part."""

    fetch: Callable[[LocalShard], None]

    @override
    def read(self, part: Region, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = torch.empty(part.numel, dtype=dtype or self.spec.dtype, device="cpu")
        self.fetch(LocalShard(self.key, self.spec, part, values))
        return as_bytes(values)


def stream(
    source: CheckpointSource,
    tensors: Mapping[TensorKey, StoredTensor],
    files: Sequence[TensorFile],
    folder: Path,
    reader: Reader | None = None,
) -> None:
    """Write `files`, whose entries are made of these stored `tensors`, into `folder`.

    A `reader` is needed only if some of the tensors lie in other files than those of `source`.
    """
    reader = reader or Reader(source.files, quiet=True)
    total = sum(spec.nbytes for file in files for spec in file.specs.values())
    with progress(f"Writing {files[0].path}", total) as advance:

        def fetch(shard: LocalShard) -> None:
            reader.load([Load(shard, tensors[shard.key])])
            advance(shard.data.nbytes)

        shards = {}
        for key, (spec, *_) in tensors.items():
            no_data = torch.empty(spec.shape, device="meta")
            shards[key] = _ShardOnDisk(key, spec, Region.whole(spec.numel), no_data, fetch)
        plan = plan_tensors(TensorWrite("export", list(shards.values()), files), [0], source.ranks)
        write_files(plan, shards, folder, source.ranks)
