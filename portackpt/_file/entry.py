"""`Entry`: one place in a file. Paths, dotted keys and `select` mean the same through it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from .._errors import MismatchError
from . import names, paths
from .file import File
from .node import ATTRIBUTES, MEMBER_LISTS, OBJECT, PLAIN, TENSORS, VALUE, Node, malformed
from .selection import Selection, subset


class Entry:
    """A lazy view. It has no node if it is only a step in the middle of a dotted key.

    `record` is what makes a tensor an object of its own. `selection` is None if all of it is
    selected.
    """

    __slots__ = (
        "_by_name",
        "_children",
        "file",
        "is_attribute",
        "is_rearranged",
        "metadata",
        "node",
        "path",
        "record",
        "selection",
    )

    def __init__(
        self,
        file: File,
        node: Node | None,
        path: str = "",
        record: Node | None = None,
        selection: Selection | None = None,
    ) -> None:
        self.file, self.node, self.path, self.record = file, node, path, record
        self.selection = None if selection is None or selection.takes(path) else selection
        self._children: dict[str, Entry] | None = None if node else {}
        self._by_name: dict[str, Entry] | None = None  # the children, by their stored names
        self.is_attribute = False  # a module has it beside its state dict
        self.is_rearranged = False  # `rename` changed something inside
        self.metadata: Node | None = None  # what a state dict's `_metadata` has for it

    @classmethod
    def top(cls, file: File, selection: Selection | None = None) -> Entry:
        """The object that was saved."""
        root = cls(file, file.root, selection=selection)
        if root.type == "value" and root.contents is root:
            raise malformed("", f"it has no {VALUE}")
        return root.contents if root.type == "value" else root

    @property
    def type(self) -> str:
        return self.node.type if self.node else "dict"

    @property
    def class_name(self) -> str | None:
        return self.node.attrs.get("class") if self.node else None

    @property
    def is_whole(self) -> bool:
        return self.selection is None

    @property
    def is_selected(self) -> bool:
        """Whether it is whole, except for what `exclude` leaves out."""
        return self.selection is None or self.selection.selects(self.path)

    @property
    def is_intact(self) -> bool:
        """Whether none of `select`, `exclude` and `rename` reaches into it."""
        return self.is_whole and not self.is_rearranged

    @property
    def is_array(self) -> bool:
        return self.node is not None and self.node.is_array

    @property
    def stored(self) -> Node:
        """Its node, or for a step of dotted keys, a dict of the rest of each key."""
        return self.node or subset(None, {name: (e.stored, e.record) for name, e in self.links()})

    @property
    def contents(self) -> Entry:
        """An object whose state is no plain dict has it one reserved name further down."""
        return self.link(VALUE) or self

    def link(self, name: str) -> Entry | None:
        """The child that is stored under exactly this name, which may be a reserved one."""
        children = self.node.children if self.node else None
        if not children or name not in children:
            return None
        path = self.path if name == VALUE else f"{self.path}/{name}" if self.path else name
        record = children[TENSORS].get(name) if TENSORS in children else None
        return Entry(self.file, children[name], path, record, self.selection)

    def links(self) -> Iterator[tuple[str, Entry]]:
        """The selected children, under the names that they are stored with."""
        group = self.contents
        if group.node is None:
            for step, child in self.children.items():
                below = child.links() if child.node is None else [("", child)]
                yield from ((f"{step}.{rest}" if rest else step, each) for rest, each in below)
        elif not group.node.is_leaf:
            for name, _ in group.node.items():
                found = group.link(name)
                if found and (found.selection is None or found.selection.reaches(found.path)):
                    yield name, found

    @property
    def children(self) -> dict[str, Entry]:
        """The selected children, with dotted keys split into steps."""
        if self._children is None:
            self._children = {}
            if self.node is None or self.node.children:
                self._split_keys(self.contents.stored, self._children)
        return self._children

    @children.setter
    def children(self, children: dict[str, Entry]) -> None:
        self._children, self._by_name = children, None

    def _split_keys(self, group: Node, children: dict[str, Entry]) -> None:
        attributes = set(self.file.texts(group.get(PLAIN), self.path))
        steps: dict[str, Entry | None] = {}
        self._by_name = dict(self.links())
        for name, child in self._by_name.items():
            child.is_attribute = name in attributes
            parent, end = None, len(name)
            while parent is None and (end := name.rfind(".", 0, end)) > 0:
                # The rest must not pass for a reserved name.
                if name[end + 1 : end + 2] not in ("", "."):
                    parent = self._step(name[:end], group, steps)
            (parent.children if parent else children)[name[end + 1 :] if parent else name] = child
        table = group.at(f"{ATTRIBUTES}/_metadata")
        for name, metadata in table.items() if table else ():
            if found := self.child(name) if names.unescape(name) else self:
                found.metadata = metadata

    def _step(self, prefix: str, group: Node, known: dict[str, Entry | None]) -> Entry | None:
        """The entry for the start of a dotted key. None if that is a key itself, or no name."""
        if prefix not in known:
            above, dot, step = prefix.rpartition(".")
            known[prefix] = None
            if step and group.get(prefix) is None:
                parent = self._step(above, group, known) if dot else self
                if parent is not None:
                    made = Entry(
                        self.file, None, paths.join(self.path, prefix), None, self.selection
                    )
                    known[prefix] = parent.children[step] = made
        return known[prefix]

    def child(self, name: str) -> Entry | None:
        """The selected child of this name. A dotted name also finds what is nested."""
        found = self.children.get(name) or (self._by_name or {}).get(name)
        return found if found is not None or "." not in name else self._below(name.split("."))

    def find(self, path: str, *, exact: bool = False) -> Entry | None:
        """What lies at a path. A dot and a slash can stand for each other, unless it is `exact`.

        The stored names are tried first, which spares listing each group on the way.
        """
        above, _, last = path.rpartition("/")
        group = self.node.at(above) if self.node and VALUE not in path and path[:1] != "/" else None
        if group and (node := group.get(last)):  # spare an entry for each step
            where = paths.join(self.path, path)
            return Entry(self.file, node, where, group.record(last), self.selection)
        found: Entry | None = self
        for name in path.strip("/").split("/") if path.strip("/") else ():
            found = found and (found.link(name) or found.contents.link(name))
        return found if found or exact else self._below(paths.canonical(path).split("/"))

    def _below(self, steps: list[str]) -> Entry | None:
        """A key that extends another key keeps some of its dots, so steps may have to be joined."""
        for count in range(1, len(steps) + 1):
            child = self.children.get(".".join(steps[:count]))
            if found := child and (child._below(steps[count:]) if steps[count:] else child):
                return found
        return None

    def reachable(self, enters: Callable[[Node], bool] = bool) -> Iterator[Entry]:
        """Each node once that this one is built from, through references and reserved names too."""
        seen, pending = set[Node](), [self]
        while pending:
            entry = pending.pop().referent()
            if (node := entry.stored) not in seen and enters(node):
                seen.add(node)
                yield entry
                pending += filter(None, map(entry.link, node.children or ()))

    def require(self, path: str, remedy: str) -> Entry:
        """Like `find`, on the top entry, for a path that the user gave."""
        found = self.find(path) or Entry(self.file, self.file.root).find(path, exact=True)
        if found is None:
            known = (each for each, _ in paths.walk(self.stored))
            raise MismatchError(f"there is nothing at {path!r}{paths.near(path, known)}", remedy)
        return found

    def referent(self) -> Entry:
        """What a reference names, at its own path. Anything else is itself."""
        if self.node is None or self.node.attrs.get("type") != "reference":
            return self
        home = self.file.text(self.node, self.path)
        found = (
            Entry(self.file, self.file.root).find(home, exact=True)
            if home
            else Entry.top(self.file)
        )
        if found is None or found.node is None or found.type == "reference":
            raise malformed(self.path, f"it refers to {home!r}, which is not there")
        return found

    def resolved(self) -> Entry:
        """Like `referent`, as if that were stored here."""
        found = self.referent()
        return self if found is self else Entry(self.file, found.node, self.path, found.record)

    def attributes(self) -> dict[str, Entry]:
        """An object's or a tensor's selected attributes, but not a module's members."""
        table = self.record or (self.node.get(OBJECT) if self.node else None)
        if table is None or table.type == "registered":
            return {}
        members = {
            names.escape(key)
            for name in MEMBER_LISTS
            for key in self.file.texts(table.get(name), self.path)
        }
        taken, prefix = self.selection, paths.join(self.path, "")
        return {
            name: Entry(self.file, node, prefix + name, table.record(name), taken)
            for name, node in table.items()
            if name not in members and (taken is None or taken.selects(prefix + name))
        }

    def selected(self, *, as_state_dict: bool) -> Entry:
        """A whole entry that holds only what is selected of this one."""
        group = self.contents
        if self.selection is None or group.node is None:
            return Entry(self.file, self.stored, self.path, self.record)
        below = {
            name: (child.selected(as_state_dict=as_state_dict).stored, child.record)
            for name, child in self.links()
        }
        return Entry(self.file, subset(group.node, below, as_state_dict=as_state_dict), self.path)
