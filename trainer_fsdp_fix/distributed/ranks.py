"""Collectives in which a failure on one rank becomes the same error on all.

Every collective starts with the same handshake, a small all-gather that says who has failed. A rank that fails takes
part in exactly one more handshake, so the others learn of it at whichever collective they come to next.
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
from trainer_fsdp_fix.distributed.watchdog import DiskWatchdog
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.messages import listing

T = TypeVar("T")

_connected: weakref.WeakSet["Ranks"] = weakref.WeakSet()


class _Failure(NamedTuple):
    """What a rank that has failed tells the others."""

    class_name: str
    action: str
    cause: str
    host: str


class Ranks:
    """The ranks of a job, as seen from one of them. `Ranks()` is a process on its own.

    The connection is made at the first collective. Each collective takes a `label` that the ranks compare, so that
    ranks which have drifted into different calls fail instead of mixing up their data.

    Every rank must make the same calls, in the same order, of `together`, `barrier`, `broadcast`, `exchange` and the
    `gather` methods. Values travel as pickles. An instance must be used by one thread at a time.
    """

    def __init__(self, rank: int = 0, size: int = 1, store: dist.Store | None = None, timeout: float = 1800) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.host = socket.gethostname()
        self.interface: str | None = None
        """The network interface of this rank's connection, once it is made. `None` if gloo chose by itself."""
        self._store = store
        self._watchdog = DiskWatchdog(rank, store, timeout)
        weakref.finalize(self, self._watchdog.close)  # Also runs at exit.
        self._group: Any = None
        self._connections = self._collectives = 0
        self._session = ""
        self._lost_because: str | None = None
        self._action = "reach the other ranks"
        self._shared_error: BaseException | None = None

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def in_contact(self) -> bool:
        """Whether collectives still work. They never do again once a rank has died or has missed the timeout."""
        return self._lost_because is None

    @property
    def position(self) -> str:
        """A name for the last collective. It is the same on all ranks, and does not recur after a restart."""
        return f"{self._session}/{self._collectives}"

    @contextlib.contextmanager
    def together(self, action: str) -> Iterator[None]:
        """Run a block on all ranks. If it fails on any, all raise `could not <action>: <rank, host and cause>`."""
        outer_action, self._action = self._action, action
        try:
            with self._watchdog.watching():
                try:
                    yield
                except Exception as error:
                    if error is self._shared_error:
                        raise
                    failure = _Failure(type(error).__name__, action, _cause_of(error), self.host)
                    try:
                        self._handshake("failure", failure=failure)
                    except CheckpointError as shared:
                        raise shared from error
                self.barrier("end of block")
        finally:
            self._action = outer_action

    def barrier(self, label: str) -> None:
        """Wait until every rank has come here."""
        self._handshake(label)

    def gather(self, label: str, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        payload = _encode(value)
        return self._gather(payload, self._handshake(label, len(payload)))

    def gather_counts(self, label: str, count: int) -> list[int]:
        """Return every rank's integer. It is cheaper than `gather`, since the handshake carries the numbers."""
        return self._handshake(label, count)

    def broadcast(self, label: str, value: T, source: int = 0) -> T:
        """Return the value of rank `source`. The other ranks' values are ignored."""
        if self.size == 1:
            return value
        payload = _encode(value if self.rank == source else None)
        length = self._handshake(label, len(payload))[source]
        if self.rank != source:
            payload = torch.empty(length, dtype=torch.uint8, device="cpu")
        with self.connection() as group:
            group.broadcast(payload, source).wait()
        return value if self.rank == source else _decode(payload)

    def gather_distinct(self, label: str, value: T) -> dict[int, T]:
        """Return each distinct value once, keyed by the first rank that has it. Only those ranks send theirs."""
        digests = self.gather(label, xxhash.xxh3_128_digest(pickle.dumps(value)))
        first_with: dict[bytes, int] = {}
        for rank, digest in enumerate(digests):
            first_with.setdefault(digest, rank)
        firsts = list(first_with.values())
        if len(firsts) == 1:
            return {0: value}
        values = self.gather(label, value if self.rank in firsts else None)
        return {rank: values[rank] for rank in firsts}  # type: ignore[misc]

    def exchange(self, label: str, outgoing: Mapping[int, T]) -> dict[int, T]:
        """Send each value in `outgoing` to the rank that is its key. Returns the values received, by sender."""
        if self.size == 1:
            return dict(outgoing)
        nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
        parts = [_encode(outgoing[rank]) if rank in outgoing else nothing for rank in range(self.size)]
        sent_lengths = torch.tensor([len(part) for part in parts], device="cpu")
        received_lengths = torch.empty_like(sent_lengths)
        self._handshake(label)
        with self.connection() as group:
            group.alltoall_base(received_lengths, sent_lengths, [], []).wait()
            received = torch.empty(int(received_lengths.sum()), dtype=torch.uint8, device="cpu")
            group.alltoall_base(received, torch.cat(parts), received_lengths.tolist(), sent_lengths.tolist()).wait()
        by_sender = enumerate(received.split(received_lengths.tolist()))
        return {rank: _decode(part) for rank, part in by_sender if len(part)}

    @contextlib.contextmanager
    def connection(self) -> Iterator[Any]:
        """Yield the gloo group, connecting first if need be. A `RuntimeError` in the block counts as lost contact."""
        self._watchdog.is_waiting = True
        try:
            if self._lost_because is None:
                if self._group is None:
                    self._connect()
                yield self._group
                return
        except RuntimeError as error:
            self._group = None  # Closes the sockets, so ranks that wait for this one find out at once.
            self._lost_because = self._explain_lost_contact(error)
        finally:
            self._watchdog.is_waiting = False
        raise self._mark_shared(CheckpointError(f"could not {self._action}: {self._lost_because}"))

    def disconnect(self) -> None:
        """Close the sockets and wait for gloo's threads to end. If all ranks do, the next collective connects anew."""
        self._group = self._shared_error = None  # A traceback may hold the group too.

    def _explain_lost_contact(self, error: RuntimeError) -> str:
        """Say why a collective has failed with `error`, and what to do about it."""
        reason = (str(error).splitlines() or ["no reason given"])[0]
        if slow := self._watchdog.slow_ranks():
            return (
                f"{listing(slow, 3, '; ')} when the other ranks had waited {self.timeout:g} s. Look at that disk, or "
                f"raise `timeout` (--fsdp_safe_timeout). ({reason})"
            )
        return (
            f"rank {self.rank} on {self.host} lost contact with the other ranks, or they did not come within "
            f"{self.timeout:g} s. Every rank must call it: take the call out of any `if` that tests the rank. If it is "
            f"in none, look in the other ranks' logs for a crash. ({reason})"
        )

    def _connect(self) -> None:
        assert self._store is not None
        self._watchdog.forget_earlier_attempts()
        self._connections += 1
        store = dist.PrefixStore(str(self._connections), self._store)
        self._session = gloo.agree_on_session(store, self.rank, self.size, self.timeout)
        store = dist.PrefixStore(self._session, store)
        self._group, self.interface = gloo.connect(store, self.rank, self.size, self.timeout)
        _connected.add(self)

    def _handshake(self, label: str, length: int = 0, failure: _Failure | None = None) -> list[int]:
        """Wait for all ranks, raise if any has failed, and return the `length` of each."""
        if self.size == 1:
            if failure:
                raise self._mark_shared(_error_from([failure]))
            return [length]
        self._collectives += 1
        report = _encode(failure)
        mine = torch.tensor([zlib.crc32(label.encode()), length, len(report), failure is not None], device="cpu")
        labels, lengths, report_lengths, failed = torch.stack(self._all_gather(mine)).T.tolist()
        self._watchdog.passed_handshake(self.position)
        if any(failed):
            raise self._mark_shared(_error_from(self._gather(report, report_lengths)))
        if len(set(labels)) > 1:
            apart = listing(rank for rank, other in enumerate(labels) if other != labels[0])
            raise self._mark_shared(
                CheckpointError(
                    f"could not {self._action}: rank 0 and rank {apart} are in different calls. Every rank must call "
                    "it, in the same order: take the call out of any `if` that tests the rank."
                )
            )
        return list(lengths)

    def _gather(self, payload: torch.Tensor, lengths: list[int]) -> list[Any]:
        """All-gather and decode payloads whose lengths every rank knows."""
        padded = torch.nn.functional.pad(payload, (0, max(lengths) - len(payload)))
        return [_decode(part[:length]) for part, length in zip(self._all_gather(padded), lengths, strict=True)]

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        with self.connection() as group:
            group.allgather([parts], [tensor]).wait()
        return parts

    def _mark_shared(self, error: CheckpointError) -> CheckpointError:
        """Note that every rank raises `error`, so that no enclosing block tries to tell them again."""
        self._shared_error = error
        return error


@atexit.register
def _disconnect_all() -> None:
    """Close every connection before the interpreter shuts down.

    A gloo thread releases the tensors of a collective some time after it ends, and needs the GIL for that. If the
    interpreter has begun to shut down by then, the process aborts, and a finished job counts as failed.
    """
    for ranks in list(_connected):
        ranks.disconnect()


# A forked child has none of gloo's threads, so at its exit it would wait for ever for them to end.
os.register_at_fork(after_in_child=_connected.clear)


def _error_from(reports: list[_Failure | None]) -> CheckpointError:
    """Build the error that all ranks raise from their reports. It keeps the first failure's class if that is ours."""
    failures = {rank: report for rank, report in enumerate(reports) if report}
    first = next(iter(failures.values()))
    own_class = getattr(errors, first.class_name, None)
    all_agree = len(failures) == len(reports) and all(other.cause == first.cause for other in failures.values())
    if own_class and all_agree:
        return own_class(f"could not {first.action}: {first.cause}")
    causes = (f"rank {rank} on {failure.host}: {failure.cause}" for rank, failure in failures.items())
    return (own_class or CheckpointError)(f"could not {first.action}: {listing(causes, 3, '; ')}")


def _cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


def _encode(value: object) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(pickle.dumps(value)), dtype=np.uint8))


def _decode(payload: torch.Tensor) -> Any:
    return pickle.loads(payload.numpy().tobytes())
