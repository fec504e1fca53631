"""Work that has to wait for other work."""

from __future__ import annotations

import enum
import functools
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

S = TypeVar("S", bound=int)


class MatchPhase(enum.IntEnum):
    """The stages of matching."""

    TREE = enum.auto()  # what the caller gave
    ATTRIBUTES = enum.auto()  # a path that the caller gave to the same object comes first
    HELD_ARRAYS = enum.auto()  # they may be views of arrays that are filled
    KEYS = enum.auto()  # a dict's keys may be those arrays
    OPTIMIZERS = enum.auto()  # each parameter has to have its paths
    LAST = enum.auto()
    CHECKS = enum.auto()  # they look at the whole plan


class Agenda(Generic[S]):
    """The earliest stage that has a task always goes next. A task may add others, at any stage."""

    def __init__(self) -> None:
        self._tasks: dict[S, deque[Callable[[], object]]] = {}

    def add(self, stage: S, task: Callable[..., object], *arguments: Any) -> None:
        self._tasks.setdefault(stage, deque()).append(functools.partial(task, *arguments))

    def drop(self, stage: S) -> bool:
        """Returns whether the stage had a task."""
        return bool(self._tasks.pop(stage, None))

    def run(self, until: S | None = None) -> None:
        while self._tasks and (until is None or min(self._tasks) <= until):
            stage = min(self._tasks)
            task = self._tasks[stage].popleft()
            if not self._tasks[stage]:
                del self._tasks[stage]
            task()
