"""The snapshots' buffers between saves. A new one is slow to fill, and slower still to pin."""

from __future__ import annotations

from typing import Any

_SAVES_KEPT_FOR = 8


class IdleBuffers:
    """Each one that is kept was at least half filled by one of the last few saves.

    A small save never borrows a large buffer: a large save that came meanwhile would need a second.
    A save's thread calls `keep` without a lock, so every change is one operation on a dict.
    """

    def __init__(self) -> None:
        self._saves = 0
        self._idle: dict[int, tuple[Any, int]] = {}  # each with the count of saves when it was kept

    def take(self, size: int) -> Any:
        """A buffer for the next save. If there is none, those that a new one replaces are freed."""
        self._saves += 1
        # Of equal ones the latest comes first, so that a spare one grows old.
        idle = sorted(self._idle.copy().values(), key=lambda each: (len(each[0]), -each[1]))
        found = next((buffer for buffer, _ in idle if size <= len(buffer) <= 2 * size), None)
        for buffer, kept_at in idle:
            is_replaced = found is None and len(buffer) < size <= 2 * len(buffer)
            if buffer is not found and (is_replaced or self._saves - kept_at > _SAVES_KEPT_FOR):
                self._idle.pop(id(buffer), None)
        return self._idle.pop(id(found), (None,))[0]

    def keep(self, buffer: Any) -> None:
        self._idle[id(buffer)] = buffer, self._saves
