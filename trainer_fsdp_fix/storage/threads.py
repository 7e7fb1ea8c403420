"""Runs work in threads that the process does not wait for at its exit.

A `ThreadPoolExecutor` will not do for transfers. It takes no work once the script has ended, when an upload may still
have to be finished, and after Ctrl-C it keeps the process alive for as long as a store does not answer.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")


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
