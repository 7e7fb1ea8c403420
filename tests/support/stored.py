"""Reads located tensors straight from their files, without the package's loader."""

import torch

from trainer_fsdp_fix.checkpoint.load.file_sets import FolderFileSet


def file_set_of(folder):
    return FolderFileSet([folder])


def tensor_at(path, place):
    """The tensor that a `TensorInFile` points to."""
    dtype, shape = place.spec
    if place.spec.numel == 0:
        return torch.empty(shape, dtype=dtype)
    data = path.read_bytes()[place.offset : place.offset + place.span * dtype.itemsize]
    flat = torch.frombuffer(bytearray(data), dtype=dtype)
    return flat.view(shape) if place.strides is None else flat.as_strided(shape, place.strides)


def values_of(folder, stored):
    """The whole of a `StoredTensor` in an external checkpoint."""
    whole = torch.zeros(stored.spec.numel, dtype=stored.spec.dtype)
    for extent in stored.extents:
        start, stop = extent.series.region
        whole[start:stop] = tensor_at(folder / extent.file, extent.place).flatten()[extent.skip :][: stop - start]
    return whole.view(stored.spec.shape)


def assert_holds(folder, stored, expected):
    """`stored` has the names, types and values of `expected`."""
    actual = {name: values_of(folder, tensor) for name, tensor in stored.items()}
    torch.testing.assert_close(actual, dict(expected), rtol=0, atol=0)
