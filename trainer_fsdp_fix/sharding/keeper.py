"""`Keeper`: lets a caller copy small tensors, and detects changes to those that are too large to copy."""

import torch

# The most bytes that are copied under one keeper.
_COPY_LIMIT = 64 << 20
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Keeper:
    """Keeps a budget of bytes for copies, and checksums the tensors that exceed it, to detect a later change.

    The checksums are computed on the tensors' own devices, and nothing waits for them until `changed`.
    """

    def __init__(self) -> None:
        self._room = _COPY_LIMIT
        self._watched: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def reserve(self, name: str, tensor: torch.Tensor) -> bool:
        """Take a tensor's size from the budget and return true. If it does not fit, `watch` it and return false."""
        size = tensor.numel() * tensor.element_size()
        if size > self._room:
            self.watch(name, tensor)
            return False
        self._room -= size
        return True

    def watch(self, name: str, tensor: torch.Tensor) -> None:
        """Note the checksum of a tensor."""
        self._watched.append((name, tensor, _checksum(tensor)))

    def changed(self) -> str | None:
        """Return the name of a watched tensor whose values have changed, if there is one."""
        return next((name for name, tensor, old in self._watched if not torch.equal(_checksum(tensor), old)), None)


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Add up the bits as integers that wrap around. That is exact in any order, and needs no copy of the tensor."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    integer = _INTEGER_OF_SIZE[tensor.element_size()]
    return tensor.detach().view(integer).sum(dtype=integer)
