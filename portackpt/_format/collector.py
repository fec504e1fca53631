"""Keeps Python's cycle collector out of the way while a large tree is built."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Thousands of new nodes would set off full collections, each slower than the whole job.

    As a decorator it ends after the function's own objects are gone, which spares one more.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
