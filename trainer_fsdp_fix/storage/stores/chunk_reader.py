"""`ChunkReader`: gets the chunks of an upload in a thread of its own."""

from collections.abc import Iterator
from queue import SimpleQueue

from trainer_fsdp_fix.storage.threads import in_thread


class ChunkReader:
    """An iterator for obstore to upload from. `close` ends its thread.

    The chunks may come from a store themselves, and obstore cannot be called from an iterator that it is reading. One
    thread gets them all, so that malloc reuses their memory. A thread for each would need two thirds more memory.

    Attributes:
        error: What the chunks have raised. It is no failure of the store, and obstore loses it if the abort fails too.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.error: BaseException | None = None
        self._is_wanted: SimpleQueue[bool] = SimpleQueue()
        self._ready: SimpleQueue[bytes | None] = SimpleQueue()
        in_thread(lambda: self._read(chunks))

    def __iter__(self) -> "ChunkReader":
        return self

    def __next__(self) -> bytes:
        self._is_wanted.put(True)
        chunk = self._ready.get()
        if self.error:
            raise self.error
        if chunk is None:
            raise StopIteration
        return chunk

    def close(self) -> None:
        self._is_wanted.put(False)

    def _read(self, chunks: Iterator[bytes]) -> None:
        while self._is_wanted.get():
            try:
                self._ready.put(next(chunks, None))
            except BaseException as error:
                self.error = error
                self._ready.put(None)
