"""Bounds on the work that a small file can cause when its values are made."""

from __future__ import annotations

import collections
import dataclasses
import functools
import types
from collections.abc import Collection, Iterable
from typing import Any

from .._core import MAX_DEPTH
from .._errors import LimitError
from . import paths
from .node import Node

MOST_VALUES = 1 << 16
MOST_COLLISIONS = 1 << 8
# References can nest values further than links can, and Python frees some types recursively, in C.
MOST_LEVELS = 10_000
_BYTES_IN_A_STEP = 64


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
    """For keys and members of sets, which Python hashes in C, however long that takes.

    A tuple that holds the one before it twice, sixty times over, is a few KB in a file.
    """

    def __init__(self) -> None:
        # Each entry holds its object, so that the id stays that object's own.
        self._sizes: dict[int, tuple[int, int, Any]] = {}

    def check(self, keys: Collection[Any], path: str) -> None:
        for key in keys:
            size, depth = self._measure(key, 0)
            if size > MOST_VALUES or depth > MAX_DEPTH:
                raise LimitError(
                    f"a dict key or set member in {paths.shown(paths.logical(path))} expands to "
                    f"more than {MOST_VALUES:,} values or {MAX_DEPTH} levels",
                    "use a simpler key or member",
                )
        if len(keys) <= MOST_COLLISIONS:
            return
        if max(collections.Counter(map(_hash, keys)).values()) > MOST_COLLISIONS:
            raise LimitError(
                f"more than {MOST_COLLISIONS} keys or members of "
                f"{paths.shown(paths.logical(path))} have the same hash",
                "use a list",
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


class Budget:
    """The work that shared nodes cause, where the limit on paths does not see it.

    It allows as many steps as the format allows paths. What `save` writes stays far below that.
    """

    def __init__(self, node_count: int) -> None:
        self._left = 1_000_000 + 16 * node_count
        self._copied: set[Node] = set()
        self._flattened: set[Node] = set()
        self._entries: dict[Node, int] = {}

    def spend(self, steps: int, path: str) -> None:
        self._left -= steps
        if self._left < 0:
            raise LimitError(
                f"{paths.shown(paths.logical(path))} repeats shared parts of the file so often "
                "that it would expand to far more data than the file holds",
                "leave it out with `select`",
            )

    def copy(self, node: Node, path: str) -> None:
        """Something is made from the contents of `node`. The file has paid for doing so once."""
        if node in self._copied:
            items = len(node.children or ()) + (
                node.shape[0] if node.type == "list" and node.shape else 0
            )
            self.spend(items + node.nbytes // _BYTES_IN_A_STEP, path)
        self._copied.add(node)

    def flatten(self, module: Node, path: str) -> None:
        """A module that is reached by a reserved name or a reference becomes a state dict."""
        if module not in self._flattened:
            self._flattened.add(module)
            self.spend(self._count_entries(module), path)

    def _count_entries(self, module: Node) -> int:
        if module not in self._entries:
            self._entries[module] = 1 + sum(
                self._count_entries(child) if child.type == "module" else 1
                for _, child in module.items()
            )
        return self._entries[module]


class Nesting:
    """How deep each value that has been made is. The caller keeps the values alive."""

    def __init__(self) -> None:
        self._levels: dict[int, int] = {}

    def add(self, made: object, parts: Iterable[object], path: str) -> None:
        below = filter(None, map(self._levels.get, map(id, parts)))
        levels = self._levels[id(made)] = 1 + max(below, default=0)
        if levels > MOST_LEVELS:
            raise LimitError(
                f"{paths.shown(paths.logical(path))} is nested more than {MOST_LEVELS:,} levels "
                "deep through references",
                "flatten the tree",
            )
