"""Runs work in threads that the process does not wait for at its exit.

A `ThreadPoolExecutor` will not do for transfers. It takes no work once the script has ended, when an upload may still
have to be finished, and after Ctrl-C it keeps the process alive for as long as a store does not answer.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_thread(work: Callable[[], T]) -> futures.Future[T]:
    """Start `work` in a new daemon thread."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="fsdp_safe transfer", daemon=True).start()
    return future


def worked_ahead(items: Iterable[T], work: Callable[[T], R], at_once: int) -> Iterator[R]:
    """Yield the result of `work` for each item in order, while threads work on the next `at_once`."""
    running: deque[futures.Future[R]] = deque()
    for item in items:
        running.append(in_thread(functools.partial(work, item)))
        if len(running) > at_once:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def for_each(items: Iterable[T], work: Callable[[T], object], at_once: int) -> None:
    """Call `work` on several items at a time. After a failure, let the running calls end, begin no more, and raise."""
    waiting = deque(items)

    def take_items() -> None:
        while True:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException:
                waiting.clear()
                raise

    threads = [in_thread(take_items) for _ in range(min(at_once, len(waiting)))]
    try:
        futures.wait(threads)
    finally:  # After Ctrl-C too.
        waiting.clear()
    for thread in threads:
        thread.result()
