"""Writes and parses safetensors headers, so that files can be written as a stream and read in parts.

The safetensors library needs all tensors in memory to write, and cannot read a region into an existing buffer.
"""

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorSpec
from trainer_fsdp_fix.storage.activity import working_on

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MAX_HEADER = 100_000_000  # The safetensors library's own limit.
_HEADER_LENGTH = struct.Struct("<Q")  # The first eight bytes of a file.


class TensorInFile(NamedTuple):
    """Where a tensor lies in a file. `offset` is its first byte. `strides` are given only if it is not row-major."""

    spec: TensorSpec
    offset: int
    strides: tuple[int, ...] | None = None
    value: torch.Tensor | None = None
    """The tensor itself, if it is a scalar in a file of `torch.save`, such as an optimizer's step count."""

    @property
    def span(self) -> int:
        """The number of stored elements from its first to its last, including any gaps between them."""
        if self.strides is None:
            return self.spec.numel
        return 1 + sum((length - 1) * stride for length, stride in zip(self.spec.shape, self.strides, strict=True))


def encode_header(specs: Mapping[str, TensorSpec]) -> bytes:
    """Return the header of a file in which the data of these tensors follows, in this order."""
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, spec in specs.items():
        data = Region.at(offset, spec.nbytes)
        table[name] = {"dtype": DTYPE_NAMES[spec.dtype], "shape": list(spec.shape), "data_offsets": list(data)}
        offset = data.stop
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # Aligns the data.
    return _HEADER_LENGTH.pack(len(text)) + text


def read_header(path: Path) -> dict[str, TensorInFile]:
    """Return where each tensor lies in a file. Raises `DamagedCheckpointError` if it is malformed or cut short."""
    size = path.stat().st_size
    try:
        with working_on("reading", path), path.open("rb") as file:
            (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
            if length > min(size, _MAX_HEADER):
                raise ValueError("its header is longer than the file")
            table = json.loads(file.read(length))
        table.pop("__metadata__", None)
        located, data_start = {}, _HEADER_LENGTH.size + length
        for name, entry in table.items():
            spec = TensorSpec(DTYPES[entry["dtype"]], tuple(entry["shape"]))
            data = Region(*entry["data_offsets"]).shift(data_start)
            if data.start < data_start or data.stop > size or data.numel != spec.nbytes:
                raise ValueError(f"{name} does not fit in it")
            located[name] = TensorInFile(spec, data.start)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, struct.error) as error:
        raise DamagedCheckpointError(f"{path} is not a whole safetensors file: {error}") from error
    return located
