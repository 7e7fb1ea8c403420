"""Moves byte ranges between ranks through a bounded window. It serves assembly, copies and loading alike.

Each rank lists what it wants, in order. The list is cut into rounds of one window each. In a round a rank posts its
receives before its sends, so no two ranks can wait for each other.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.sharding.region import Region

# Large enough to hide the cost of a message, small enough that a few windows are nothing beside a model.
WINDOW = 16 << 20
# Bounds the receives that are posted at once when the ranges are tiny.
_MESSAGES_PER_ROUND = 1024
# Any element type can be viewed at a multiple of this.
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


class _Slice(NamedTuple):
    request: int
    part: ReadRequest
    place: int


class TransferPlan:
    """Who sends what to whom, and in which round. Making one is a collective; it can be run any number of times.

    It may be run on another connection between the same ranks.
    """

    def __init__(self, ranks: Ranks, wants: Iterable[ReadRequest]) -> None:
        self._rounds = cut_into_rounds(wants)
        requests = defaultdict(list)
        for number, slices in enumerate(self._rounds):
            for tag, (_, part, _) in enumerate(slices):
                if part.source != ranks.rank:
                    requests[part.source].append((number, tag, part))
        self._sends: dict[int, list[tuple[int, int, ReadRequest]]] = defaultdict(list)
        for receiver, asked in ranks.exchange("route", requests).items():
            for number, tag, part in asked:
                self._sends[number].append((receiver, tag, part))

    def run(self, ranks: Ranks, read: Read, deliver: Deliver) -> None:
        """Deliver this rank's wants in order, and serve the others'.

        If `read` or `deliver` fails, the rank goes through the remaining rounds empty-handed before it raises,
        because a message that never comes would cost the others a timeout and the connection.
        """
        failures: list[Exception] = []

        def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
            if not failures:
                try:
                    return function(*arguments)
                except Exception as error:
                    failures.append(error)
            return None

        window = torch.empty(WINDOW, dtype=torch.uint8, device="cpu")
        ranks.barrier("transfer")
        for number in range(max(len(self._rounds), max(self._sends, default=-1) + 1)):
            slices = self._rounds[number] if number < len(self._rounds) else []
            arriving = [_receive(ranks, window, tag, planned) for tag, planned in enumerate(slices)]
            leaving = _send(ranks, self._sends.get(number, []), lambda part: attempt(read, *part[1:]))
            for planned, (data, work) in zip(slices, arriving, strict=True):
                if work is None:
                    data = attempt(read, *planned.part[1:])
                else:
                    _wait(ranks, [work])
                attempt(deliver, planned.request, planned.part.region, data)
            _wait(ranks, leaving)
        if failures:
            raise failures[0]


def _receive(ranks: Ranks, window: torch.Tensor, tag: int, planned: _Slice) -> tuple[torch.Tensor, Any]:
    data = window[Region.at(planned.place, planned.part.region.numel).slice]
    if planned.part.source == ranks.rank:
        return data, None
    with ranks.connection() as group:
        return data, group.recv([data], planned.part.source, tag)


def _send(
    ranks: Ranks, sends: list[tuple[int, int, ReadRequest]], read: Callable[[ReadRequest], torch.Tensor | None]
) -> list[Any]:
    works, pending = list[Any](), 0
    for receiver, tag, part in sends:
        if pending > 2 * WINDOW:  # Bytes read from a GPU or a file are a copy, held until they have left.
            _wait(ranks, works)
            works, pending = [], 0
        data = read(part)
        if data is None:
            data = torch.zeros(part.region.numel, dtype=torch.uint8, device="cpu")
        with ranks.connection() as group:
            works.append(group.send([data], receiver, tag))
        pending += len(data)
    return works


def _wait(ranks: Ranks, works: list[Any]) -> None:
    for work in works:
        with ranks.connection():
            work.wait()


def cut_into_rounds(wants: Iterable[ReadRequest]) -> list[list[_Slice]]:
    rounds: list[list[_Slice]] = []
    used = WINDOW
    for index, request in enumerate(wants):
        for chunk in request.region.chunks(WINDOW):
            if used + chunk.numel > WINDOW or len(rounds[-1]) == _MESSAGES_PER_ROUND:
                rounds.append([])
                used = 0
            rounds[-1].append(_Slice(index, request._replace(region=chunk), used))
            used += -(-chunk.numel // _ALIGNMENT) * _ALIGNMENT
    return rounds
