"""Sorts the objects in a long sequence into tables of like ones, to store them as columns.

It goes a column at a time, so that Python's own loops do the work. It changes nothing, and gives up
on whatever is not plain data. A `Folding` makes nodes of the result.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .._file import atoms, names, paths
from .._file.columns.folding import Folding
from .._file.columns.rows import FIELDS, RECORDS
from .._file.columns.tables import Field, Numbers, Some, Table, numbers_of
from .._file.node import Node
from . import registry, secrets, trust
from .capabilities import InBulk
from .kind import Atom, Kind, Role, Unstorable, Value
from .leaf import Leaf, Trainable
from .site import HasAttributes

_DEEPEST = 8
_ROWS_FOR_A_TABLE = 8  # on average, at least
_SCALARS = (bool, int, float, complex, str)
_SHORT_TEXT = 6  # in bits of its length; longer texts are sorted by length, to spare padding


class NotTabular(Exception):
    """The sequence is better stored item by item."""


class Context(NamedTuple):
    """Where in a save a sequence is met."""

    stored: Mapping[int, Any]  # what has a node already, by its id
    unwanted: set[int]  # the ids of objects that keep it from having columns
    is_hidden: bool
    has_secrets: bool  # whether what looks like one would be left out


def fold(
    folding: Folding,
    node: Node,
    items: list[Any],
    path: str,
    context: Context,
    encode: Callable[[Any, str], Node],
) -> bool:
    """Whether `node` will have columns. `encode` makes the node of an object at a path."""
    sorter = _Sorter(folding, context)
    try:
        sorter.field(items, "0", lambda row: paths.join(path, str(row)))
    except (NotTabular, Unstorable):
        return False
    folding.add(node, sorter.fields, sorter.tables, sorter.cells)
    for field in sorter.fields:
        for some in field.loose:
            rows = some.rows.tolist()
            nodes = map(encode, some.objects, map(field.path_of, rows))
            field.nodes.update(zip(rows, nodes, strict=True))
    return True


class _Sorter:
    def __init__(self, folding: Folding, context: Context) -> None:
        self.tables: list[Table] = []
        self.fields: list[Field] = []
        self.cells: dict[int, int] = {}  # the number of each object that has an identity, by id
        self._next, self._open = folding.end(), list[Table]()
        self._unwanted, self._has_secrets = context.unwanted, context.has_secrets
        self._earlier, self._stored = folding.cells, [context.stored]
        if context.is_hidden:  # what has a path is referred to from there
            self._earlier, self._stored = {}, [context.stored, folding.cells]

    def field(self, objects: list[Any], name: str, path_of: Callable[[int], str]) -> Field:
        self.fields.append(field := Field(len(objects), path_of))
        for cls, some in Some.all(objects).by(list(map(type, objects))):
            if self._has_secrets and cls in secrets.TYPES and secrets.has_any(name, some.objects):
                raise NotTabular
            if cls in atoms.ENCODERS:
                self._atoms(field, cls, some)
            elif self._unwanted and not self._unwanted.isdisjoint(map(id, some.objects)):
                raise NotTabular
            else:
                self._others(field, cls, some)
        return field

    def _table(self, node: Node, count: int) -> Table:
        self.tables.append(table := Table(self._next, count, node))
        self._next += count
        if len(self.tables) * _ROWS_FOR_A_TABLE > self.fields[0].count:
            raise NotTabular
        return table

    def _atoms(self, field: Field, cls: type, some: Some) -> None:
        is_long = cls is str and max(map(len, some.objects)) >> _SHORT_TEXT
        sizes = [max(len(t).bit_length(), _SHORT_TEXT) for t in some.objects] if is_long else [0]
        for _, (rows, values) in some.by(sizes):
            node = atoms.pack(cls.__name__, values) if cls in _SCALARS else None
            if values[0] is None:
                node = atoms.dataset("none", "uint8", (len(rows), 0), b"")
            if node:
                field.runs.append((rows, self._table(node, len(rows)).numbers()))
            else:
                field.loose.append(Some(rows, values))

    def _others(self, field: Field, cls: Any, some: Some) -> None:
        kind, objects = registry.kind_of_class(cls), some.objects
        if not kind.is_container and set(map(kind.narrow, objects)) != {kind}:
            raise NotTabular
        if isinstance(kind, Atom) or kind.name == "numpy_scalar" or _are_small(kind, objects):
            field.loose.append(some)
        elif not _is_record(kind, objects[0]) or len(self._open) == _DEEPEST:
            raise NotTabular
        elif kind.sequence and max(map(len, objects)) >= atoms.SHORTEST_PACKED:
            is_plain = kind.class_of(objects[0]) is None
            for is_long, each in some.by([len(obj) >= atoms.SHORTEST_PACKED for obj in objects]):
                if is_long and is_plain and _holds_atoms(each.objects):
                    field.loose.append(each)
                else:
                    self._records(field, kind, each)
        else:
            self._records(field, kind, some)

    def _records(self, field: Field, kind: Kind, some: Some) -> None:
        # Python shares equal constants as it pleases, and that must not show in the file.
        has_identity = kind.mutable or not (kind.opaque or _holds_atoms(some.objects))
        new, again = self._first_met(field, some) if has_identity else (some, None)
        for attrs, extras, (rows, objects), columns in _split(kind, new) if new.objects else ():
            table = self._table(Node({**attrs, "rows": len(rows)}, extras), len(rows))
            table.objects, table.path_of = objects, _first_path(field, rows)
            field.runs.append((rows, table.numbers()))
            if has_identity:
                expected = len(self.cells) + len(objects)
                self.cells.update(zip(map(id, objects), itertools.count(table.first)))
                if len(self.cells) < expected:
                    raise NotTabular  # one of them is a cell by now, inside one of another form
            self._open.append(table)
            for name, values in columns:
                table.fields[name] = self.field(values, name, _below(table.path_of, name))
            self._open.pop()
        if again:
            found = [
                self.cells.get(each, self._earlier.get(each)) for each in map(id, again.objects)
            ]
            numbers = numbers_of(found)
            if any(table.has_any(numbers) for table in self._open):
                raise NotTabular  # a column cannot hold itself
            field.runs.append((again.rows, numbers))

    def _first_met(self, field: Field, some: Some) -> tuple[Some, Some | None]:
        """Those that become new cells, and those that are cells by then."""
        ids = set(map(id, some.objects))
        known = (self.cells, self._earlier, *self._stored)
        if len(ids) == len(some.objects) and all(each.keys().isdisjoint(ids) for each in known):
            return some, None
        verdicts = []
        for each in map(id, some.objects):
            is_new = each in ids and each not in self.cells and each not in self._earlier
            ids.discard(each)
            is_stored = any(each in stored for stored in self._stored)
            verdicts.append("stored" if is_stored else "new" if is_new else "again")
        found = dict(some.by(verdicts))
        field.loose += [found["stored"]] if "stored" in found else []
        return found.get("new", Some(some.rows[:0], [])), found.get("again")


def _first_path(field: Field, rows: Numbers) -> Callable[[int], str]:
    above = field.path_of
    return above if len(rows) == field.count else lambda row: above(int(rows[row]))


def _below(above: Callable[[int], str], name: str) -> Callable[[int], str]:
    return lambda row: f"{above(row)}/{name}"


def _holds_atoms(sequences: list[Any]) -> bool:
    items = itertools.chain.from_iterable(sequences)
    return all(map(atoms.ENCODERS.__contains__, map(type, items)))


def _are_small(kind: Kind, arrays: list[Any]) -> bool:
    """Whether they are small arrays that are mere data. Others are worth a path for any tool."""
    if not isinstance(kind, Leaf) or kind.class_of(arrays[0]):
        return False
    if isinstance(kind, Trainable) and any(map(kind.is_trained, arrays)):
        return False
    try:
        largest = max(map(operator.attrgetter("nbytes"), arrays))
    except (AttributeError, RuntimeError):  # a sparse tensor has no such number
        return False
    return largest <= atoms.LARGEST_INLINE and kind.share_of(arrays[0], "") is None


def _is_record(kind: Kind, obj: Any) -> bool:
    """Whether it is stored just as its items, whatever holds it."""
    if kind.is_container:
        return kind.name in RECORDS
    if isinstance(kind, HasAttributes):
        return kind.name in RECORDS and kind.is_transparent(obj) and not kind.stateful
    is_value = isinstance(kind, Value) and kind.opaque and not kind.is_shared
    return is_value and kind.role is Role.FREE and not hasattr(kind, "encode")


_Split = tuple[dict[str, Any], dict[str, Node], Some, Iterator[tuple[str, list[Any]]]]


def _split(kind: Kind, some: Some) -> Iterator[_Split]:
    """For those of each form: their attributes, their reserved children, they, and their fields."""
    first, extras = some.objects[0], {}
    attrs = {} if kind.name == "dict" else {"type": kind.name}
    if cls := kind.class_of(first):
        attrs["class"] = trust.full_name(cls)
    items = some.objects
    get: Any = operator.getitem
    if kind.sequence and (cls is None or (kind.base is tuple and not cls.__dictoffset__)):
        if fields := kind.split(first).extras.get("fields"):
            extras = {FIELDS: atoms.list_of_atoms(fields)}
        get = get if cls is None else tuple.__getitem__
    elif isinstance(kind, InBulk) and (plain := kind.items_of_all(items)):
        items = plain
    elif type(first) is not dict:
        every = list(map(kind.split, items))
        for parts in every:
            kind.validate(type(first), parts)
        if kind.sequence and all(each.extras == every[0].extras for each in every):
            fields = every[0].extras.pop("fields", None)
            extras = {FIELDS: atoms.list_of_atoms(fields)} if fields else {}
            every = [each._replace(extras=every[0].extras) for each in every]
        if any(each.extras for each in every):
            raise NotTabular
        items = [each.items for each in every]
    # Other keys may be equal without being the same, as 1 and True are.
    if not (
        kind.sequence or {str, int}.issuperset(map(type, itertools.chain.from_iterable(items)))
    ):
        raise NotTabular
    forms = list(map(len if kind.sequence else tuple, items))
    for (form, each), (_, own) in zip(
        some.by(forms), Some(some.rows, items).by(forms), strict=True
    ):
        keys = list(range(form) if kind.sequence else form)
        spelled: list[Any] = list(map(str if kind.sequence else names.name_of, keys))
        if None in spelled:
            raise NotTabular
        columns = (list(map(get, own.objects, itertools.repeat(key))) for key in keys)
        yield attrs, dict(extras), each, zip(spelled, columns, strict=True)
