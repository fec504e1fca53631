"""The saves that are under way in the background."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import importlib
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from .._errors import UnsupportedError
from .streams import FileLike, is_url, name_of

# One being written and one waiting. More would only trade memory for a delay that still comes.
_MOST_SNAPSHOTS = 2


class _Save(concurrent.futures.Future[None]):
    """Knows whether anybody has asked how it ended."""

    was_examined = False

    def __init__(self, destination: object) -> None:
        super().__init__()
        self.destination = destination
        self._process = os.getpid()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._process != os.getpid() and not self.done():
            raise UnsupportedError(
                "this background save was inherited through a fork, and only the parent learns "
                "how it ends; wait for it there"
            )
        error = super().exception(timeout)
        self.was_examined = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


def _destination(f: FileLike) -> object:
    """Equal for the ways to name one file."""
    if not isinstance(f, (str, bytes, os.PathLike)) and not hasattr(f, "fs"):
        return id(f)
    path = name_of(f).removeprefix("file://")
    return path if is_url(path) else os.path.realpath(os.path.expanduser(path))


class _Queue:
    """Saves are written in the order in which they were started."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.idle_buffer: Any = None
        self._saves: deque[_Save] = deque(maxlen=_MOST_SNAPSHOTS)
        self._failures: list[_Save] = []

    def wait_for_room(self) -> None:
        if len(self._saves) == _MOST_SNAPSHOTS:
            concurrent.futures.wait([self._saves[0]])

    def wait_for(self, f: FileLike) -> None:
        """Or an older save could land on top of the one that the caller is about to make."""
        if running := [save for save in list(self._saves) if not save.done()]:
            concurrent.futures.wait([s for s in running if s.destination == _destination(f)])

    def wait_for_all(self) -> None:
        concurrent.futures.wait(list(self._saves))

    def take_failure(self) -> BaseException | None:
        """The oldest error that nobody has seen."""
        while self._failures:
            save = self._failures.pop(0)
            if not save.was_examined:
                return save.exception()
        return None

    def start(self, write: Callable[[], None], f: FileLike, buffer: Any) -> _Save:
        save = _Save(_destination(f))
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


queue = _Queue()


def _forget_parents_saves() -> None:
    global queue
    queue = _Queue()


@atexit.register
def _report_failures() -> None:
    while error := queue.take_failure():
        print("portackpt: a background save failed, and nothing has checked:", file=sys.stderr)
        traceback.print_exception(error)


# Python ends its thread pools before it joins other threads, and an upload needs one to resolve a
# name. These hooks run last to first, so the pools' own must be there already.
with contextlib.suppress(RuntimeError):  # Python is exiting already
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(lambda: queue.wait_for_all())  # type: ignore[attr-defined]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_saves)
