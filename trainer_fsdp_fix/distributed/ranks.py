"""Collectives in which a failure on one rank becomes the same error on all.

Every collective starts with the same small exchange, which says who has failed. A rank that fails takes part in exactly
one more of these, so it reaches the others at whichever collective they come to next.
"""

import atexit
import contextlib
import os
import pickle
import socket
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from trainer_fsdp_fix import errors
from trainer_fsdp_fix.distributed import gloo
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.messages import listing

T = TypeVar("T")

_connected: weakref.WeakSet["Ranks"] = weakref.WeakSet()


class _Failure(NamedTuple):
    kind: str
    action: str
    cause: str
    host: str


class Ranks:
    """The ranks of a job, as seen from one of them. `Ranks()` is a process on its own.

    The connection is made at the first collective. Each collective takes a `label` that the ranks compare, so that
    ranks which have drifted into different calls fail instead of mixing up their data.
    """

    def __init__(self, rank: int = 0, size: int = 1, store: dist.Store | None = None, timeout: float = 1800) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.host = socket.gethostname()
        self._store = store
        self._group: Any = None
        self._connections = self._collectives = 0
        self._session = ""
        self._lost: str | None = None
        self._action = "reach the other ranks"
        self._raised_by_all: BaseException | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def in_contact(self) -> bool:
        """False once a rank has died or stayed away. No collective works after that."""
        return self._lost is None

    @property
    def position(self) -> str:
        """Names the last collective. It is the same on all ranks, and differs from any before a restart of the job."""
        return f"{self._session}/{self._collectives}"

    @contextlib.contextmanager
    def together(self, action: str) -> Iterator[None]:
        """Run a block on all ranks. If it fails on any, all raise `could not <action>: <rank, host and cause>`."""
        outer, self._action = self._action, action
        try:
            try:
                yield
            except Exception as error:
                if error is self._raised_by_all:
                    raise
                failure = _Failure(type(error).__name__, action, _cause_of(error), self.host)
                try:
                    self._meet("failure", failure=failure)
                except CheckpointError as shared:
                    raise shared from error
            self.barrier("end of block")
        finally:
            self._action = outer

    def barrier(self, label: str) -> None:
        self._meet(label)

    def gather(self, label: str, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        payload = _encode(value)
        return self._gather(payload, self._meet(label, len(payload)))

    def gather_counts(self, label: str, count: int) -> list[int]:
        """As `gather`, for a whole number, in a single exchange."""
        return self._meet(label, count)

    def broadcast(self, label: str, value: T, source: int = 0) -> T:
        """The value of `source`, on every rank."""
        if self.size == 1:
            return value
        payload = _encode(value if self.rank == source else None)
        length = self._meet(label, len(payload))[source]
        if self.rank != source:
            payload = torch.empty(length, dtype=torch.uint8, device="cpu")
        with self.connection() as group:
            group.broadcast(payload, source).wait()
        return value if self.rank == source else _decode(payload)

    def gather_distinct(self, label: str, value: T) -> dict[int, T]:
        """Each distinct value once, under the first rank that has it. Cheap when most ranks have the same."""
        digests = self.gather(label, xxhash.xxh3_128_digest(pickle.dumps(value)))
        firsts = sorted({digest: rank for rank, digest in reversed(list(enumerate(digests)))}.values())
        if len(firsts) == 1:
            return {0: value}
        values = self.gather(label, value if self.rank in firsts else None)
        return {rank: values[rank] for rank in firsts}  # type: ignore[misc]

    def exchange(self, label: str, outgoing: Mapping[int, T]) -> dict[int, T]:
        """Send a value to each of some ranks. Returns what came, by sender."""
        if self.size == 1:
            return dict(outgoing)
        nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
        parts = [_encode(outgoing[rank]) if rank in outgoing else nothing for rank in range(self.size)]
        sent = torch.tensor([len(part) for part in parts], device="cpu")
        coming = torch.empty_like(sent)
        self._meet(label)
        with self.connection() as group:
            group.alltoall_base(coming, sent, [], []).wait()
            received = torch.empty(int(coming.sum()), dtype=torch.uint8, device="cpu")
            group.alltoall_base(received, torch.cat(parts), coming.tolist(), sent.tolist()).wait()
        return {rank: _decode(part) for rank, part in enumerate(received.split(coming.tolist())) if len(part)}

    @contextlib.contextmanager
    def connection(self) -> Iterator[Any]:
        """The gloo group. Any error inside the block counts as lost contact, which is final."""
        try:
            if self._lost is None:
                if self._group is None:
                    self._connect()
                yield self._group
                return
        except RuntimeError as error:
            self._lost = (str(error).splitlines() or ["no reason given"])[0]
            self._group = None  # Closes the sockets, so ranks that wait for this one find out at once.
        raise self._for_all(
            CheckpointError(
                f"could not {self._action}: rank {self.rank} on {self.host} lost contact with the other ranks, or they "
                f"did not come within {self.timeout:g} s. Every rank must call it: take the call out of any `if` that "
                f"tests the rank. If it is in none, look in the other ranks' logs for a crash. ({self._lost})"
            )
        )

    def disconnect(self) -> None:
        """Close the sockets and wait for gloo's threads to end. If all ranks do, the next collective connects anew."""
        self._group = self._raised_by_all = None  # A traceback may hold the group too.

    def _connect(self) -> None:
        assert self._store is not None
        self._connections += 1
        store = dist.PrefixStore(str(self._connections), self._store)
        self._session = gloo.agree_on_session(store, self.rank, self.size, self.timeout)
        self._group = gloo.connect(dist.PrefixStore(self._session, store), self.rank, self.size, self.timeout)
        _connected.add(self)

    def _meet(self, label: str, length: int = 0, failure: _Failure | None = None) -> list[int]:
        """Wait for all ranks, raise if any has failed, and return the `length` of each."""
        if self.size == 1:
            if failure:
                raise self._for_all(_describe([failure]))
            return [length]
        self._collectives += 1
        report = _encode(failure)
        mine = torch.tensor([zlib.crc32(label.encode()), length, len(report), failure is not None], device="cpu")
        labels, lengths, report_lengths, failed = torch.stack(self._all_gather(mine)).T.tolist()
        if any(failed):
            raise self._for_all(_describe(self._gather(report, report_lengths)))
        if len(set(labels)) > 1:
            apart = listing(rank for rank, other in enumerate(labels) if other != labels[0])
            raise self._for_all(
                CheckpointError(
                    f"could not {self._action}: rank 0 and rank {apart} are in different calls. Every rank must call "
                    "it, in the same order: take the call out of any `if` that tests the rank."
                )
            )
        return list(lengths)

    def _gather(self, payload: torch.Tensor, lengths: list[int]) -> list[Any]:
        padded = torch.nn.functional.pad(payload, (0, max(lengths) - len(payload)))
        return [_decode(part[:length]) for part, length in zip(self._all_gather(padded), lengths, strict=True)]

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        with self.connection() as group:
            group.allgather([parts], [tensor]).wait()
        return parts

    def _for_all(self, error: CheckpointError) -> CheckpointError:
        """Note that every rank raises `error`, so that no enclosing block tries to tell them again."""
        self._raised_by_all = error
        return error


@atexit.register
def _disconnect_all() -> None:
    """A gloo thread releases the tensors of a collective some time after it ends, and needs the GIL for that.

    If the interpreter has begun to shut down by then, the process aborts, and a finished job counts as failed.
    """
    for ranks in list(_connected):
        ranks.disconnect()


os.register_at_fork(after_in_child=_connected.clear)  # A child has none of the threads, and would wait for ever.


def _describe(reports: list[_Failure | None]) -> CheckpointError:
    failures = {rank: report for rank, report in enumerate(reports) if report}
    first = next(iter(failures.values()))
    kind = getattr(errors, first.kind, None)
    everywhere = len(failures) == len(reports) and all(other.cause == first.cause for other in failures.values())
    if kind and everywhere:
        return kind(f"could not {first.action}: {first.cause}")
    causes = (f"rank {rank} on {failure.host}: {failure.cause}" for rank, failure in failures.items())
    return (kind or CheckpointError)(f"could not {first.action}: {listing(causes, 3, '; ')}")


def _cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


def _encode(value: object) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(pickle.dumps(value)), dtype=np.uint8))


def _decode(payload: torch.Tensor) -> Any:
    return pickle.loads(payload.numpy().tobytes())
