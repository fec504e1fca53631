"""Kills and Ctrl-C at a chosen line of portackpt."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import traceback

import portackpt

_PACKAGE = os.path.dirname(portackpt.__file__)


def tracer(action, number, parts=("",)):
    """A trace function that calls `action` before the line with this number, counting from 0.

    Only the lines count that run in these parts of the package.
    """
    counter, prefixes = itertools.count(), tuple(os.path.join(_PACKAGE, part) for part in parts)

    def trace(frame, event, argument):
        if event == "line" and next(counter) == number:
            action()
        return trace if frame.f_code.co_filename.startswith(prefixes) else None

    return trace


def _interrupt():
    raise KeyboardInterrupt


def interrupted(work, number, parts=("",)):
    """Whether `work` got as far as that line, where it then had a KeyboardInterrupt."""
    came = []
    sys.settrace(tracer(lambda: (came.append(True), _interrupt()), number, parts))
    try:
        with contextlib.suppress(KeyboardInterrupt):
            work()
    finally:
        sys.settrace(None)
    return bool(came)


def interrupted_anywhere(work, number):
    """The same where Python looks for signals: as any function begins, or one in C returns."""
    counter, came = itertools.count(), []

    def profile(frame, event, argument):
        is_ours = frame.f_code.co_filename == __file__
        if event in ("call", "c_return") and not is_ours and next(counter) == number:
            came.append(True)
            _interrupt()

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(profile)
            work()
        finally:
            sys.setprofile(None)
    return bool(came)


def killed(work, number, parts=("",)):
    """Runs `work` in a forked child. Whether any thread got to that line, and so killed it."""
    if (child := os.fork()) == 0:
        try:
            trace = tracer(lambda: os.kill(os.getpid(), signal.SIGKILL), number, parts)
            threading.settrace(trace)
            sys.settrace(trace)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), "a save failed"
    return status != 0
