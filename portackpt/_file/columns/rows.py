"""Sequences that are stored as columns (spec/columns.md), shown as the groups that they stand for.

The nodes of a row are made when it is first asked for, so code that knows nothing of columns is
right, and only as slow as it would be on stored rows.
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._errors import LimitError
from .. import paths
from ..grammar import GROUPS
from ..node import COLUMN, COLUMNS, TENSORS, Folded, Node, malformed
from ..share import Part

GATHER, INDEX, FIELDS = "gather", ".index", ".fields"
SEQUENCES = ("list", "tuple", "deque")
# The usual types of records. They hold their items, and compute nothing from them.
RECORDS = ("dict", "ordered_dict", "list", "tuple", "object", "namespace", "simple_namespace")
# Whatever looks for these among a file's nodes takes each for a single value.
NEVER_COLUMNS = ("reference", "callable", "unsupported")
_NEVER_RECORDS = GROUPS | {COLUMNS, "tensor_object", "tensor_subclass", "registered"}

_READ_AT_ONCE = 256 << 10
_CELLS_FOR_A_BYTE = 4
_FREE_SIZE, _SIZE_OF_A_PATH, _SIZE_FOR_A_NODE, _SIZE_FOR_A_CELL = 1 << 27, 64, 2048, 512

Raw = Callable[[Node, int, int], bytes]  # reads a dataset from a start, for a size


class Cell(Part):
    """One row of a dataset. It has its bytes, as if it were inline."""

    __slots__ = ("column",)

    column: Node


class Column:
    """A dataset, a record or a gather. `parts` are a record's fields, or a gather's sources."""

    def __init__(self, node: Node, of: Columns) -> None:
        self.node, self._raw, self._number = node, of.raw, of.number
        self.is_gather = node.children is not None and node.type == GATHER
        self.parts: dict[str, Column] = {}
        self.odd: dict[str, Node] = {}  # a gather's cells that are ordinary nodes, by row
        self.cells: dict[int, Node] = {}  # those that have been made
        self._index: array.array[int] | None = None
        self._span = 0, b""
        self.attrs = {n: value for n, value in node.attrs.items() if n not in ("rows", "batch")}
        self.rows = self._checked(of)

    def _checked(self, of: Columns) -> int:
        node = self.node
        if node.children is None:
            _require(bool(node.shape) and node.type not in NEVER_COLUMNS, "a dataset is no column")
            return node.shape[0]
        if self.is_gather:
            names = itertools.takewhile(node.get, map(".{}".format, itertools.count()))
            self.parts = {name: of.column(node.children[name]) for name in names}
            index, self.odd = node.get(INDEX) or node, dict(node.items())
            _require((index.dtype, len(index.shape)) == ("uint32", 1), "a gather has no index")
            _require(all(_is_row(name, index.shape[0]) for name in self.odd), "a name is no row")
            return index.shape[0]
        rows = node.attrs.get("rows")
        self.parts = {n: of.column(each) for n, each in node.children.items() if n != FIELDS}
        _require(node.type not in _NEVER_RECORDS, "a group of its type is no record")
        _require(not any(name[0] == "." for name in self.parts), "a field has a reserved name")
        _require(type(rows) is int and rows >= 0, "a record has no number of rows")
        _require(all(each.rows == rows for each in self.parts.values()), "a field has other rows")
        return int(node.attrs["rows"])

    @property
    def index(self) -> array.array[int]:
        """Of a gather: each row's place among the rows of all its sources."""
        if self._index is None:
            stored: Any = self.node.get(INDEX)
            index = array.array("I", self._raw(stored, 0, stored.nbytes))
            for name in self.odd:
                index[int(name)] = 0
            total = sum(each.rows for each in self.parts.values())
            if len(self.odd) < self.rows and max(index) >= total:
                raise malformed("a sequence of columns", "an index is past the end of its sources")
            self._index = index
        return self._index

    def cell(self, row: int) -> tuple[Node, Node | None]:
        """The node of a row, and its tensor record."""
        if not self.is_gather:
            if row not in self.cells:
                self.cells[row] = self._slice(row) if self.node.children is None else self._row(row)
            return self.cells[row], None
        if (name := str(row)) in self.odd:
            return self.odd[name], self.node.record(name)
        at = self.index[row]
        for source in self.parts.values():
            if at < source.rows:
                break
            at -= source.rows
        return source.cell(at)

    def _row(self, row: int) -> Node:
        children, records = dict(self.node.children or {}), {}
        for name, field in self.parts.items():
            children[name], record = field.cell(row)
            records.update({name: record} if record else {})
        return Node(self.attrs, children | ({TENSORS: Node({}, records)} if records else {}))

    def _slice(self, row: int) -> Node:
        node, (start, held) = self.node, self._span
        size = node.nbytes // self.rows
        if size and not start <= row * size < start + len(held):
            step = size * max(1, _READ_AT_ONCE // size)
            start = row * size // step * step
            _, held = self._span = start, self._raw(node, start, min(step, node.nbytes - start))
        raw = held[row * size - start : (row + 1) * size - start] if size else b""
        if node.dtype == "string" and len(node.shape) == 1:
            raw = raw.rstrip(b"\0") or b"\0"
        cell = Cell(self.attrs, None, node.dtype, node.shape[1:], len(raw), raw)
        cell.column = node
        self._number(cell, row)
        return cell


class Rows(Folded):
    """The children of a sequence that is stored as columns."""

    def __init__(self, stored: Node, column: Column) -> None:
        self.stored, self.column = stored, column
        self.reserved = {n: each for n, each in (stored.children or {}).items() if n != COLUMN}

    def __getitem__(self, name: str) -> Node:
        return self.column.cell(int(name))[0] if self._has(name) else self.reserved[name]

    def __contains__(self, name: object) -> bool:
        return self._has(str(name)) or name in self.reserved

    def _has(self, name: str) -> bool:
        return _is_row(name, self.column.rows)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(map(str, range(self.column.rows)), self.reserved)

    def __len__(self) -> int:
        return self.column.rows + len(self.reserved)

    def columns(self, path: str) -> dict[Column, str]:
        """Each of them, with a path that has a star in place of the row."""
        found, pending = dict[Column, str](), [(self.column, paths.join(path, "*"))]
        while pending:
            column, path = pending.pop()
            if column not in found:
                found[column] = path
                for name, part in reversed(column.parts.items()):
                    pending.append((part, path if column.is_gather else f"{path}/{name}"))
        return found

    def held(self) -> Iterator[Node]:
        for column in self.columns(""):
            yield from [column.node] if column.node.children is None else column.odd.values()


class Columns:
    """All those of one tree. `number` gives a new cell its id."""

    def __init__(self, raw: Raw, number: Callable[[Cell, int], None] = lambda *_: None) -> None:
        self.raw, self.number = raw, number
        self.rows: dict[Node, Rows] = {}
        self._columns: dict[Node, Column] = {}
        self._sizes: dict[Node | Column, tuple[int, int]] = {}
        self._credit = self._largest = 0

    def column(self, node: Node) -> Column:
        if node not in self._columns:
            self._columns[node] = Column(node, self)
        return self._columns[node]

    def add(self, node: Node, path: Callable[[], str]) -> None:
        try:
            top = node.get(COLUMN)
            _require(node.attrs.get("sequence") in SEQUENCES, "it is no kind of sequence")
            _require(top is not None and not any(node.items()), "it has items, or no column")
            assert top is not None
            _require(not (top.type == GATHER and top.get(TENSORS)), "a row has a tensor record")
            self.rows[node] = Rows(Node(node.attrs, node.children), self.column(top))
        except _Invalid as error:
            raise malformed(path(), str(error)) from None

    def check_limits(self, nodes: Iterable[Node], *, is_whole_file: bool = True) -> None:
        """What passes as a part of a file also passes together with other such parts."""
        columns = self._columns.values()
        cells = sum(c.rows * (1 + (0 if c.is_gather else len(c.parts))) for c in columns)
        cells += sum(rows.column.rows for rows in self.rows.values())
        datasets = {c.node.get(INDEX) or c.node for c in columns}
        self._credit = _FREE_SIZE * is_whole_file + _SIZE_FOR_A_CELL * sum(c.rows for c in columns)
        if cells <= _CELLS_FOR_A_BYTE * sum(each.nbytes for each in datasets):
            for node in nodes:
                self._credit += _SIZE_FOR_A_NODE
                if node.children:
                    self._credit += 16 * sum(map(len, node.children))
                    self._size(node)
            if self._largest <= self._credit:
                return
        raise LimitError(
            "its columns stand for far more than the file holds", "use another checkpoint"
        )

    def _size(self, node: Node) -> tuple[int, int]:
        """The number of its paths, and their size."""
        if not node.children:
            return 1, _SIZE_OF_A_PATH
        if node not in self._sizes:
            if rows := self.rows.get(node):
                count, size = _joined([(str(rows.column.rows), self._most(rows.column))])
                self._sizes[node] = count * rows.column.rows + 1, size * rows.column.rows
            else:
                self._sizes[node] = _joined((n, self._size(each)) for n, each in node.items())
            self._largest = max(self._largest, self._sizes[node][1])
        return self._sizes[node]

    def _most(self, column: Column) -> tuple[int, int]:
        """The same for a column's largest cell, at most."""
        if column not in self._sizes:
            parts = [(name, self._most(each)) for name, each in column.parts.items()]
            sizes = [(1, _SIZE_OF_A_PATH), *(each for _, each in parts)]
            sizes += map(self._size, column.odd.values())
            most = max(count for count, _ in sizes), max(size for _, size in sizes)
            self._sizes[column] = most if column.is_gather else _joined(parts)
        return self._sizes[column]

    def check_indexes(self) -> None:
        for column in self._columns.values():
            _ = column.is_gather and column.index

    def unfold(self) -> None:
        """From now on each sequence has its own type, and its rows as its children."""
        for node, rows in self.rows.items():
            attrs = {name: value for name, value in node.attrs.items() if name != "sequence"}
            children: Any = rows
            node.attrs, node.children = {**attrs, "type": node.attrs["sequence"]}, children


def sequences_in(nodes: Iterable[Node]) -> list[Node]:
    return [
        node for node in nodes if node.children is not None and node.attrs.get("type") == COLUMNS
    ]


def _joined(children: Iterable[tuple[str, tuple[int, int]]]) -> tuple[int, int]:
    count, size = 1, _SIZE_OF_A_PATH
    for name, (below, their_size) in children:
        count, size = count + below, size + their_size + below * (len(name) + 1)
    return count, size


def _is_row(name: str, rows: int) -> bool:
    return name.isdecimal() and len(name) < 20 and str(row := int(name)) == name and row < rows


class _Invalid(Exception):
    pass


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise _Invalid(problem)
