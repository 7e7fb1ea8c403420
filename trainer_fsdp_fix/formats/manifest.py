"""`fsdp_safe.json`: what a checkpoint holds, in which files, with which checksums. See docs/format.md."""

import json
import os
import re
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import xxhash

from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, NewerFormatError
from trainer_fsdp_fix.formats.filenames import MANIFEST, state_folder
from trainer_fsdp_fix.formats.safetensors_file import DTYPE_NAMES, DTYPES
from trainer_fsdp_fix.formats.stored_tensor import Extent, StoredTensor, extents_cover
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.checksum import Digest, block_count

FORMAT = 2
# Over ten times the manifest of a 405B model on 1,024 ranks.
MAX_BYTES = 64 << 20

# What the file calls the fields of a `TensorKey`.
_KEY_FIELDS = ("owner", "name", "slot")
_MAX_DIMENSIONS = 64

T = TypeVar("T")


class Placement(Enum):
    """Which disks must hold a file. Further copies go to other disks until there are as many as `copies` asks for."""

    ALL = "all"
    """Every disk."""
    MAIN = "main"
    """The disk of rank 0."""
    ANY = "any"
    """Whichever disk it was written to."""


class FileRecord(NamedTuple):
    """A file's entry in the manifest. `hosts` had the file when it was saved; errors name them if it is missing."""

    digest: Digest
    placement: Placement
    hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Manifest:
    """The table of contents of one checkpoint.

    `created` is in seconds since 1970, and orders saves. `info` is plain data about the run, such as its step, backend
    and number of ranks. The keys of `files` are paths relative to the checkpoint's folder.
    """

    save_id: str
    created: float
    info: Mapping[str, Any]
    files: Mapping[str, FileRecord]
    tensors: Mapping[TensorKey, StoredTensor]
    format: int = FORMAT
    """The format that the tensors were written in. An amended manifest keeps it, so that old ones are repaired."""

    @property
    def size(self) -> int:
        """The total size of the files, in bytes."""
        return sum(record.digest.size for record in self.files.values())

    def files_of(self, item: str) -> set[str]:
        """Return the files that hold the tensors of one model or optimizer, and those in a model's state folder."""
        extents = (extent for key, tensor in self.tensors.items() if key.item == item for extent in tensor.extents)
        state_files = {path for path in self.files if path.startswith(state_folder(item))}
        return state_files | {path for extent in _one_for_each_file(extents) for path in extent.paths()}


def write(manifest: Manifest, folder: Path) -> None:
    """Write the manifest into `folder` atomically, and flush it to the disk."""
    temporary = folder / f".{MANIFEST}.new"
    files.write_file(temporary, encode(manifest))
    os.replace(temporary, folder / MANIFEST)
    files.sync(folder)


def read(folder: Path) -> Manifest | None:
    """Return the manifest of `folder`, or `None` if it has none.

    Raises `NewerFormatError` if a later release wrote it, and `DamagedCheckpointError` if it is unreadable or invalid.
    """
    path = folder / MANIFEST
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise DamagedCheckpointError("it is not a regular file")
        if status.st_size > MAX_BYTES:
            raise DamagedCheckpointError(f"it has {status.st_size} bytes, and no manifest has more than {MAX_BYTES}")
        return decode(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DamagedCheckpointError(f"{path} cannot be read: {error.strerror}") from error
    except CheckpointError as error:
        raise type(error)(f"{path} is refused: {error}") from None


def encode(manifest: Manifest) -> bytes:
    """Return the content of the manifest's file: JSON that includes its own checksum."""
    document = {
        "format": manifest.format,
        "save_id": manifest.save_id,
        "created": manifest.created,
        "info": manifest.info,
        "files": {
            path: {"size": digest.size, "xxh3": digest.checksums, "placement": placement.value, "hosts": hosts}
            for path, (digest, placement, hosts) in manifest.files.items()
        },
        "tensors": [
            {
                **dict(zip(_KEY_FIELDS, key, strict=True)),
                "dtype": DTYPE_NAMES[spec.dtype],
                "shape": spec.shape,
                "ranges": [_encode_extent(extent) for extent in extents],
            }
            for key, (spec, extents, _) in manifest.tensors.items()
        ],
    }
    return json.dumps({**document, "checksum": checksum(document)}).encode() + b"\n"


def _encode_extent(extent: Extent) -> list[int | str]:
    """Return what docs/format.md calls a range: `[start, length, repeat, first, file, entry]`."""
    first, ranks = extent.series
    return [first.start, first.numel, len(ranks), ranks.start, extent.file, extent.entry]


def checksum(document: dict[str, Any]) -> str:
    """Hash a parsed manifest. Spacing and the order of keys do not count, so the file may be pretty-printed."""
    return str(xxhash.xxh3_64_hexdigest(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()))


def decode(text: bytes) -> Manifest:
    """Parse and check a manifest. Raises nothing but `CheckpointError`, whatever the text."""
    try:
        document = _typed(json.loads(text), dict)
        version = _count(document["format"])
        if version > FORMAT:
            raise NewerFormatError(
                f"it is in format {version}, newer than this release's {FORMAT}. Upgrade trainer_fsdp_fix."
            )
        _require(version > 0, "there is no format 0")
        expected = document.pop("checksum")
        records = {_relative_path(path): _decode_file(entry) for path, entry in _typed(document["files"], dict).items()}
        tensors = dict(_decode_tensor(entry) for entry in _typed(document["tensors"], list))
        _require(len(tensors) == len(document["tensors"]), "a tensor is listed twice")
        _check_files_are_listed(tensors.values(), records)
        save_id = _typed(document["save_id"], str)
        _require(re.fullmatch("[0-9a-f]{16}", save_id), "its save id is not 16 hexadecimal digits")
        created, info = _typed(document["created"], float), _typed(document["info"], dict)
        _check_info(info)
        _require(checksum(document) == expected, "its content does not match its checksum")
    except KeyError as error:
        raise DamagedCheckpointError(f"it is malformed: {error} is missing or unknown") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedCheckpointError(f"it is malformed: {str(error)[:300]}") from None
    return Manifest(save_id, created, info, records, tensors, version)


def _check_files_are_listed(tensors: Iterable[StoredTensor], records: dict[str, FileRecord]) -> None:
    for extent in _one_for_each_file(extent for tensor in tensors for extent in tensor.extents):
        # Compare the counts first: a damaged range may claim billions of ranks.
        listed = len(extent.series.ranks) <= len(records) and all(path in records for path in extent.paths())
        _require(listed, f"{extent.file!r} is not among its files")


def _check_info(info: dict[str, Any]) -> None:
    _require(_count(info.get("ranks", 1)) > 0, "it was saved by no rank")
    for name in ("step", "global_batch", "domains"):
        _count(info.get(name, 0))
    for item in _typed(info.get("owners", []), list):
        _relative_path(item)  # The name of an item becomes part of a path.


def _one_for_each_file(extents: Iterable[Extent]) -> list[Extent]:
    """Return one extent for each distinct set of files, since thousands of tensors lie in the same ones."""
    return list({(extent.file, extent.series.ranks): extent for extent in extents}.values())


def _decode_file(entry: Any) -> FileRecord:
    size = _count(entry["size"])
    checksums = tuple(_typed(value, str) for value in _typed(entry["xxh3"], list))
    _require(len(checksums) == block_count(size), "a file has the wrong number of checksums")
    _require(entry["placement"] in [known.value for known in Placement], "a file has an unknown placement")
    hosts = tuple(_typed(host, str) for host in _typed(entry["hosts"], list))
    return FileRecord(Digest(size, checksums), Placement(entry["placement"]), hosts)


def _decode_tensor(entry: Any) -> tuple[TensorKey, StoredTensor]:
    key = TensorKey(*(_typed(entry[field], str) for field in _KEY_FIELDS))
    _require(len(_typed(entry["shape"], list)) <= _MAX_DIMENSIONS, f"{key} has too many dimensions")
    spec = TensorSpec(DTYPES[entry["dtype"]], tuple(_count(length) for length in entry["shape"]))
    extents = []
    for start, length, repeat, first_rank, file, name in _typed(entry["ranges"], list):
        _require(_count(length) and _count(repeat), f"{key} has an empty range")
        series = ShardSeries(Region.at(_count(start), length), range(_count(first_rank), first_rank + repeat))
        extents.append(Extent(series, _relative_path(file), _typed(name, str)))
    _require(extents_cover(extents, spec), f"the ranges of {key} do not cover it once")
    return key, StoredTensor(spec, tuple(extents))


def _relative_path(path: Any) -> str:
    """Return `path` after checking that it names something inside the checkpoint's folder."""
    parts = _typed(path, str).split("/")
    _require(all(part not in ("", ".", "..") and "\0" not in part for part in parts), f"{path!r} points outside it")
    os.fsencode(path)  # Raises if no file can have this name.
    return str(path)


def _count(value: Any) -> int:
    """Return `value` after checking that it is an integer from 0 to the largest `int64`."""
    _require(0 <= _typed(value, int) < 1 << 63, "a count is out of range")
    return int(value)


def _typed(value: Any, kind: type[T]) -> T:
    """Return `value` after checking its exact type, so that `true` does not pass for an integer."""
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
