"""Makes the objects of a sequence that is stored as columns, a column at a time."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from .._file import atoms, names
from .._file.columns.rows import FIELDS, Column
from .._file.entry import Entry
from . import registry
from .capabilities import InBulk
from .kind import Parts


class Unfolding:
    """For one decoder, whose survey has said which columns are made in bulk."""

    def __init__(self) -> None:
        self._made: dict[Column, list[Any]] = {}

    def values(self, decoder: Any, column: Column, path: str) -> list[Any]:
        if column not in self._made:
            survey, entry = decoder.survey, Entry(decoder.file, column.node, path)
            if not survey.in_bulk[column]:
                made, single = [None] * column.rows, column.cells
            else:
                make = self._gathered if column.is_gather else self._records
                made = (_cells if column.node.children is None else make)(decoder, column, entry)
                # Something else leads to these, and has to get the same objects.
                cells = column.cells.items()
                single = {r: n for r, n in cells if n in survey.groups or n in survey.arrays}
            for row, node in list(single.items()):
                made[row] = decoder.decode(Entry(decoder.file, node, path))
            self._made.setdefault(column, made)
        return self._made[column]

    def _gathered(self, decoder: Any, column: Column, entry: Entry) -> list[Any]:
        every: list[Any] = []
        for source in column.parts.values():
            every += self.values(decoder, source, entry.path)
        made = list(map((every or [None]).__getitem__, column.index))
        for name in column.odd:
            made[int(name)] = decoder.child(entry, name)
        return made

    def _records(self, decoder: Any, column: Column, entry: Entry) -> list[Any]:
        fields = [self.values(decoder, each, entry.path) for each in column.parts.values()]
        keys, node = list(map(names.key_of, column.parts)), column.node
        builder, cls = decoder.builder(registry.BY_NAME[node.type], entry)
        if cls is dict and not node.get(FIELDS):
            made = list(map(dict.copy, repeat(dict.fromkeys(keys), column.rows)))
            for key, values in zip(keys, fields, strict=True):
                deque(map(operator.setitem, made, repeat(key), values), maxlen=0)
            return made
        rows: Iterator[Any] = zip(*fields, strict=True) if fields else repeat((), column.rows)
        if cls in (list, tuple):
            return list(map(cls, rows))
        extras = {"fields": decoder.child(entry, FIELDS)} if node.get(FIELDS) else {}
        every = (Parts(dict(zip(keys, row, strict=True)), extras) for row in rows)
        made = list[Any]()
        for parts in every:
            made.append(decoder.assemble(builder, cls, builder.blank(cls), parts, entry))
            is_first = len(made) == 1 and type(made[0]) is cls and isinstance(builder, InBulk)
            if is_first and (others := builder.build_like(made[0], parts, rows)):
                return [*made, *others]
        return made


def _cells(decoder: Any, column: Column, entry: Entry) -> list[Any]:
    node = column.node
    if node.type == "none":
        return [None] * column.rows
    if node.is_dense_array:
        leaf = decoder.arrays.leaf_for(node, entry.path)
        del decoder.survey.arrays[node]  # its memory is freed, and it is not to be read again
        return leaf.rows_of(decoder.arrays.loaded.pop(node))  # type: ignore[no-any-return]
    if node.type == "numpy_scalar":
        return list(registry.named(node.type).decode(decoder, entry))  # type: ignore[union-attr]
    return atoms.unpack(node, decoder.raw(node))
