"""`BucketStore`: a prefix in S3, Google Cloud Storage or Azure Blob Storage. obstore retries, and uploads in parts."""

import contextlib
import posixpath
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import obstore
from typing_extensions import override

from trainer_fsdp_fix.storage.stores.base import Store, StoredObject
from trainer_fsdp_fix.storage.stores.chunk_reader import ChunkReader
from trainer_fsdp_fix.storage.stores.client import Client
from trainer_fsdp_fix.storage.stores.failures import Failure

_CHUNK = 4 << 20  # Of a download.
_PART = 16 << 20
_PARTS_AT_ONCE = 4
# S3's limits.
_MOST_PARTS, _LARGEST_COPY = 10_000, 5 << 30
# The answers of a store that cannot or may not copy. Sending the bytes may still work.
_NO_COPY = (400, 403, 405, 501)

T = TypeVar("T")


class BucketStore(Store):
    """The objects under a URL. A process that was forked from one that had used a bucket cannot use any."""

    def __init__(self, location: str, timeout: float) -> None:
        super().__init__(location)
        scheme, _, bucket, *parts = location.split("/")
        self._prefix = "".join(f"{part}/" for part in parts)
        self._client = Client(scheme.removesuffix(":"), bucket, timeout)
        self._short, self._long = self._client.short, self._client.long

    @override
    def folders(self) -> set[str]:
        found = self._request("list", "", lambda: obstore.list_with_delimiter(self._short, self._prefix or None))
        return {prefix.removeprefix(self._prefix) for prefix in found["common_prefixes"]}

    @override
    def objects(self, folder: str) -> dict[str, StoredObject]:
        prefix = f"{self._prefix}{folder}/"
        found = self._request("list", folder, lambda: obstore.list(self._short, prefix).collect())
        return {one["path"].removeprefix(prefix): StoredObject(one["size"], _tag(one)) for one in found}

    @override
    def stream(self, path: str, start: int, stop: int) -> Iterator[bytes]:
        if start >= stop:
            return
        key = self._prefix + path
        answer = self._client.attempt(lambda: obstore.get(self._long, key, options={"range": (start, stop)}))
        if isinstance(answer, Failure) and answer.status == 416:  # The object ends before `start`.
            return
        chunks = self._checked("read", path, answer).stream(min_chunk_size=_CHUNK)
        while (chunk := self._request("read", path, lambda: next(chunks, None))) is not None:
            yield chunk

    @override
    def read(self, path: str) -> bytes:
        return bytes(self._request("read", path, lambda: obstore.get(self._short, self._prefix + path).bytes()))

    @override
    def replace(self, path: str, data: bytes) -> None:
        self._request("write", path, lambda: obstore.put(self._short, self._prefix + path, data, use_multipart=False))

    @override
    def create(self, path: str, chunks: Iterator[bytes], size: int) -> str | None:
        if size <= _PART:
            return self._put_unless_present(path, b"".join(chunks))
        key, part = self._prefix + path, max(_PART, -(-size // _MOST_PARTS))
        with contextlib.closing(ChunkReader(chunks)) as reader:
            answer = self._client.attempt(
                lambda: obstore.put(self._long, key, reader, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)
            )
        if reader.error:
            raise reader.error
        return _tag(self._checked("write", path, answer))

    @override
    def create_exclusively(self, path: str, data: bytes) -> bool:
        return self._put_unless_present(path, data) is not None

    @override
    def copy(self, source: str, target: str, size: int) -> str | None:
        if size > _LARGEST_COPY and self.location.startswith("s3:"):
            return None
        answer = self._client.attempt(lambda: obstore.copy(self._long, self._prefix + source, self._prefix + target))
        if isinstance(answer, Failure) and (answer.is_absent or answer.status in _NO_COPY):
            return None
        self._checked("copy", source, answer)
        return _tag(self._request("read", target, lambda: obstore.head(self._short, self._prefix + target)))

    @override
    def delete(self, paths: Collection[str]) -> None:
        if not paths:
            return
        keys = [self._prefix + path for path in paths]
        answer = self._client.attempt(lambda: obstore.delete(self._short, keys))
        if isinstance(answer, Failure) and answer.status == 404:  # GCS and Azure stop at an object that is absent.
            for path in paths:
                self._delete_if_present(path)
        else:
            self._checked("delete", posixpath.commonpath(list(paths)), answer)

    def _delete_if_present(self, path: str) -> None:
        answer = self._client.attempt(lambda: obstore.delete(self._short, self._prefix + path))
        if isinstance(answer, Failure) and answer.status == 404 and answer.code is None:
            # Azure does not say whether the object or the container is missing. Its answer to a read does.
            reading = self._client.attempt(lambda: obstore.get(self._short, self._prefix + path))
            if isinstance(reading, Failure):
                answer = reading
        if not (isinstance(answer, Failure) and answer.is_absent):
            self._checked("delete", path, answer)

    def _put_unless_present(self, path: str, data: bytes) -> str | None:
        answer = self._client.attempt(lambda: obstore.put(self._long, self._prefix + path, data, mode="create"))
        if isinstance(answer, Failure) and answer.is_present:
            return None
        return _tag(self._checked("write", path, answer))

    def _request(self, verb: str, path: str, request: Callable[[], T]) -> T:
        return self._checked(verb, path, self._client.attempt(request))

    def _checked(self, verb: str, path: str, answer: T | Failure) -> T:
        if not isinstance(answer, Failure):
            return answer
        if verb == "read" and answer.is_absent:
            raise FileNotFoundError(self.location_of(path))
        raise self._client.error(verb, self.location_of(path).rstrip("/"), answer)


def _tag(answer: Any) -> str:
    return (answer["e_tag"] or "").strip('"')  # Azure quotes it in some answers only.
