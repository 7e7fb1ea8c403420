"""Reads what `torch.save` wrote without loading its tensors and without running its code.

Each tensor comes back as a `TensorInFile`. Only the names on an allow-list are resolved; any other class or function
becomes a `Placeholder` that records its arguments, so DeepSpeed's checkpoints can be read without DeepSpeed.
"""

import collections
import copyreg
import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorSpec
from trainer_fsdp_fix.storage.activity import working_on

_STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "UntypedStorage": torch.uint8,
}
# What precedes an entry of a zip archive. It ends with the lengths of the name and of the extra field, which follow it.
_ZIP_HEADER = struct.Struct("<26xHH")
# In the legacy format, the number of elements precedes each storage.
_LEGACY_COUNT_BYTES = 8


class Placeholder:
    """Stands in for an object whose class is not on the allow-list.

    `name` is the full name of that class, `args` are the arguments of its constructor, and `state` is what its
    `__setstate__` would have been given: usually the object's attributes.
    """

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "Placeholder":
        placeholder = super().__new__(cls)
        placeholder.args = args
        return placeholder

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Discard an item. Pickle calls this if the real class derives from `dict`."""

    def extend(self, items: Any) -> None:
        """Discard items. Pickle calls this if the real class derives from `list`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_placeholder, (self.name, self.args, self.state)


class _Unresolved(type):
    """The metaclass of the `Placeholder` subclass that is made for each unknown name.

    A file may hold a class itself as a value. Pickle cannot find these subclasses by name, so the metaclass has a
    reducer, at the end of this module, by which such a value can be sent to another rank.
    """


def _make_placeholder(name: str, args: tuple[Any, ...] = (), state: Any = None) -> Placeholder:
    placeholder = Placeholder(*args)
    placeholder.name, placeholder.state = name, state
    return placeholder


class _Storage(NamedTuple):
    """A storage's type, and which bytes of the window hold it."""

    dtype: torch.dtype
    data: Region


def read(path: Path, start: int = 0, length: int | None = None) -> Any:
    """Return the object that is saved in a file, or in the `length` bytes from `start` on."""
    try:
        with working_on("reading", path), path.open("rb") as file:
            window = _Window(file, start, path.stat().st_size - start if length is None else length)
            return _read_zip(window) if window.read(2) == b"PK" else _read_legacy(window)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise DamagedCheckpointError(f"{path} is not a whole file of torch.save ({error!r:.200})") from error


def read_pickle(path: Path) -> Any:
    """Return the object in a plain pickle, such as the `.metadata` of torch.distributed.checkpoint."""
    try:
        return _Unpickler(io.BytesIO(path.read_bytes())).load()
    except OSError:
        raise
    except Exception as error:
        raise DamagedCheckpointError(f"{path} is not a whole pickle ({error!r:.200})") from error


def _read_zip(window: "_Window") -> Any:
    """Read torch's present format: a zip archive with the pickle in `data.pkl`, and each storage in `data/<key>`."""
    archive: Any = zipfile.ZipFile(window)  # type: ignore[call-overload]
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def locate(key: str) -> Region:
        entry = entries[f"data/{key}"]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it has been compressed")
        window.seek(entry.header_offset)
        name_length, extra_length = _ZIP_HEADER.unpack(window.read(_ZIP_HEADER.size))
        return Region.at(entry.header_offset + _ZIP_HEADER.size + name_length + extra_length, entry.file_size)

    return _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])), window, locate).load()


def _read_legacy(window: "_Window") -> Any:
    """Read the format from before torch 1.6: three small pickles, the object, the storages' keys, and the storages.

    The object is unpickled twice, because the positions of the storages follow from their sizes, which only it has.
    """
    window.seek(0)
    stream = io.BufferedReader(window)
    for _ in range(3):
        _Unpickler(stream).load()
    object_start = stream.tell()
    first_pass = _Unpickler(stream, locate=lambda _: Region.whole(window.size))
    first_pass.load()
    keys = _Unpickler(stream).load()
    position = stream.tell()
    stream.seek(object_start)
    pickled = stream.read(position - object_start)
    stream.detach()
    storages = {}
    for key in keys:
        storages[key] = Region.at(position + _LEGACY_COUNT_BYTES, first_pass.storage_sizes[key])
        position = storages[key].stop
    if position > window.size:
        raise ValueError("it ends too early")
    return _Unpickler(io.BytesIO(pickled), window, storages.__getitem__).load()


class _Unpickler(pickle.Unpickler):
    """Resolves only the names on the allow-list, and turns tensors into `TensorInFile`.

    `locate` takes a storage's key, and returns which bytes of `window` hold it.
    """

    def __init__(
        self, pickled: IO[bytes], window: "_Window | None" = None, locate: Callable[[str], Region] | None = None
    ) -> None:
        super().__init__(pickled)
        self._window, self._locate = window, locate
        self.storage_sizes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.storage") and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        allowed = {
            "collections.OrderedDict": collections.OrderedDict,
            "builtins.set": set,
            "__builtin__.set": set,
            "torch.Size": tuple,
            "torch._utils._rebuild_tensor_v2": self._rebuild_tensor,
            "torch._utils._rebuild_tensor_v3": self._rebuild_typed_tensor,
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
        }
        full_name = f"{module}.{name}"
        return allowed.get(full_name) or _Unresolved("Placeholder", (Placeholder,), {"name": full_name})

    def persistent_load(self, saved: Any) -> _Storage:
        _tag, dtype, key, _device, numel, *_ = saved
        assert self._locate
        self.storage_sizes[key] = numel * dtype.itemsize
        return _Storage(dtype, self._locate(key))

    def _rebuild_typed_tensor(self, storage: _Storage, *args: Any) -> TensorInFile:
        """Locate a tensor of a newer type, such as float8. Its storage is untyped, and its type is an argument."""
        first, shape, strides, _requires_grad, _hooks, dtype, *_ = args
        return self._rebuild_tensor(storage._replace(dtype=dtype), first, shape, strides)

    def _rebuild_tensor(
        self, storage: _Storage, first: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
    ) -> TensorInFile:
        """Locate the tensor that begins at element `first` of a storage. A scalar's value is read as well."""
        spec, itemsize = TensorSpec(storage.dtype, tuple(shape)), storage.dtype.itemsize
        is_row_major = torch.empty_strided(shape, strides, device="meta").is_contiguous()
        located = TensorInFile(spec, storage.data.start + first * itemsize, None if is_row_major else tuple(strides))
        if spec.numel and not storage.data.contains(Region.at(located.offset, located.span * itemsize)):
            raise ValueError("a tensor lies outside its storage")
        if self._window is None:
            return located
        if not shape:
            self._window.seek(located.offset)
            value = torch.frombuffer(bytearray(self._window.read(itemsize)), dtype=spec.dtype).view(())
            located = located._replace(value=value.clone())
        return located._replace(offset=located.offset + self._window.start)


class _Window(io.RawIOBase):
    """Presents the `size` bytes of a file from `start` on as a read-only file of their own."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self.start, self.size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self.start + self._position)
        data = self._file.read(max(0, min(len(buffer), self.size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


copyreg.pickle(_Unresolved, lambda kind: (_make_placeholder, (kind.name,)))  # type: ignore[arg-type,attr-defined,return-value]
