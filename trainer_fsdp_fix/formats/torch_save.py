"""Reads what `torch.save` wrote without loading its tensors and without running its code.

Tensors come back as places in the file. Only the names on an allow-list are resolved; any other class or function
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
from trainer_fsdp_fix.sharding.shard import TensorSpec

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
_ZIP_HEADER = struct.Struct("<26xHH")


class Placeholder:
    """An object whose class is not on the allow-list. `state` is what it would have been given."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "Placeholder":
        made = super().__new__(cls)
        made.args = args
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """The items of a class that derives from `dict` are not needed."""

    def extend(self, items: Any) -> None:
        """Nor are those of one that derives from `list`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inert, (self.name, self.args, self.state)


class _Unresolved(type):
    """So that a class which is named as a value can be sent to another rank."""


def _inert(name: str, args: tuple[Any, ...] = (), state: Any = None) -> Placeholder:
    made = Placeholder(*args)
    made.name, made.state = name, state
    return made


class _Storage(NamedTuple):
    dtype: torch.dtype
    offset: int
    size: int


def read(path: Path, start: int = 0, length: int | None = None) -> Any:
    """The object in a file or in a part of one. Each tensor in it is `TensorInFile`."""
    try:
        with path.open("rb") as file:
            window = _Window(file, start, path.stat().st_size - start if length is None else length)
            return _read_zip(window) if window.read(2) == b"PK" else _read_legacy(window)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise DamagedCheckpointError(f"{path} is not a whole file of torch.save ({error!r:.200})") from error


def read_pickle(path: Path) -> Any:
    """A plain pickle, such as the `.metadata` of torch.distributed.checkpoint."""
    try:
        return _Unpickler(io.BytesIO(path.read_bytes()), None, None).load()
    except OSError:
        raise
    except Exception as error:
        raise DamagedCheckpointError(f"{path} is not a whole pickle ({error!r:.200})") from error


def _read_zip(window: "_Window") -> Any:
    archive: Any = zipfile.ZipFile(window)  # type: ignore[call-overload]
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def locate(key: str) -> tuple[int, int]:
        entry = entries[f"data/{key}"]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it has been compressed")
        window.seek(entry.header_offset)
        return entry.header_offset + _ZIP_HEADER.size + sum(
            _ZIP_HEADER.unpack(window.read(_ZIP_HEADER.size))
        ), entry.file_size

    return _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])), window, locate).load()


def _read_legacy(window: "_Window") -> Any:
    """Before torch 1.6: three small pickles, the object, the keys of its storages, and then those."""
    window.seek(0)
    stream = io.BufferedReader(window)
    for _ in range(3):
        _Unpickler(stream, None, None).load()
    begin, first_pass = stream.tell(), _Unpickler(stream, None, lambda _: (0, window.size))
    first_pass.load()
    keys, end, places = _Unpickler(stream, None, None).load(), stream.tell(), {}
    stream.seek(begin)
    text, position = stream.read(end - begin), end
    stream.detach()
    for key in keys:
        places[key] = (position + 8, first_pass.sizes[key])
        position += 8 + first_pass.sizes[key]
    if position > window.size:
        raise ValueError("it ends too early")
    return _Unpickler(io.BytesIO(text), window, places.__getitem__).load()


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, text: IO[bytes], window: "_Window | None", locate: Callable[[str], tuple[int, int]] | None
    ) -> None:
        super().__init__(text)
        self._window, self._locate = window, locate
        self.sizes: dict[str, int] = {}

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
            "torch._utils._rebuild_tensor_v2": lambda *args: self._tensor(*args[:4]),
            "torch._utils._rebuild_tensor_v3": lambda *args: self._tensor(args[0]._replace(dtype=args[6]), *args[1:4]),
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
        }
        return allowed.get(f"{module}.{name}") or _Unresolved(
            "Placeholder", (Placeholder,), {"name": f"{module}.{name}"}
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, dtype, key, _, count, *_ = saved
        assert self._locate
        self.sizes[key] = count * dtype.itemsize
        return _Storage(dtype, *self._locate(key))

    def _tensor(self, storage: _Storage, first: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        spec, size = TensorSpec(storage.dtype, tuple(shape)), storage.dtype.itemsize
        plain = torch.empty_strided(shape, strides, device="meta").is_contiguous()
        located = TensorInFile(spec, storage.offset + first * size, None if plain else tuple(strides))
        if spec.numel and (first < 0 or (first + located.span) * size > storage.size):
            raise ValueError("a tensor lies outside its storage")
        if self._window is None:
            return located
        if not shape:
            self._window.seek(located.offset)
            value = torch.frombuffer(bytearray(self._window.read(size)), dtype=spec.dtype).view(())
            located = located._replace(value=value.clone())
        return located._replace(offset=located.offset + self._window.start)


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self.start, self.size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self.start + self._position)
        data = self._file.read(max(0, min(len(buffer), self.size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


copyreg.pickle(_Unresolved, lambda kind: (_inert, (kind.name,)))  # type: ignore[arg-type,attr-defined,return-value]
