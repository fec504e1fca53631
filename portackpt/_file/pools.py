"""Work for a pool of threads that also gets done while Python is exiting."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

T = TypeVar("T")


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
