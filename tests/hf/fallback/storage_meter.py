"""Counts the bytes of all live tensors in a rank, after each operator of a training step."""

import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class StorageMeter(TorchDispatchMode):
    """Sees each storage that an operator reads or makes. FSDP frees by resizing, so sizes are read anew each time."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()
        self.is_counting = False
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor then calls the operator again, on its local tensors.
        result = function(*args, **kwargs or {})
        has_grown = False
        for tensor in tree_leaves((args, result)):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                has_grown |= tensor.untyped_storage() not in self.storages
                self.storages.add(tensor.untyped_storage())
        if self.is_counting and has_grown:
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result
