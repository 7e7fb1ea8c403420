"""Saves Python state with `torch.save`, and loads it with `weights_only=True`, so that no code in a file is run."""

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
from trainer_fsdp_fix.storage.activity import working_on
from trainer_fsdp_fix.storage.retry import retried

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
    """Serialise `value`. Raises `UnsupportedSetupError` now, and not at a resume, if `load` could not read it back.

    `what` names the value in errors. It may hold instances of classes from the top-level packages in `packages`.
    """
    buffer = io.BytesIO()
    with pickling(what):
        torch.save(value, buffer)
    _allowed_classes(buffer, what, packages)
    return buffer.getvalue()


def check(value: object, what: str) -> None:
    """Raise what `encode` would raise, without copying any tensor."""
    buffer = io.BytesIO()
    with pickling(what):
        _TensorDroppingPickler(buffer).dump(value)
    encode(pickle.loads(buffer.getvalue()), what)


def save(value: object, path: Path, what: str, packages: Collection[str] = ()) -> None:
    """Serialise `value` like `encode`, but straight into a file, for state that is too large to copy in memory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with working_on("writing", path):
        with pickling(what):
            torch.save(value, path)
        _allowed_classes(path, what, packages)


@retried
def load(path: Path, packages: Collection[str] = (), device: torch.device | None = None) -> Any:
    """Read plain data, tensors, and instances of classes that the script has imported from `packages`.

    Tensors that were on a GPU go to `device`, if one is given. All others stay in host memory.
    """
    try:
        with working_on("reading", path):
            allowed = _allowed_classes(path, str(path), packages) if packages else _PLAIN_DATA
            with _allowing(allowed):
                return torch.load(path, map_location=_map_location(device), weights_only=True)
    except pickle.UnpicklingError as error:
        _allowed_classes(path, str(path), packages)  # Raises a better error if an unknown class is the cause.
        raise CheckpointError(f"{path} cannot be read safely: {error}") from error


def fingerprint(value: object, what: str) -> str:
    """Return a hash that is the same for equal values, in any process and on any device."""
    buffer = io.BytesIO()
    pickler = _TensorHashingPickler(buffer)
    pickler.fast = True  # Otherwise the bytes would depend on which equal values are the same object.
    with pickling(what):
        pickler.dump(value)
    return str(xxhash.xxh3_128_hexdigest(buffer.getvalue()))


class _TensorDroppingPickler(pickle.Pickler):
    """Pickles a plain tensor as 0."""

    def reducer_override(self, value: object) -> Any:
        return (int, ()) if type(value) in (torch.Tensor, torch.nn.Parameter) else NotImplemented


class _TensorHashingPickler(pickle.Pickler):
    """Pickles a plain tensor as its type, shape and hash, which leaves out its device and storage."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, torch.device):  # A tensor subclass pickles its device, whose index differs by rank.
            return value.type
        if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None
        if value.layout != torch.strided or value.is_quantized or value.is_meta:  # These have no plain bytes.
            return None
        data = as_bytes(value.detach().cpu()).numpy().data
        return str(value.dtype), tuple(value.shape), xxhash.xxh3_128_digest(data)


def _map_location(device: torch.device | None) -> Any:
    """Return the `map_location` that sends the tensors of every GPU to `device`: the writer may have had another."""
    if device is None or device.type == "cpu":
        return "cpu"
    gpus = [torch.device(device.type, index) for index in range(_MOST_GPUS)]
    # torch looks a device up as an object in some places, and as a string in others.
    return dict.fromkeys(gpus, device) | dict.fromkeys(map(str, gpus), str(device))


def _allowing(classes: Iterable[Any]) -> AbstractContextManager[Any]:
    """Extend torch's allow-list for a block. Entries that the script has made itself are still there afterwards."""
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([kind for kind in classes if kind not in allowed])


@contextlib.contextmanager
def pickling(what: str) -> Iterator[None]:
    """Turn a failure to pickle in the block into an `UnsupportedSetupError` that names `what`."""
    try:
        yield
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UnsupportedSetupError(f"{what} cannot be pickled: {error}") from error


def _allowed_classes(source: Path | io.BytesIO, what: str, packages: Collection[str]) -> list[Any]:
    """Return what torch's allow-list needs for loading `source`: NumPy's types, and its classes from `packages`.

    Raises if `source` names anything else. Only modules that are imported already are looked at.
    """
    if isinstance(source, io.BytesIO):
        source.seek(0)
    allowed, unsafe = list[Any](_PLAIN_DATA), []
    with _allowing(allowed):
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
