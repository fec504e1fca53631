"""Work for a pool of threads that also gets done while Python is exiting."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def joined(count: int, start: Callable[[], None] | None = None) -> Iterator[Executor]:
    """A pool that does no work after its block, so the work may use the caller's memory.

    ThreadPoolExecutor itself does not wait for a thread whose start was interrupted by Ctrl-C.
    """
    threads: list[threading.Thread] = []

    def enlist() -> None:
        threads.append(threading.current_thread())
        if start:
            start()

    pool = ThreadPoolExecutor(count, initializer=enlist)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        for thread in threads:
            thread.join()


def begin(pool: Executor, work: Callable[..., T], *args: Any) -> Callable[[], T]:
    """A function to call once for the result. It does the work itself if the pool refuses it."""
    offering, is_taken = threading.Lock(), False

    def run() -> Any:
        """A pool that cannot start a thread refuses the work, but leaves it in its queue."""
        with offering:
            if not is_taken:
                return None
        return work(*args)

    with offering:
        try:
            future = pool.submit(run)
        except RuntimeError:
            return functools.partial(work, *args)
        is_taken = True
    return future.result
