"""How a run ends: the signals that ask it to, and the wait for its last save."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from ..._errors import warn
from ..._storage import pending


def wait_on_exit(wait: Callable[[], None], error: BaseException | None) -> None:
    """A failed save must not hide the error that ends the run, nor a wish to stop a failed save."""
    try:
        wait()
    except Exception as failure:
        if not isinstance(error, Exception):  # a program may answer Ctrl-C with the status 0
            raise
        pending.queue.put_back(failure)  # the program may catch `error`, and end with the status 0
        warn(f"the last save failed too: {failure}")


class StopSignals:
    """The handler only sets a flag, since a signal may come in the middle of an optimizer step."""

    def __init__(self, signals: Iterable[int]) -> None:
        if not isinstance(signals, Iterable):
            raise TypeError(
                f"`stop_signals` takes a list such as [signal.SIGTERM], not {signals!r}"
            )
        self._signals = list(signals)
        self._earlier: dict[int, Any] = {}
        self._has_come = False
        self._process = os.getpid()

    def catch(self) -> None:
        if self._signals and threading.current_thread() is not threading.main_thread():
            raise ValueError(
                "only the main thread can catch `stop_signals`; create the manager in the main "
                "thread"
            )
        for number in self._signals:
            try:
                self._earlier.setdefault(number, signal.signal(number, self._handle))
            except (OSError, TypeError, ValueError) as error:
                self.release()
                raise ValueError(
                    f"`stop_signals` takes signals that can be caught, such as signal.SIGTERM, "
                    f"not {number!r}"
                ) from error

    def release(self) -> None:
        while self._earlier:
            number, handler = self._earlier.popitem()
            # None stands for a handler that was not set from Python, which cannot put it back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def reached_any_rank(self, collective: Any) -> bool:
        if sys.modules.get("torch"):  # or else there is no process group
            from ..._backends.torch.ranks import on_any_rank

            return on_any_rank(self._has_come, None if isinstance(collective, bool) else collective)
        return self._has_come

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() == self._process:
            self._has_come = True
        else:  # a forked child never reads the flag, and a pool ends its workers with SIGTERM
            self.release()
            signal.raise_signal(number)
