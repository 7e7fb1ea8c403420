"""Writes the bytes that a transfer delivers straight to files, so that no rank has to hold a whole file."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.transfer import Read, TransferPlan
from trainer_fsdp_fix.storage.checksum import Digest
from trainer_fsdp_fix.storage.files import FileWriter

Consumer = Generator[None, torch.Tensor, None]
"""A generator that gets a transfer's next delivery of bytes from each `yield`, and returns when it has had enough."""


class IncomingFile(NamedTuple):
    """A file of `size` bytes, which `consume` writes from as many deliveries as it needs."""

    path: str
    size: int
    consume: Callable[[FileWriter], Consumer]
    offset: int | None = None
    """Where those bytes go, if they are a part of a file that exists."""


def receive_files(
    incoming: Sequence[IncomingFile], folder: Path, transfer: TransferPlan, read: Read, ranks: Ranks
) -> dict[str, Digest]:
    """Run a transfer whose deliveries to this rank are the content of `incoming`, in order. Every rank must call it.

    Returns the digests of the files, which are durable by then.
    """
    digests: dict[str, Digest] = {}
    sink = _write_each(incoming, folder, digests)
    try:
        next(sink)  # Runs up to the first `yield`.
        transfer.run(ranks, read, lambda _request, _region, data: sink.send(data))
    finally:
        sink.close()
    return digests


def pass_on(size: int, take: Callable[[torch.Tensor], object]) -> Consumer:
    """Pass the next `size` bytes to `take` as they arrive."""
    while size:
        data = yield
        take(data)
        size -= len(data)


def append(size: int, writer: FileWriter) -> Consumer:
    """Write the next `size` bytes as they arrive."""
    return pass_on(size, lambda data: writer.write(data.numpy().data))


def _write_each(incoming: Sequence[IncomingFile], folder: Path, digests: dict[str, Digest]) -> Consumer:
    for file in incoming:
        writer = FileWriter(folder / file.path, file.size, file.offset)
        try:
            yield from file.consume(writer)
            digests[file.path] = writer.finish()
        finally:
            writer.close()
    yield  # Otherwise the last `send` would raise StopIteration.
