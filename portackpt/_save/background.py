"""`save_async`: a snapshot now, and the file from another thread."""

from __future__ import annotations

import atexit
import concurrent.futures
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .._errors import naming
from .._format import streams
from .._format.collector import collector_paused
from .._format.progress import Progress
from .api import encode, write_tree
from .snapshot import take_snapshot

# One being written and one waiting. More would only trade memory for a delay that still comes.
_MOST_SNAPSHOTS = 2


class _Save(concurrent.futures.Future[None]):
    """Knows whether anybody has asked how it ended."""

    was_examined = False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_examined = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


class _Queue:
    """Saves are written in the order in which they were started."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.idle_buffer: torch.Tensor | None = None
        self._saves: deque[_Save] = deque(maxlen=_MOST_SNAPSHOTS)
        self._failures: list[_Save] = []

    def wait_for_room(self) -> None:
        if len(self._saves) == _MOST_SNAPSHOTS:
            concurrent.futures.wait([self._saves[0]])

    def take_failure(self) -> BaseException | None:
        """The oldest error that nobody has seen."""
        while self._failures:
            save = self._failures.pop(0)
            if not save.was_examined:
                return save.exception()
        return None

    def start(self, write: Callable[[], None], buffer: torch.Tensor) -> _Save:
        save = _Save()
        save.set_running_or_notify_cancel()
        earlier = list(self._saves)

        def run() -> None:
            concurrent.futures.wait(earlier)
            try:
                write()
            except BaseException as error:
                self.idle_buffer = buffer
                self._failures.append(save)
                save.set_exception(error)
            else:
                self.idle_buffer = buffer
                save.set_result(None)

        # Python waits for a thread that is not a daemon, unless it is exiting already.
        if threading.main_thread().is_alive():
            threading.Thread(target=run, name="portackpt save", daemon=False).start()
        else:
            run()
        self._saves.append(save)
        return save


_queue = _Queue()


def _forget_parents_saves() -> None:
    global _queue
    _queue = _Queue()


@atexit.register
def _report_failures() -> None:
    while error := _queue.take_failure():
        print("portackpt: a background save failed, and nothing has checked:", file=sys.stderr)
        traceback.print_exception(error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_saves)


def save_async(
    obj: Any,
    f: streams.FileLike,
    *,
    metadata: Mapping[str, Any] | None = None,
    exclude: str | Iterable[str] = (),
    fsync: bool = True,
    progress: Progress = None,
) -> concurrent.futures.Future[None]:
    """Like `save`, but returns as soon as the tensors are copied; training can go on at once.

    The future's `result()` waits for the file and raises what went wrong. An error that nobody
    asked for is raised by the next `save_async`, or printed when the program exits. The program
    does not exit before the file is written. The copy's memory is kept for the next call.
    """
    queue, name = _queue, streams.name_of(f)
    if isinstance(f, (str, bytes, os.PathLike)) and "://" not in (path := os.fsdecode(f)):
        # The working directory may have changed by the time the file is opened.
        f = os.path.join(os.getcwd(), os.path.expanduser(path))
    with queue.lock:
        queue.wait_for_room()
        if failure := queue.take_failure():
            raise failure
        with naming(name), collector_paused():
            root = encode(obj, metadata, exclude)
            idle, queue.idle_buffer = [queue.idle_buffer], None
            buffer = take_snapshot(root, idle.pop())

        def write() -> None:
            with naming(name):
                write_tree(root, f, fsync, progress)

        return queue.start(write, buffer)
