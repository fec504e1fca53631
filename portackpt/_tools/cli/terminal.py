"""All that the command prints, and how it ends."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator

from ..._errors import DAMAGED_DATA, EDITED_DATA, UNSEALED, Error
from ..._printable import printable

OK = 0
FOUND = 1  # a difference, or damage
FAILED = 2
# What a shell reports for SIGINT, SIGPIPE and SIGTERM.
INTERRUPTED = 130
PIPE_CLOSED = 141
TERMINATED = 143

# In place of those that name the library's arguments.
_REMEDIES = {
    UNSEALED: (
        "read it with --foreign, or copy it into a portackpt checkpoint with `portackpt convert`"
    ),
    DAMAGED_DATA: "use another copy of the file",
    EDITED_DATA: "to accept an edit, copy the file with `portackpt convert --accept-edits`",
}


class _PipeClosed(BaseException):
    """Whoever read our output has enough. A back end's broken pipe is an error instead."""


def show(lines: Iterable[str]) -> None:
    """In batches, since an unbuffered stream makes a system call of each write."""
    lines = iter(lines)
    while batch := list(itertools.islice(lines, 512)):
        try:
            print("\n".join(map(printable, batch)), flush=True)
        except BrokenPipeError:
            raise _PipeClosed from None


def tell(message: str) -> None:
    """One line on stderr."""
    if sys.stderr is not None:
        line = " ".join(part.strip(" ") for part in message.split("\n"))
        with contextlib.suppress(OSError):
            print(f"portackpt: {printable(line)}", file=sys.stderr, flush=True)


def explain(error: Exception) -> str:
    """Back ends raise errors of their own classes, often with no more than a path in them."""
    if isinstance(error, Error):
        return str(Error(error.problem, _REMEDIES.get(error.code, error.remedy), file=error.file))
    if isinstance(error, OSError) and error.strerror:
        where = error.filename
        return f"{where}: {error.strerror}" if isinstance(where, str) else str(error.strerror)
    if isinstance(error, FileNotFoundError):
        return f"there is no such file ({error})"
    return f"{type(error).__name__}: {error}".removesuffix(": ")


@contextlib.contextmanager
def unwinding_if_terminated() -> Iterator[None]:
    """SIGTERM, which schedulers and `timeout` send, would leave large temporary files behind."""
    import signal
    import threading

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def guarded(work: Callable[[], int]) -> int:
    """The exit status of `work`, however it ends."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
            return work()
    except KeyboardInterrupt:
        tell("interrupted")
        return INTERRUPTED
    except _PipeClosed:
        return PIPE_CLOSED
    except Exception as error:
        tell(f"error: {explain(error)}")
        return FAILED
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Or Python would try it again as it exits, and print that failure too."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
