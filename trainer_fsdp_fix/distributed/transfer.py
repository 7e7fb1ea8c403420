"""Moves bytes between ranks through a buffer of fixed size, the window. Saves, copies and loads all use it.

Each rank lists its read requests, in order. The list is cut into rounds of one window each. In a round a rank posts its
receives before its sends, so no two ranks can wait for each other.
"""

import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.sharding.region import Region

# Large enough to hide the cost of a message, small enough that a few windows are nothing beside a model.
WINDOW = 16 << 20
# Bounds the receives that are posted at once when the requests are tiny.
_MESSAGES_PER_ROUND = 1024
# Messages start at multiples of this in the window, so that their bytes can be viewed as any element type.
_ALIGNMENT = 16


class ReadRequest(NamedTuple):
    """Asks rank `source` for a region of the bytes of something that it knows as `ref`."""

    source: int
    ref: Any
    region: Region


Read = Callable[[Any, Region], torch.Tensor]
"""Takes a request's `ref` and a region of bytes, and returns those bytes in host memory."""

Deliver = Callable[[int, Region, torch.Tensor], None]
"""Takes the index of a request, a part of its region, and the bytes there, which are valid only during the call."""


class _Message(NamedTuple):
    """A part of a request that is small enough for one round."""

    request_index: int
    part: ReadRequest
    in_window: Region


class _Send(NamedTuple):
    """A message as its sender knows it. `tag` is its position in the receiver's round."""

    receiver: int
    round: int
    tag: int
    part: ReadRequest


class TransferPlan:
    """Who sends what to whom, and in which round. Every rank must make one, from its own requests.

    A plan can be run any number of times, also on another connection between the same ranks.
    """

    def __init__(self, ranks: Ranks, requests: Iterable[ReadRequest]) -> None:
        self._rounds = cut_into_rounds(requests)
        by_sender = defaultdict(list)
        for number, messages in enumerate(self._rounds):
            for tag, message in enumerate(messages):
                if message.part.source != ranks.rank:
                    by_sender[message.part.source].append(_Send(ranks.rank, number, tag, message.part))
        self._sends: dict[int, list[_Send]] = defaultdict(list)
        for sends in ranks.exchange("transfer plan", by_sender).values():
            for send in sends:
                self._sends[send.round].append(send)

    def run(self, ranks: Ranks, read: Read, deliver: Deliver) -> None:
        """Deliver this rank's requests in order, and serve those of the others. Every rank must call it.

        If `read` or `deliver` fails, the rank still goes through the remaining rounds before it raises, and sends
        zeros, because a message that never comes would cost the others a timeout and the connection. So call this
        inside `Ranks.together`, which tells the others that what they received is not to be used.
        """
        failures: list[Exception] = []

        def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
            """Call `function` unless something has failed. Returns `None` instead of raising."""
            if not failures:
                try:
                    return function(*arguments)
                except Exception as error:
                    failures.append(error)
            return None

        def read_part(part: ReadRequest) -> torch.Tensor | None:
            return attempt(read, part.ref, part.region)

        # Mapped, since malloc would keep a freed window but seldom reuse it, so the process would grow with each save.
        window = torch.frombuffer(mmap.mmap(-1, WINDOW, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        ranks.barrier("transfer")
        for number in range(max(len(self._rounds), max(self._sends, default=-1) + 1)):
            messages = self._rounds[number] if number < len(self._rounds) else []
            receiving = _post_receives(ranks, messages, window)
            sending = _post_sends(ranks, self._sends.get(number, []), read_part)
            for tag, message in enumerate(messages):
                if message.part.source == ranks.rank:
                    data = read_part(message.part)
                else:
                    _wait(ranks, [receiving[tag]])
                    data = window[message.in_window.slice]
                attempt(deliver, message.request_index, message.part.region, data)
            _wait(ranks, sending)
        if failures:
            raise failures[0]


def cut_into_rounds(requests: Iterable[ReadRequest]) -> list[list[_Message]]:
    """Cut requests into messages, and pack those, in order, into rounds that each fit the window."""
    rounds: list[list[_Message]] = []
    used = 0
    for index, request in enumerate(requests):
        for chunk in request.region.chunks(WINDOW):
            if not rounds or used + chunk.numel > WINDOW or len(rounds[-1]) == _MESSAGES_PER_ROUND:
                rounds.append([])
                used = 0
            rounds[-1].append(_Message(index, request._replace(region=chunk), Region.at(used, chunk.numel)))
            used += math.ceil(chunk.numel / _ALIGNMENT) * _ALIGNMENT
    return rounds


def _post_receives(ranks: Ranks, messages: list[_Message], window: torch.Tensor) -> dict[int, Any]:
    """Start to receive the messages that come from other ranks. Returns gloo's handle of each, by tag."""
    works = {}
    for tag, message in enumerate(messages):
        if message.part.source != ranks.rank:
            with ranks.connection() as group:
                works[tag] = group.recv([window[message.in_window.slice]], message.part.source, tag)
    return works


def _post_sends(ranks: Ranks, sends: list[_Send], read: Callable[[ReadRequest], torch.Tensor | None]) -> list[Any]:
    """Start to send one round's messages. Returns gloo's handles of those that may not have left yet."""
    works: list[Any] = []
    pending_bytes = 0
    for send in sends:
        if pending_bytes > 2 * WINDOW:  # Bytes read from a GPU or a file are a copy, held until they have left.
            _wait(ranks, works)
            works, pending_bytes = [], 0
        data = read(send.part)
        if data is None:
            data = torch.zeros(send.part.region.numel, dtype=torch.uint8, device="cpu")
        with ranks.connection() as group:
            works.append(group.send([data], send.receiver, send.tag))
        pending_bytes += len(data)
    return works


def _wait(ranks: Ranks, works: list[Any]) -> None:
    for work in works:
        with ranks.connection():
            work.wait()
