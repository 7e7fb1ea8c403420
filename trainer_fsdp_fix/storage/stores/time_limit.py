"""`TimeLimitedStore`: gives a folder the timeouts that a bucket has. A call to a hard NFS mount may never return."""

import time
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from typing import Any, TypeVar

from typing_extensions import override

from trainer_fsdp_fix.errors import RemoteError
from trainer_fsdp_fix.storage.stores.base import Store, StoredObject
from trainer_fsdp_fix.storage.threads import in_thread

T = TypeVar("T")


class TimeLimitedStore(Store):
    """Calls `store` in other threads, and raises `RemoteError` if a call makes no progress for `timeout` seconds.

    Such a call cannot be cancelled. All later ones are refused until it has returned, so that none overtakes it.
    """

    def __init__(self, store: Store, timeout: float) -> None:
        super().__init__(store.location)
        self._store, self._timeout = store, timeout
        self._overdue: list[futures.Future[Any]] = []

    @override
    def prepare(self) -> None:
        self._call(self._store.prepare)

    @override
    def is_protected(self, folder: str) -> bool:
        return self._call(lambda: self._store.is_protected(folder))

    @override
    def folders(self) -> set[str]:
        return self._call(self._store.folders)

    @override
    def objects(self, folder: str) -> dict[str, StoredObject]:
        return self._call(lambda: self._store.objects(folder))

    @override
    def stream(self, path: str, start: int, stop: int) -> Iterator[bytes]:
        chunks = self._store.stream(path, start, stop)
        while (chunk := self._call(lambda: next(chunks, None))) is not None:
            yield chunk

    @override
    def read(self, path: str) -> bytes:
        return self._call(lambda: self._store.read(path))

    @override
    def replace(self, path: str, data: bytes) -> None:
        self._call(lambda: self._store.replace(path, data))

    @override
    def create(self, path: str, chunks: Iterator[bytes], size: int) -> str | None:
        last_progress = time.monotonic()

        def timed() -> Iterator[bytes]:
            nonlocal last_progress
            for chunk in chunks:
                last_progress = time.monotonic()
                yield chunk
                self._require_answers()

        return self._call(lambda: self._store.create(path, timed(), size), lambda: last_progress)

    @override
    def create_exclusively(self, path: str, data: bytes) -> bool:
        return self._call(lambda: self._store.create_exclusively(path, data))

    @override
    def copy(self, source: str, target: str, size: int) -> str | None:
        return self._call(lambda: self._store.copy(source, target, size))

    @override
    def delete(self, paths: Collection[str]) -> None:
        self._call(lambda: self._store.delete(paths))

    def _call(self, work: Callable[[], T], last_progress: Callable[[], float] | None = None) -> T:
        self._require_answers()
        future, seconds = in_thread(work), self._timeout
        while futures.wait([future], seconds).not_done:
            seconds = last_progress() + self._timeout - time.monotonic() if last_progress else 0
            if seconds <= 0:
                self._overdue.append(future)
                self._require_answers()
        return future.result()

    def _require_answers(self) -> None:
        if not all(future.done() for future in self._overdue):
            raise RemoteError(f"{self.location} has not answered for {self._timeout:g} s. Check its filesystem.")
