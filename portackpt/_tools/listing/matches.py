"""The part of a tree that paths and globs match, as they do in `select`."""

from __future__ import annotations

from collections.abc import Iterator

from ..._file import paths
from ..._file.node import VALUE, Node
from .labels import kind_of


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
