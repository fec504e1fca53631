"""The saves that are under way in the background.

Ctrl-C may stop the caller between any two lines. So one call puts a save in the queue, whoever
waits for it sees to it that it runs, and no caller takes a lock that a save's thread needs.
"""

from __future__ import annotations

import _thread
import atexit
import concurrent.futures
import contextlib
import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from .. import _core
from .._errors import UnsupportedError
from .buffers import IdleBuffers
from .streams import FileLike, is_url, name_of

# One being written and one waiting. More would only trade memory for a delay that still comes.
_MOST_SNAPSHOTS = 2
_SECONDS_BETWEEN_LOOKS = 0.05


class Save(concurrent.futures.Future[None]):
    """Knows whether anybody has asked how it ended."""

    def __init__(
        self, work: Callable[[], None], destination: object, has_base: bool, owner: object
    ) -> None:
        super().__init__()
        self.destination, self.has_base, self.owner = destination, has_base, owner
        self.is_over = self.was_examined = False
        self.failure: BaseException | None = None
        self._work, self._process = [work], os.getpid()
        self._gate = threading.Lock()
        self._gate.acquire()
        self.set_running_or_notify_cancel()
        self.add_done_callback(self._open_gate)  # the first, so the user's find it open

    @staticmethod
    def _open_gate(save: Any) -> None:
        save.is_over = True
        save._gate.release()

    def launch(self) -> None:
        """Of several threads, only the first finds the work. Python starts none while it exits."""
        if _is_exiting:
            self._run()
        else:
            # `start` waits on a Condition, which Ctrl-C can break. It reaches only the main thread.
            thread = threading.Thread(target=self._run, name="portackpt save", daemon=True)
            _thread.start_new_thread(thread.start, ())

    def _run(self) -> None:
        try:
            work = [self._work.pop()]
        except IndexError:
            return
        try:
            # It is freed before the save counts as over. It may hold the last reference to a
            # process group, and freeing that on this thread while Python exits would abort.
            work.pop()()
        except BaseException as error:
            self.failure = error
            if _is_worker():  # a pool may end it without any exit handler
                with contextlib.suppress(OSError, ValueError):
                    print(f"portackpt: saving in the background: {error}", file=sys.stderr)
            self.set_exception(error)
        else:
            self.set_result(None)

    def wait(self) -> None:
        """The gate wakes one waiter at once. The others look again soon."""
        while not self.is_over:
            if not self._gate.acquire(timeout=_SECONDS_BETWEEN_LOOKS) and self._work:
                self.launch()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._process != os.getpid() and not self.is_over:
            raise UnsupportedError(
                "this background save was inherited through a fork, and only the parent process "
                "can tell whether it succeeded",
                "wait for it in the parent process",
            )
        if timeout is None:
            self.wait()
        error = super().exception(timeout)
        self.was_examined = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


def _is_worker() -> bool:
    processes = sys.modules.get("multiprocessing")
    return bool(processes and processes.parent_process())


def destination_of(f: FileLike) -> object:
    """Equal for the ways to name one file."""
    if not isinstance(f, (str, bytes, os.PathLike)) and not hasattr(f, "fs"):
        return id(f)
    path = name_of(f).removeprefix("file://")
    return path.rstrip("/") if is_url(path) else os.path.realpath(os.path.expanduser(path))


def _above(destination: object) -> object:
    return os.path.dirname(destination) if isinstance(destination, str) else destination


class _Queue:
    """Saves are written in the order in which they were started."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.buffers = IdleBuffers()
        self._saves: list[Save] = []  # those under way, and failures that nobody has seen

    def running(self) -> list[Save]:
        return [save for save in list(self._saves) if not save.is_over]

    def wait_for_room(self) -> None:
        for save in self.running()[::-1][_MOST_SNAPSHOTS - 1 :]:
            save.wait()

    def wait_for(self, f: FileLike, *, as_base: bool = False) -> None:
        """Waits for each save that could land on top of `f`, or may be about to refer to it.

        A base may also be deleted by a manager's save in its folder.
        """
        for save in self.running():
            place = destination_of(f)
            is_beside = _above(save.destination) == _above(place)
            is_related = save.has_base or (as_base and save.owner is not None)
            if save.destination == place or (is_beside and is_related):
                save.wait()

    def running_in(self, folder: str, owner: object) -> list[Save]:
        """The owner's saves, and all others to its folder."""
        saves = self.running()
        return [
            s for s in saves if s.owner is owner or _above(s.destination) == destination_of(folder)
        ]

    def take_failure(self, owner: object = None) -> BaseException | None:
        """The oldest error that nobody has seen, of this owner's saves or else of any."""
        for save in list(self._saves):
            is_unseen = save.is_over and save.failure is not None and not save.was_examined
            if is_unseen and owner in (None, save.owner):
                save.was_examined = True
                return save.failure
        return None

    def put_back(self, failure: BaseException) -> None:
        """Counts it as unseen again."""
        for save in list(self._saves):
            if save.failure is failure:
                save.was_examined = False

    def start(
        self, write: Callable[[], None], f: FileLike, buffer: Any, has_base: bool, owner: object
    ) -> Save:
        """The caller holds `lock`."""
        earlier = self.running()

        def work() -> None:
            try:
                while earlier:
                    earlier.pop().wait()
                write()
            finally:
                self.buffers.keep(buffer)

        for old in list(self._saves):
            if old.is_over and (old.failure is None or old.was_examined):
                self._saves.remove(old)
        save = Save(work, destination_of(f), has_base, owner)
        self._saves.append(save)
        save.launch()
        if _has_reported:
            _report_failures()
        return save


queue = _Queue()
_is_exiting = _has_reported = False


def _forget_parents_saves() -> None:
    global queue, _is_exiting, _has_reported
    queue.buffers = IdleBuffers()  # a thread that the fork left behind may hold the old queue
    queue, _is_exiting, _has_reported = _Queue(), False, False


def _finish_saves() -> None:
    global _is_exiting
    _is_exiting = True
    while saves := queue.running():
        saves[0].wait()
    # A child of multiprocessing may end without running any exit handler.
    if _is_worker() and _report_failures():
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)


@atexit.register
def _report_failures() -> bool:
    """Tells whether a save is lost. The exit status then says so too."""
    global _has_reported
    _has_reported = True
    errors = list(iter(queue.take_failure, None))
    if is_lost := bool(errors or queue.running()):  # Ctrl-C has ended the wait for it
        _core.fail_at_exit()
    for error in errors:
        print(
            "portackpt: a background save failed, and the program never checked its result:",
            file=sys.stderr,
        )
        traceback.print_exception(error)
    return is_lost


# Python ends its thread pools before it joins other threads, and an upload needs one to resolve a
# name. These hooks run last to first, so the pools' own must be there already.
try:
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]
except RuntimeError:
    _is_exiting = _has_reported = True

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_saves)
