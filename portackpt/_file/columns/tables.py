"""The cells of a sequence that is being saved, sorted by their forms."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..node import Node

Numbers = np.ndarray[Any, np.dtype[np.int64]]


def numbers_of(values: Sequence[Any]) -> Numbers:
    return np.array(values, np.int64)


class Some(NamedTuple):
    """Some of a field's cells."""

    rows: Numbers
    objects: list[Any]

    @classmethod
    def all(cls, objects: list[Any]) -> Some:
        return cls(np.arange(len(objects)), objects)

    def by(self, keys: Sequence[Hashable]) -> Iterator[tuple[Any, Some]]:
        if keys.count(keys[0]) == len(keys):
            yield keys[0], self
            return
        groups = defaultdict(list)
        for at, key in enumerate(keys):
            groups[key].append(at)
        for key, found in groups.items():
            yield key, Some(self.rows[found], list(map(self.objects.__getitem__, found)))


@dataclasses.dataclass(eq=False)
class Field:
    """What all the rows of a table have under one name, or the items of the sequence."""

    count: int
    path_of: Callable[[int], str]
    runs: list[tuple[Numbers, Numbers]] = dataclasses.field(default_factory=list)  # rows, cells
    loose: list[Some] = dataclasses.field(default_factory=list)  # to be encoded one by one
    nodes: dict[int, Node] = dataclasses.field(default_factory=dict)  # what those became


@dataclasses.dataclass(eq=False)
class Table:
    """Cells of one form. All tables of a save number theirs in one count."""

    first: int
    count: int
    node: Node
    objects: Sequence[Any] = ()  # held, so that their ids stay their own
    path_of: Callable[[int], str] = str
    fields: dict[str, Field] = dataclasses.field(default_factory=dict)

    def numbers(self) -> Numbers:
        return np.arange(self.first, self.first + self.count)

    def has_any(self, numbers: Numbers) -> bool:
        return bool(((self.first <= numbers) & (numbers < self.first + self.count)).any())
