"""The parts of a tree to list: what globs match, as in `select`, and what reserved names hide."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..._file import paths
from ..._file.node import METADATA, OBJECT, VALUE, Node
from .facts import kind_of


def matches(top: Node, patterns: paths.Patterns) -> Iterator[tuple[str, Node]]:
    """Like `paths.walk`. A pattern that matches nothing is an error before the first item."""
    patterns.check_all_matched(path for path, _ in paths.walk(top))
    return (each for each in paths.walk(top) if not patterns or patterns.matches(each[0]))


def pruned(top: Node, patterns: paths.Patterns) -> Node:
    """For an outline: the matches, and the groups on the way to them."""
    patterns.check_all_matched(path for path, _ in paths.walk(top))
    return _pruned(top, "", patterns) or Node({}, {})


def _pruned(node: Node, path: str, patterns: paths.Patterns) -> Node | None:
    if patterns.matches(path):
        return node
    kept = {}
    for name, child in () if node.is_leaf else node.items():
        if part := _pruned(child, path if name == VALUE else paths.join(path, name), patterns):
            kept[name] = part
    # It keeps the label and loses the type, or part of a list would be shown as a shorter list.
    attrs = {"class": kind_of(node)} if path or "class" in node.attrs else {}
    return Node(attrs, kept) if kept else None


class _Unveiled(Node):
    """A group whose items are all of its children."""

    __slots__ = ()

    def items(self) -> Iterator[tuple[str, Node]]:
        return iter((self.children or {}).items())


def unveiled(top: Node) -> Node:
    """The same tree, with reserved names among the items of each group.

    No path leads there, but whoever gets the file can read what they hold.
    """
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
