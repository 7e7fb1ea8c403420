"""`fsdp_safe.json`: what a checkpoint holds, in which files, with which checksums. See docs/format.md."""

import contextlib
import dataclasses
import io
import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import xxhash

from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, NewerFormatError, UnreadableCheckpointError
from trainer_fsdp_fix.formats import tensor_table
from trainer_fsdp_fix.formats.filenames import MANIFEST, state_folder
from trainer_fsdp_fix.formats.json_values import count, identifier, optional_count, relative_path, require, typed
from trainer_fsdp_fix.formats.lineage import Lineage
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.activity import working_on
from trainer_fsdp_fix.storage.checksum import Digest, block_count
from trainer_fsdp_fix.storage.retry import retried

FORMAT = 2
# Over ten times the manifest of a 405B model on 1,024 ranks.
MAX_BYTES = 64 << 20
# Bounds the memory that parsing takes. A mark is an opening bracket, a colon or a comma. A tensor's entry has about 22,
# and each becomes up to a hundred bytes of Python objects.
MAX_MARKS = 6_000_000

_FORMAT_FIRST = re.compile(rb'\s*{\s*"format"\s*:\s*([0-9]{1,9})\b')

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
class Summary:
    """All of a manifest but its table of tensors. It is the file's first line, and can be read alone.

    `created` is in seconds since 1970, and is for people to read. `info` is plain data about the run, such as its step,
    backend and number of ranks. The keys of `files` are paths relative to the checkpoint's folder.
    """

    save_id: str
    created: float
    info: Mapping[str, Any]
    files: Mapping[str, FileRecord]
    _: KW_ONLY
    format: int = FORMAT
    """The format that the tensors were written in. Amending keeps it, so that a load still repairs an old format."""
    revision: int = 0
    """How many times the manifest has been amended."""
    lineage: Lineage | None = None
    finite: bool | None = None
    """Whether the weights and the optimizer's state are free of NaN and infinity. Format 1 does not say."""

    @property
    def size(self) -> int:
        """The total size of the files, in bytes."""
        return sum(record.digest.size for record in self.files.values())

    @property
    def version(self) -> tuple[int, float]:
        """Higher for the later of two manifests of one save. Format 1 counted amendments in `created`."""
        return self.revision, self.created


@dataclass(frozen=True)
class Manifest(Summary):
    """The table of contents of one checkpoint."""

    tensors: Mapping[TensorKey, StoredTensor]

    def files_of(self, item: str) -> set[str]:
        """Return the files that hold the tensors of one model or optimizer, and those in a model's state folder."""
        extents = (extent for key, tensor in self.tensors.items() if key.item == item for extent in tensor.extents)
        state_files = {path for path in self.files if path.startswith(state_folder(item))}
        return state_files | {path for extent in tensor_table.one_for_each_file(extents) for path in extent.paths()}


def write(manifest: Manifest, folder: Path) -> None:
    """Write the manifest into `folder` atomically, and flush it to the disk."""
    temporary = folder / f".{MANIFEST}.new"
    files.write_file(temporary, encode(manifest))
    os.replace(temporary, folder / MANIFEST)
    files.sync(folder)


def read(folder: Path) -> Manifest | None:
    """Return the manifest of `folder`, or `None` if it has none.

    Raises:
        NewerFormatError: If a later release wrote it.
        DamagedCheckpointError: If it is invalid.
        UnreadableCheckpointError: If every attempt to read it gave an error.
    """
    return _read(folder, lambda file: decode(file.read()))


def read_summary(folder: Path) -> Summary | None:
    """Return the summary of a folder's manifest without parsing its table of tensors. It raises as `read` does."""
    return _read(folder, _parse_summary)


def _read(folder: Path, parse: Callable[[BinaryIO], T]) -> T | None:
    path = folder / MANIFEST
    try:
        with working_on("reading", path):
            return _open_and_parse(path, parse)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UnreadableCheckpointError(f"{path} cannot be read ({error.strerror})") from error
    except CheckpointError as error:
        raise type(error)(f"{path} is refused: {error}") from None


@retried
def _open_and_parse(path: Path, parse: Callable[[BinaryIO], T]) -> T:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise DamagedCheckpointError("it is not a regular file")
    with path.open("rb") as file:
        if start := _FORMAT_FIRST.match(file.read(64)):  # A later format may have other limits.
            _refuse_newer(int(start[1]))
        refuse_oversized(status.st_size)
        file.seek(0)
        return parse(file)


def refuse_oversized(size: int) -> None:
    """Raise if a file of this many bytes cannot be a manifest."""
    if size > MAX_BYTES:
        raise DamagedCheckpointError(f"it has {size} bytes, and no manifest has more than {MAX_BYTES}")


def decode_summary(text: bytes) -> Summary:
    """Parse and check the summary of a manifest. It raises as `decode` does."""
    return _parse_summary(io.BytesIO(text))


def _parse_summary(file: BinaryIO) -> Summary:
    """Parse the first line. A manifest that is in format 1, was pretty-printed or is cut short is parsed whole."""
    line = file.readline()
    if line.endswith(b",\n"):
        file.seek(-2, os.SEEK_END)
        if file.read() == b"}\n":
            with contextlib.suppress(DamagedCheckpointError), _reporting_damage():
                document = _parse(line[:-2] + b"}")
                require(document.pop("summary_checksum") == checksum(document), "the checksum differs")
                return _decode_summary(document)
    file.seek(0)
    return Summary(**{name: value for name, value in vars(decode(file.read())).items() if name != "tensors"})


def encode(manifest: Manifest) -> bytes:
    """Return the content of the manifest's file: one JSON object, with the summary on its first line."""
    summary = {
        "format": manifest.format,
        "save_id": manifest.save_id,
        "created": manifest.created,
        "revision": manifest.revision,
        "lineage": dataclasses.asdict(manifest.lineage) if manifest.lineage else None,
        "finite": manifest.finite,
        "info": manifest.info,
        "files": {
            path: {"size": digest.size, "xxh3": digest.checksums, "placement": placement.value, "hosts": hosts}
            for path, (digest, placement, hosts) in manifest.files.items()
        },
    }
    summary["summary_checksum"] = checksum(summary)
    tensors = tensor_table.encode(manifest.tensors)
    rest = {"tensors": tensors, "checksum": checksum({**summary, "tensors": tensors})}
    text = f"{json.dumps(summary)[:-1]},\n{json.dumps(rest)[1:]}\n".encode()
    if len(text) > MAX_BYTES or _marks_in(text) > MAX_MARKS:
        raise CheckpointError(
            f"its {len(tensors)} tensors and {len(manifest.files)} files are too many for a manifest."
        )
    return text


def checksum(document: dict[str, Any]) -> str:
    """Hash a parsed manifest. Spacing and the order of keys do not count, so the file may be pretty-printed."""
    return str(xxhash.xxh3_64_hexdigest(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()))


def decode(text: bytes) -> Manifest:
    """Parse and check a manifest. Raises nothing but `CheckpointError`, whatever the text."""
    with _reporting_damage():
        document = _parse(text)
        summary = _decode_summary(document)
        tensors = tensor_table.decode(document["tensors"], summary.files)
        require(document.pop("checksum") == checksum(document), "its content does not match its checksum")
    return Manifest(**vars(summary), tensors=tensors)


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DamagedCheckpointError(f"it is malformed: {error} is missing or unknown") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedCheckpointError(f"it is malformed: {str(error)[:300]}") from None


def _parse(text: bytes) -> dict[str, Any]:
    require(_marks_in(text) <= MAX_MARKS, "it has more values than any manifest")
    return typed(json.loads(text), dict)


def _marks_in(text: bytes) -> int:
    return sum(text.count(mark) for mark in b"[{:,")


def _refuse_newer(version: int) -> None:
    if version > FORMAT:
        raise NewerFormatError(
            f"it is in format {version}, newer than this release's {FORMAT}. Upgrade trainer_fsdp_fix."
        )


def _decode_summary(document: dict[str, Any]) -> Summary:
    _refuse_newer(count(document["format"]))
    require(document["format"] > 0, "there is no format 0")
    _check_info(typed(document["info"], dict))
    lineage, finite = document.get("lineage"), document.get("finite")
    return Summary(
        identifier(document["save_id"]),
        typed(document["created"], float),
        document["info"],
        {relative_path(path): _decode_file(entry) for path, entry in typed(document["files"], dict).items()},
        format=document["format"],
        revision=count(document.get("revision", 0)),
        lineage=None if lineage is None else Lineage.decode(lineage),
        finite=None if finite is None else typed(finite, bool),
    )


def _check_info(info: dict[str, Any]) -> None:
    require(count(info.get("ranks", 1)) > 0, "it was saved by no rank")
    ranks_per_batch = count(info.get("ranks_per_batch", 1))
    require(ranks_per_batch and not info.get("ranks", 1) % ranks_per_batch, "ranks_per_batch does not divide its ranks")
    for name in ("step", "global_batch", "domains"):
        count(info.get(name, 0))
    retention = typed(info.get("retention", {}), dict)
    for name in ("limit", "keep_every", "keep_best", "keep_resumable", "remote_limit", "best"):
        optional_count(retention.get(name))
    typed(retention.get("metric") or "", str)
    for item in typed(info.get("owners", []), list):
        relative_path(item)  # The name of an item becomes part of a path.


def _decode_file(entry: Any) -> FileRecord:
    size = count(entry["size"])
    checksums = tuple(typed(value, str) for value in typed(entry["xxh3"], list))
    require(len(checksums) == block_count(size), "a file has the wrong number of checksums")
    require(entry["placement"] in [known.value for known in Placement], "a file has an unknown placement")
    hosts = tuple(typed(host, str) for host in typed(entry["hosts"], list))
    return FileRecord(Digest(size, checksums), Placement(entry["placement"]), hosts)
