"""What lies under reserved names. No path leads there, but whoever gets the file can read it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..._file import paths
from ..._file.node import METADATA, OBJECT, Node


class _Unveiled(Node):
    """A group whose items are all of its children."""

    __slots__ = ()

    def items(self) -> Iterator[tuple[str, Node]]:
        return iter((self.children or {}).items())


def unveiled(top: Node) -> Node:
    """The same tree, with reserved names among the items of each group."""
    made: dict[Node, Node] = {}

    def copy(node: Node, owner: Node | None) -> Node:
        """The `.object` of an `owner` refers to each of that one's items, which tells nothing."""
        if node.is_leaf:
            return node
        if node not in made:
            made[node] = _Unveiled(node.attrs, below := {})
            for name, child in (node.children or {}).items():
                if name != METADATA and not (
                    owner and owner.get(name) and child.type == "reference"
                ):
                    below[name] = copy(child, node if name == OBJECT else None)
        return made[node]

    return copy(top, None)


def with_reserved(entries: Iterable[tuple[str, Node]]) -> Iterator[tuple[str, Node]]:
    """Each entry, and then what it has under reserved names. A shared group is entered once."""
    entered: set[Node] = set()
    for entry in entries:
        pending = [entry]
        while pending:
            path, node = each = pending.pop()
            yield each
            if not node.is_leaf and node not in entered:
                entered.add(node)
                listed = {METADATA, *dict(node.items())} if each is entry else ()
                below = [item for item in (node.children or {}).items() if item[0] not in listed]
                pending += [(paths.join(path, name), child) for name, child in reversed(below)]
