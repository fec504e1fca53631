"""Keeps Python's cycle collector out of the way while a large tree is built."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

_is_paused = False


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Thousands of new nodes would set off full collections, each slower than the whole job.

    As a decorator it ends after the function's own objects are gone, which spares one more.
    """
    global _is_paused
    if not gc.isenabled():  # by the user, or by a call that will enable it again
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        gc.enable()
        _is_paused = False


def _resume_in_child() -> None:
    """The thread that paused it does not exist there."""
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
