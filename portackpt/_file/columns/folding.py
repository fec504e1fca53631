"""Makes the nodes of the sequences that are saved as columns.

The columns are put together last, since a later part of the tree may turn out to hold one of the
rows, or one of their arrays. That one is then an ordinary node, which its column links to.
"""

from __future__ import annotations

import bisect
import ctypes
import operator
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._errors import LimitError
from .. import atoms
from ..comparing import contents
from ..node import COLUMN, COLUMNS, TENSORS, Node, nodes_under
from ..writer import InMemory
from .rows import GATHER, INDEX, NEVER_COLUMNS, Columns
from .tables import Field, Table

_FIRST = operator.attrgetter("first")


class Folding:
    """The sequences of one save."""

    def __init__(self) -> None:
        self.cells: dict[int, int] = {}  # the number of each record, by its id
        self._tables: list[Table] = []
        self._sequences: list[tuple[Node, list[Field]]] = []
        self._numbers: dict[Node, int] = {}  # of the loose nodes that have become cells
        self._owners: dict[Table, Node] = {}

    def add(
        self, node: Node, fields: list[Field], tables: list[Table], cells: dict[int, int]
    ) -> None:
        """`node` is the group of a sequence, and the first field has its items."""
        self._tables += tables
        self._owners |= dict.fromkeys(tables, node)
        fewer, self.cells = sorted((self.cells, cells), key=len)
        self.cells |= fewer
        self._sequences.append((node, fields))
        node.attrs = {"type": COLUMNS, "sequence": node.type}

    def end(self) -> int:
        """The number of the next cell."""
        return self._tables[-1].first + self._tables[-1].count if self._tables else 0

    def path_of(self, obj: Any) -> str:
        """Where a record that is among the `cells` was first met."""
        number = self.cells[id(obj)]
        table = self._tables[bisect.bisect(self._tables, number, key=_FIRST) - 1]
        return table.path_of(number - table.first)

    def finish(self, root: Node, stored: Mapping[int, Any], *, is_collective: bool) -> None:
        """`stored` has, by id, a tuple that starts with the node of each ordinary object."""
        loose = [n for _, fields in self._sequences for f in fields for n in f.nodes.values()]
        linked = set(nodes_under(root)) if loose else set()
        linked.update(node.data for node in loose if type(node.data) is Node)
        fewer, more = sorted((stored, self.cells), key=len)
        ordinary = {self.cells[each]: stored[each][0] for each in fewer if each in more}
        for node, fields in self._sequences:
            for field in fields:
                self._stack(field, linked, node)
        starts = np.array(list(map(_FIRST, self._tables)), np.int64)
        owned = defaultdict(list)
        for table, node in self._owners.items():
            owned[node].append(table)
        for node, fields in self._sequences:
            made = {field: self._column(field, node, starts, ordinary) for field in fields}
            own = owned[node]
            for table in (table for table in own if table.node.children is not None):
                named = {name: made[field] for name, field in table.fields.items()}
                table.node.children = named | (table.node.children or {})
            node.children = {COLUMN: made[fields[0]], **(node.children or {})}
            if is_collective:
                _keep_together([*(t.node for t in own), *(c.get(INDEX) for c in made.values())])
        self._check(root)

    def _stack(self, field: Field, linked: set[Node], owner: Node) -> None:
        """Makes tables of the loose nodes that are alike, and that nothing else needs as nodes."""
        forms: defaultdict[Any, dict[Node, None]] = defaultdict(dict)
        texts: dict[int, str | None] = {}  # of the attributes, by their id
        for node in field.nodes.values():
            if id(node.attrs) not in texts:
                is_plain = node.type not in NEVER_COLUMNS and not {"storage", "strides"} & {
                    *node.attrs
                }
                texts[id(node.attrs)] = repr(node.attrs) if is_plain else None
            is_held = type(node.data) in (bytes, InMemory) and node.nbytes and len(node.shape) < 31
            if (
                is_held
                and texts[id(node.attrs)]
                and node not in linked
                and node not in self._numbers
            ):
                forms[texts[id(node.attrs)], node.dtype, node.shape, node.nbytes][node] = None
        for alike in forms.values():
            self._tables.append(table := Table(self.end(), len(alike), _stacked(list(alike))))
            self._owners[table] = owner
            self._numbers.update(zip(alike, table.numbers().tolist(), strict=True))
        if rows := [row for row, node in field.nodes.items() if node in self._numbers]:
            numbers = [self._numbers[field.nodes.pop(row)] for row in rows]
            field.runs.append((np.array(rows), np.array(numbers)))

    def _column(self, field: Field, owner: Node, starts: Any, ordinary: dict[int, Node]) -> Node:
        numbers, odd = np.full(field.count, -1), field.nodes
        for rows, cells in field.runs:
            numbers[rows] = cells
        for row, number in enumerate(numbers.tolist() if ordinary else ()):
            if number in ordinary:
                odd[row], numbers[row] = ordinary[number], -1
        first = (
            self._tables[int(np.searchsorted(starts, numbers[0], "right")) - 1] if not odd else None
        )
        if first and self._owners[first] is owner and np.array_equal(numbers, first.numbers()):
            return first.node
        is_cell, index = numbers >= 0, np.zeros(field.count, "<u4")
        places = np.searchsorted(starts, numbers[is_cell], "right") - 1
        used, among = np.unique(places, return_inverse=True)
        sources = [self._tables[each] for each in used]
        offsets = np.cumsum([0, *(table.count for table in sources)])
        index[is_cell] = numbers[is_cell] - starts[places] + offsets[among]
        children = {INDEX: atoms.dataset("index", "uint32", index.shape, index.tobytes())}
        children |= {f".{number}": table.node for number, table in enumerate(sources)}
        records = {str(row): node for row, node in odd.items() if type(node.data) is Node}
        for row in sorted(odd):
            children[str(row)] = odd[row].data if str(row) in records else odd[row]
        return Node({"type": GATHER}, children | ({TENSORS: Node({}, records)} if records else {}))

    def _check(self, root: Node) -> None:
        """What a reader would take for a bomb, such as rows of nothing but None, is unfolded."""
        held: dict[Node, bytes] = {}

        def raw(node: Node, start: int, size: int) -> bytes:
            whole = held[node] if node in held else held.setdefault(node, contents(node))
            return whole[start : start + size]

        found = Columns(raw)
        for node, _ in self._sequences:
            found.add(node, str)
        try:
            found.check_limits(nodes_under(root), is_whole_file=False)
        except LimitError:
            found.unfold()
            for node, rows in found.rows.items():
                node.children = dict(rows)


def _stacked(nodes: list[Node]) -> Node:
    like = nodes[0]
    raw = b"".join(
        each.data if type(each.data) is bytes else ctypes.string_at(each.data.address, each.nbytes)
        for each in nodes
    )
    node = atoms.dataset("", like.dtype, (len(nodes), *like.shape), raw)
    node.attrs = like.attrs
    if like.is_dense or (like.is_dense_array and type(node.data) is not bytes):
        node.data = InMemory(np.frombuffer(raw, np.uint8).ctypes.data, raw)
    return node


def _keep_together(nodes: Sequence[Node | None]) -> None:
    """Ranks share a sequence's datasets all or none, since the limits count each dataset once."""
    datasets, digest = [node for node in nodes if node and node.children is None], 0
    for node in datasets:
        digest = zlib.crc32(contents(node), digest)
    for node in datasets:
        node.attrs = {**node.attrs, "batch": digest}
