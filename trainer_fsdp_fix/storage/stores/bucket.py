"""`BucketStore`: a prefix in S3, Google Cloud Storage or Azure Blob Storage. obstore retries, and uploads in parts."""

import contextlib
import posixpath
from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from typing_extensions import override

from trainer_fsdp_fix.errors import RemoteError
from trainer_fsdp_fix.storage.stores.base import Store, StoredObject
from trainer_fsdp_fix.storage.threads import in_thread

# The seconds for one request and its retries. One that carries a part of a file may be sharing a slow link.
_SHORT_SECONDS, _LONG_SECONDS = 30.0, 300.0

_CHUNK = 4 << 20  # Of a download.
_PART = 16 << 20
_PARTS_AT_ONCE = 4
# S3's limits.
_MOST_PARTS, _LARGEST_COPY = 10_000, 5 << 30


class BucketStore(Store):
    """The objects under a URL. A process that was forked from one that had used a bucket cannot use any."""

    def __init__(self, location: str, timeout: float) -> None:
        super().__init__(location)
        scheme, _, bucket, *parts = location.split("/")
        self._prefix = "".join(f"{part}/" for part in parts)
        with self._reporting("connect to", ""):
            self._short = _connect(f"{scheme}//{bucket}", min(timeout, _SHORT_SECONDS))
            self._long = _connect(f"{scheme}//{bucket}", min(timeout, _LONG_SECONDS))

    @override
    def folders(self) -> set[str]:
        with self._reporting("list", ""):
            found = obstore.list_with_delimiter(self._short, self._prefix or None)
        return {prefix.removeprefix(self._prefix) for prefix in found["common_prefixes"]}

    @override
    def objects(self, folder: str) -> dict[str, StoredObject]:
        prefix = f"{self._prefix}{folder}/"
        with self._reporting("list", folder):
            found = obstore.list(self._short, prefix).collect()
        return {one["path"].removeprefix(prefix): StoredObject(one["size"], _tag(one)) for one in found}

    @override
    def stream(self, path: str, start: int, stop: int) -> Iterator[bytes]:
        if start < stop:
            with self._reporting("read", path):
                answer = obstore.get(self._long, self._prefix + path, options={"range": (start, stop)})
                yield from answer.stream(min_chunk_size=_CHUNK)

    @override
    def read(self, path: str) -> bytes:
        with self._reporting("read", path):
            return bytes(obstore.get(self._short, self._prefix + path).bytes())

    @override
    def replace(self, path: str, data: bytes) -> None:
        with self._reporting("write", path):
            obstore.put(self._short, self._prefix + path, data, use_multipart=False)

    @override
    def create(self, path: str, chunks: Iterator[bytes], size: int) -> str | None:
        if size <= _PART:
            return self._put_unless_present(path, b"".join(chunks))
        part = max(_PART, -(-size // _MOST_PARTS))
        with self._reporting("write", path):
            answer = obstore.put(
                self._long, self._prefix + path, _pulled(chunks), chunk_size=part, max_concurrency=_PARTS_AT_ONCE
            )
        return _tag(answer)

    @override
    def create_exclusively(self, path: str, data: bytes) -> bool:
        return self._put_unless_present(path, data) is not None

    @override
    def copy(self, source: str, target: str, size: int) -> str | None:
        if size > _LARGEST_COPY and self.location.startswith("s3:"):
            return None
        with self._reporting("copy", source):
            obstore.copy(self._long, self._prefix + source, self._prefix + target)
            return _tag(obstore.head(self._short, self._prefix + target))

    @override
    def delete(self, paths: Collection[str]) -> None:
        if not paths:
            return
        with self._reporting("delete", posixpath.commonpath(list(paths))):
            try:
                obstore.delete(self._short, [self._prefix + path for path in paths])
            except FileNotFoundError:  # GCS and Azure stop at an object that is absent.
                for path in paths:
                    with contextlib.suppress(FileNotFoundError):
                        obstore.delete(self._short, self._prefix + path)

    def _put_unless_present(self, path: str, data: bytes) -> str | None:
        with self._reporting("write", path), contextlib.suppress(AlreadyExistsError):
            return _tag(obstore.put(self._long, self._prefix + path, data, mode="create"))
        return None

    @contextlib.contextmanager
    def _reporting(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            if verb == "read" and isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
                raise FileNotFoundError(self.location_of(path)) from None
            cause = str(error).partition("\n\nDebug source")[0]
            raise RemoteError(f"cannot {verb} {self.location_of(path)}: {cause}") from None


def _connect(bucket_url: str, seconds: float) -> Any:
    patience = timedelta(seconds=seconds)
    return obstore.store.from_url(
        bucket_url, client_options={"timeout": patience, "allow_http": True}, retry_config={"retry_timeout": patience}
    )


def _pulled(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Get each chunk in another thread. obstore cannot be called from an iterator that it is reading."""
    while (chunk := in_thread(lambda: next(chunks, None)).result()) is not None:
        yield chunk


def _tag(answer: Any) -> str:
    return (answer["e_tag"] or "").strip('"')  # Azure quotes it in some answers only.
