"""Limits on keys and members of sets. Python hashes them in C, however long that takes."""

from __future__ import annotations

import collections
import dataclasses
import functools
import types
from collections.abc import Collection, Iterable
from typing import Any

from .._core import MAX_DEPTH
from .._errors import LimitError
from .._format import paths

MOST_VALUES = 1 << 16
MOST_COLLISIONS = 1 << 8


def _hashed_parts(value: Any) -> Iterable[Any] | None:
    if isinstance(value, (tuple, frozenset)):
        return value
    if isinstance(value, (slice, range)):
        return value.start, value.stop, value.step
    if isinstance(value, types.MethodType):
        return (value.__func__,)
    if _hashes_its_fields(type(value)):  # type: ignore[arg-type]
        fields = (field for field in dataclasses.fields(value) if field.compare)
        return [getattr(value, field.name, None) for field in fields]
    return None


@functools.lru_cache(maxsize=1024)
def _hashes_its_fields(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and cls.__hash__ not in (None, object.__hash__)


class KeyLimits:
    """A tuple that holds the one before it twice, sixty times over, is a few KB in a file."""

    def __init__(self) -> None:
        # Each entry holds its object, so that the id stays that object's own.
        self._sizes: dict[int, tuple[int, int, Any]] = {}

    def check(self, keys: Collection[Any], path: str) -> None:
        for key in keys:
            size, depth = self._measure(key, 0)
            if size > MOST_VALUES or depth > MAX_DEPTH:
                raise LimitError(
                    f"a key or a member of {paths.shown(paths.logical(path))} stands for more than "
                    f"{MOST_VALUES:,} values or {MAX_DEPTH} levels; use a simpler one"
                )
        if len(keys) <= MOST_COLLISIONS:
            return
        if max(collections.Counter(map(_hash, keys)).values()) > MOST_COLLISIONS:
            raise LimitError(
                f"more than {MOST_COLLISIONS} keys or members of "
                f"{paths.shown(paths.logical(path))} have the same hash; use a list"
            )

    def _measure(self, value: Any, above: int) -> tuple[int, int]:
        """How many values it stands for, counting repeats, and how many levels it has."""
        if isinstance(value, int):
            return 1 + value.bit_length() // 64, 0
        if type(value) is str:
            return 1, 0
        if known := self._sizes.get(id(value)):
            return known[:2]
        parts = _hashed_parts(value)
        if parts is None or above > MAX_DEPTH:
            return 1, 0
        size = depth = 0
        for part in parts:
            more, below = self._measure(part, above + 1)
            size, depth = size + more, max(depth, below)
            if size > MOST_VALUES or depth > MAX_DEPTH:
                break
        self._sizes[id(value)] = size + 1, depth + 1, value
        return size + 1, depth + 1


def _hash(key: Any) -> int:
    try:
        return hash(key)
    except TypeError:  # an object that was not trusted has become a dict
        return id(key)
