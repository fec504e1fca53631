"""Work for a pool of threads that also gets done while Python is exiting."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

T = TypeVar("T")


def begin(pool: Executor, work: Callable[..., T], *args: Any) -> Callable[[], T]:
    """A function to call once for the result. It does the work itself if the pool refuses it."""
    try:
        return pool.submit(work, *args).result
    except RuntimeError:
        return functools.partial(work, *args)
