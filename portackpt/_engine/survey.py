"""Finds what decoding will need, so that it can be checked first and read in one go."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Mapping
from typing import Any

from .._file import atoms, paths
from .._file.columns.rows import FIELDS, RECORDS, Cell, Column, Rows
from .._file.entry import Entry
from .._file.file import File
from .._file.limits import Budget
from .._file.node import (
    ATTRIBUTES,
    INFO,
    MEMBER_LISTS,
    METADATA,
    OBJECT,
    PLAIN,
    POSITION,
    STATE,
    TENSORS,
    UNOWNED,
    VALUE,
    Node,
    is_folded,
)
from .._file.selection import Subset
from . import refusals, registry
from .kind import Kind, Role
from .leaf import Memory
from .options import Options

# Reserved children whose contents go into the object, rather than they themselves.
_COPIED = (
    *(ATTRIBUTES, INFO, OBJECT, PLAIN, STATE, UNOWNED, *MEMBER_LISTS),
    *(".fields", ".hooks", ".non_persistent"),
)
_READ_AT_EACH_LINK = ("reference", "callable", "device")


class Surveys(Kind):
    """A kind that checks a saved group before any data is read, and may refuse it."""

    def survey(self, survey: Survey, node: Node, path: str) -> Role:
        """Return the `Role` of the group's arrays. The kind may tell `survey` more about them."""
        raise NotImplementedError


def is_rebuilt(node: Node, rebuild: bool) -> bool:
    """For a node that shows a state dict: whether it becomes an object rather than that."""
    return rebuild and "class" in node.attrs and node.get(OBJECT) is not None


class Survey:
    def __init__(self, file: File, options: Options, *, by_column: bool = False) -> None:
        """With `by_column`, it may list a column in place of its cells."""
        self.file, self.options, self._by_column = file, options, by_column
        self._existing, self.rebuild = options.existing, options.rebuild
        self.arrays: dict[Node, str] = {}  # the datasets of arrays, each with its first path
        self.more_paths: dict[Node, list[str]] = {}  # it has each array that is reached again
        self.roles: dict[Node, Role] = {}
        self.parameters: dict[Node, Node] = {}  # by the datasets of their optimizer state
        self.counters: set[Node] = set()
        self.values: dict[Node, str] = {}  # other datasets that are not inline
        self.groups: set[Node] = set()
        self.shared_groups: set[Node] = set()  # those that are reached again
        self.names: dict[tuple[str, bool], str] = {}  # (name, as a value) and where it is needed
        self.budget = Budget(len(file.nodes))
        self.folded: set[Rows] = set()  # sequences that are made a column at a time
        self.in_bulk: dict[Column, bool] = {}  # or else each of its cells is made by itself
        self._later: deque[tuple[Node, str, Role]] = deque()
        self._unsupported: list[tuple[Node, str]] = []
        self._state_depth = 0  # how many modules, optimizers and the like are being visited

    def add(self, entry: Entry, role: Role = Role.FREE) -> None:
        if not self._exists(entry.stored, entry.record, entry.path):
            self._visit(entry.stored, entry.path, role, True)
            if entry.record is not None:
                self._later.append((entry.record, entry.path, role))

    def finish(self) -> None:
        """Follows reserved names and references, now that every array with a path is known."""
        while self._later:
            self._visit(*self._later.popleft(), False)
        for cell in self.arrays if self.folded and self.roles else ():
            if type(cell) is Cell and cell.column in self.roles:  # a reference led to it
                self.roles[cell] = self.roles[cell.column]
        if self._unsupported:
            node, path = min(self._unsupported, key=lambda each: each[1].count("/"))
            raise refusals.cannot_rebuild(path, f"it is {self.file.text(node, path)}")

    def datasets(self) -> list[Node]:
        """Those whose bytes have yet to be read."""
        return [node for node in (*self.arrays, *self.values) if node.data is None]

    def _exists(self, node: Node, record: Node | None, path: str) -> bool:
        return self._existing is not None and self._existing.find(node, record, path) is not None

    def _visit(self, node: Node, path: str, role: Role, visible: bool) -> None:
        if node.children is None:
            self._dataset(node, path, role, visible)
            return
        saved_type = node.type
        is_state_dict = saved_type == "module" and not is_rebuilt(node, self.rebuild)
        if is_state_dict and not (visible or self._state_depth):
            self.budget.flatten(node, path)
        whole = node.whole if isinstance(node, Subset) else node
        kind = registry.named(whole.type)
        if node not in self.groups:
            self.groups.add(node)
            copies_items = kind is not None and (kind.opaque or kind.name == "partial")
            self._count_copies(node, path, copies_items)
        else:
            self.shared_groups.add(node)
            if not visible:
                return
        if kind is not None:
            own = kind.survey(self, whole, path) if isinstance(kind, Surveys) else kind.role
            role = max(role, own)
        is_state = kind is not None and kind.shows_state
        reserved, skipped = self._other_children(node, path, is_state and node.type == whole.type)
        prefix = f"{path}/" if path else ""
        arrays, existing = self.arrays, self._existing
        self._state_depth += is_state
        children = self._unfolded(node.children, path, role) if is_folded(node) else node.children
        for name, child in children.items():
            if name[0] == "." and name != POSITION and name != VALUE:
                is_read = name in reserved and name != METADATA
                if name == TENSORS or (is_read and not self._exists(child, None, prefix)):
                    self._later.append((child, prefix + name, role))
            elif (
                name in skipped
                or (saved_type == "tensor_object" and child.type == "unsupported")
                or (existing and existing.find(child, node.record(name), prefix))
            ):
                pass
            elif (
                child.children is None
                and not role
                and "type" not in child.attrs
                and child not in arrays
            ):
                arrays[child] = prefix + name  # by far the most common case
            else:
                self._visit(child, path if name == VALUE else prefix + name, role, visible)
        self._state_depth -= is_state

    def _unfolded(self, rows: Any, path: str, role: Role) -> Mapping[str, Node]:
        """Visits the columns, unless single rows are in use. Returns the children that are left."""
        columns = rows.columns(path)
        if rows not in self.folded and any(column.cells for column in columns):
            return rows  # type: ignore[no-any-return]
        has_arrays = any(column.node.is_dense_array or column.odd for column in columns)
        is_plain = self.options.placement.is_uniform and self.options.memory is not Memory.PINNED
        # A cycle through a tuple has to be entered at a row that can be made empty first.
        others = (each for column in columns for each in column.odd.values())
        may_loop = rows.stored.attrs["sequence"] == "tuple" and not all(n.is_array for n in others)
        if not self._by_column or may_loop or (has_arrays and not is_plain):
            return rows  # type: ignore[no-any-return]
        self.folded.add(rows)
        self._column(rows.column, columns, role)
        return rows.reserved  # type: ignore[no-any-return]

    def _column(self, column: Column, columns: dict[Column, str], role: Role) -> None:
        if column in self.in_bulk:
            return
        node, path = column.node, columns[column]
        if node.children is None:
            is_plain = node.is_dense_array and column.attrs.keys() <= {"type", "device"}
            is_bulk = is_plain or atoms.is_column(node) or node.type == "numpy_scalar"
        else:
            is_bulk = column.is_gather or node.type in RECORDS
        self.in_bulk[column] = is_bulk
        if not is_bulk:
            for row in range(column.rows):
                self._visit(column.cell(row)[0], path, role, True)
            return
        if node.children is None:
            self._dataset(node, path, role, True)
        elif column.is_gather:
            _ = column.index  # so that nothing is left to fail once a restore has begun
            for name, child in column.odd.items():
                self.add(Entry(self.file, child, path, node.record(name)), role)
        else:
            kind = registry.BY_NAME[node.type]
            role = max(role, kind.survey(self, node, path)) if isinstance(kind, Surveys) else role
            self._other_children(node, path, False)
            self._later.extend((each, path, role) for each in filter(None, [node.get(FIELDS)]))
        for part in column.parts.values():
            self._column(part, columns, role)

    def _count_copies(self, group: Node, path: str, copies_items: bool) -> None:
        """Once for each group, as the decoder makes one object of it."""
        children = group.children or {}
        for child in children.values() if copies_items else filter(None, map(group.get, _COPIED)):
            if child.type == "reference":
                child = Entry(self.file, child, path).referent().stored
            if not child.is_tensor:
                self.budget.copy(child, path)

    def _other_children(
        self, node: Node, path: str, is_state: bool
    ) -> tuple[Container[str], Container[str]]:
        """The reserved names that decoding reads, and the ordinary ones that it does not."""
        children = node.children or {}
        if is_state and not is_rebuilt(node, self.rebuild):
            plain = self.file.texts(node.get(PLAIN), path)
            return {name for name in children if name[0] == "." and name != OBJECT}, set(plain)
        if "class" in node.attrs:
            self.names.setdefault((str(node.attrs["class"]), False), paths.logical(path))
        return children, ()

    def _dataset(self, node: Node, path: str, role: Role, visible: bool) -> None:
        saved_type = node.type
        if saved_type in ("tensor", "ndarray"):
            if node not in self.arrays:
                self.arrays[node] = path if visible else paths.logical(path)
            else:
                self.more_paths.setdefault(node, []).extend([path] if visible else [])
                if not visible:
                    return
            if role and not (role is Role.EXACT and node.attrs.get("parameter")):
                self.roles[node] = max(role, self.roles.get(node, role))
            return
        if saved_type in _READ_AT_EACH_LINK or saved_type.endswith("_constant"):
            self.budget.copy(node, path)
        if saved_type == "reference":
            found = Entry(self.file, node, path).referent()
            if not self._exists(found.stored, found.record, path):
                nodes = filter(None, (found.node, found.record))
                self._later.extend((each, found.path, Role.FREE) for each in nodes)
        elif saved_type == "callable":
            self.names.setdefault((self.file.text(node, path), True), paths.logical(path))
        elif saved_type == "unsupported":
            if visible and not self._state_depth and not self.rebuild:
                raise refusals.cannot_load(path, f"it is {self.file.text(node, path)}")
            if self.rebuild:
                self._unsupported.append((node, path))
        elif node.data is None:
            self.values[node] = path
