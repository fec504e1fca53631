"""Work that has to wait for other work."""

from __future__ import annotations

import enum
import functools
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

S = TypeVar("S", bound=int)


class MatchPhase(enum.IntEnum):
    """What is matched when."""

    TREE = enum.auto()  # what the caller gave
    ATTRIBUTES = enum.auto()  # a path that the caller gave to the same object comes first
    HELD_ARRAYS = enum.auto()  # they may be views of arrays that are filled
    KEYS = enum.auto()  # a dict's keys may be those arrays
    OPTIMIZERS = enum.auto()  # each parameter has to have its paths
    LAST = enum.auto()
    CHECKS = enum.auto()  # every array has its entry


class Agenda(Generic[S]):
    """The earliest phase that has a task always goes next. A task may add others, at any phase."""

    def __init__(self) -> None:
        self._tasks: dict[S, deque[Callable[[], object]]] = {}

    def add(self, phase: S, task: Callable[..., object], *arguments: Any) -> None:
        self._tasks.setdefault(phase, deque()).append(functools.partial(task, *arguments))

    def drop(self, phase: S) -> bool:
        """Returns whether the phase had a task."""
        return bool(self._tasks.pop(phase, None))

    def run(self, until: S | None = None) -> None:
        while self._tasks and (until is None or min(self._tasks) <= until):
            phase = min(self._tasks)
            task = self._tasks[phase].popleft()
            if not self._tasks[phase]:
                del self._tasks[phase]
            task()
