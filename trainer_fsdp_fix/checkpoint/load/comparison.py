"""Compares two tensors of a checkpoint, such as those that are stored for the two names of a tied weight."""

import torch

from trainer_fsdp_fix.checkpoint.load.reader import Load, Reader
from trainer_fsdp_fix.distributed.transfer import WINDOW
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey
from trainer_fsdp_fix.sharding.tensors import as_bytes


def have_same_values(reader: Reader, first: StoredTensor, second: StoredTensor) -> bool:
    """Return whether two stored tensors are equal in the narrower of their types. It reads a window at a time.

    Every rank must call it.
    """
    if first == second:  # torch.save stores tied tensors once.
        return True
    if first.spec.shape != second.spec.shape:
        return False
    dtype = min(first.spec.dtype, second.spec.dtype, key=lambda dtype: dtype.itemsize)

    def read(tensor: StoredTensor, part: Region) -> torch.Tensor:
        values = torch.empty(part.numel, dtype=dtype, device="cpu")
        reader.load([Load(LocalShard(TensorKey("compared", ""), tensor.spec, part, values), tensor)])
        return as_bytes(values)

    parts = Region.whole(first.spec.numel).chunks(WINDOW // dtype.itemsize)
    return all(torch.equal(read(first, part), read(second, part)) for part in parts)
