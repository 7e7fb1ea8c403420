"""Small Python state on disk, read back without running code."""

import io
import pickle
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError

_REMEDY = "If you trust these classes, pass them to torch.serialization.add_safe_globals at the start of the script."
# NumPy arrays and numbers, and the functions that pickle names to rebuild them.
_PLAIN_DATA = [
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"},
]


def encode(value: object, what: str) -> bytes:
    """Serialise `value`, and refuse now what could not be read back at a resume."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UnsupportedSetupError(f"{what} cannot be pickled: {error}") from error
    buffer.seek(0)
    _refuse_unsafe(buffer, what)
    return buffer.getvalue()


def save(value: object, path: Path, what: str) -> None:
    """As `encode`, for state that is too large to copy in memory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)
    _refuse_unsafe(path, what)


def load(path: Path, *, mmap: bool = False) -> Any:
    try:
        with allowing(_PLAIN_DATA):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        _refuse_unsafe(path, str(path))
        raise CheckpointError(f"{path} cannot be read safely: {error}") from error


def allowing(classes: Iterable[Any]) -> AbstractContextManager[Any]:
    """Extend torch's allow-list for a block, and leave what the script has put on it."""
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([kind for kind in classes if kind not in allowed])


def _refuse_unsafe(source: Path | io.BytesIO, what: str) -> None:
    with allowing(_PLAIN_DATA):
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(source)
    if unsafe:
        names = ", ".join(sorted(unsafe))
        raise UnsupportedSetupError(f"{what} holds objects that cannot be read back safely: {names}. {_REMEDY}")
