"""Small Python state on disk, read back without running code."""

import contextlib
import io
import pickle
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.sharding.tensors import as_bytes

_REMEDY = "If you trust these classes, pass them to torch.serialization.add_safe_globals at the start of the script."
_MOST_GPUS = 64
# NumPy arrays and numbers, and the functions that pickle names to rebuild them.
_PLAIN_DATA = [
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"},
]


def encode(value: object, what: str, packages: Collection[str] = ()) -> bytes:
    """Serialise `value`, and refuse now what could not be read back at a resume.

    `what` names it in errors. It may hold instances of the classes in `packages`.
    """
    buffer = io.BytesIO()
    with _pickling(what):
        torch.save(value, buffer)
    _allowed_classes(buffer, what, packages)
    return buffer.getvalue()


def save(value: object, path: Path, what: str, packages: Collection[str] = ()) -> None:
    """As `encode`, for state that is too large to copy in memory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _pickling(what):
        torch.save(value, path)
    _allowed_classes(path, what, packages)


def load(path: Path, packages: Collection[str] = (), device: torch.device | None = None) -> Any:
    """Read plain data, tensors, and instances of classes that the script has imported from `packages`.

    Tensors that were on a GPU go to `device`, if one is given. All others stay in host memory.
    """
    place: Any = "cpu"
    if device is not None and device.type != "cpu":  # The rank may have had another GPU. torch looks up both spellings.
        gpus = [torch.device(device.type, index) for index in range(_MOST_GPUS)]
        place = dict.fromkeys(gpus, device) | dict.fromkeys(map(str, gpus), str(device))
    try:
        with allowing(_allowed_classes(path, str(path), packages) if packages else _PLAIN_DATA):
            return torch.load(path, map_location=place, weights_only=True)
    except pickle.UnpicklingError as error:
        _allowed_classes(path, str(path), packages)
        raise CheckpointError(f"{path} cannot be read safely: {error}") from error


def fingerprint(value: object, what: str) -> str:
    """A digest that is the same for equal values, in any process and on any device."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> object:
            if not isinstance(item, torch.Tensor) or type(item) not in (torch.Tensor, torch.nn.Parameter):
                return None
            return (
                str(item.dtype),
                tuple(item.shape),
                xxhash.xxh3_128_digest(as_bytes(item.detach().cpu()).numpy().data),
            )

    buffer = io.BytesIO()
    pickler = Pickler(buffer)
    pickler.fast = True  # Otherwise the bytes would depend on which equal values are the same object.
    with _pickling(what):
        pickler.dump(value)
    return str(xxhash.xxh3_128_hexdigest(buffer.getvalue()))


def allowing(classes: Iterable[Any]) -> AbstractContextManager[Any]:
    """Extend torch's allow-list for a block, and leave what the script has put on it."""
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([kind for kind in classes if kind not in allowed])


@contextlib.contextmanager
def _pickling(what: str) -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UnsupportedSetupError(f"{what} cannot be pickled: {error}") from error


def _allowed_classes(source: Path | io.BytesIO, what: str, packages: Collection[str]) -> list[Any]:
    """What to put on the allow-list for loading `source`. Raises if that would not be enough. Imports nothing."""
    if isinstance(source, io.BytesIO):
        source.seek(0)
    allowed, unsafe = list[Any](_PLAIN_DATA), []
    with allowing(allowed):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(source)
    for name in sorted(names):
        module, _, attribute = name.rpartition(".")
        kind = getattr(sys.modules.get(module), attribute, None) if module.partition(".")[0] in packages else None
        if isinstance(kind, type) and kind.__module__ == module:
            allowed.append(kind)
        else:
            unsafe.append(name)
    if unsafe:
        raise UnsupportedSetupError(
            f"{what} holds objects that cannot be read back safely: {', '.join(unsafe)}. {_REMEDY}"
        )
    return allowed
