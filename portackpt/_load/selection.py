"""The `select` argument of `load`: the tree, cut down to what matches."""

from __future__ import annotations

from collections.abc import Iterable

from .._errors import MismatchError
from .._format import names, paths
from .._format.node import ATTRIBUTES, INFO, KEYS, PLAIN, POSITION, TENSORS, VALUE, Node
from .._tree import registry


class Part(Node):
    """Some children of the group `whole`, which still decides their dtypes and devices."""

    __slots__ = ("whole",)

    def __init__(self, attrs: dict[str, object], children: dict[str, Node], whole: Node) -> None:
        super().__init__(attrs, children)
        self.whole = whole


def prune(top: Node, select: str | Iterable[str], *, rebuild: bool) -> Node:
    patterns = paths.Patterns("select", select)
    kept = _prune(top, "", patterns, rebuild)
    patterns.check_all_matched(path for path, _ in paths.walk(top))
    if kept is None:
        raise MismatchError("`select` is empty; name a path, or pass None to load everything")
    return kept


def _prune(node: Node, path: str, patterns: paths.Patterns, rebuild: bool) -> Node | None:
    if patterns.matches(path):
        return node
    if node.is_leaf:
        return None
    kept = {}
    for name, child in node.items():
        part = _prune(child, path if name == VALUE else paths.join(path, name), patterns, rebuild)
        if part is not None:
            kept[name] = part
    if not kept or VALUE in kept:
        return kept.get(VALUE)
    return _part(node, kept, rebuild)


def _part(node: Node, kept: dict[str, Node], rebuild: bool) -> Part:
    """A part of an object cannot be that object, so it is a dict. Indices become its keys."""
    kind = registry.BY_NAME.get(node.type)
    is_sequence = kind is not None and kind.sequence
    is_state_dict = node.type == "ordered_dict" or (node.type == "module" and not rebuild)

    def key(name: str) -> str:
        return f"@{name}" if is_sequence else names.escape(name) if name == POSITION else name

    children = {key(name): child for name, child in kept.items()}
    if records := {key(name): record for name in kept if (record := node.record(name))}:
        children[TENSORS] = Node({}, records)
    reserved = (KEYS, ATTRIBUTES, INFO, PLAIN) if is_state_dict else (KEYS,)
    children.update({name: child for name in reserved if (child := node.get(name))})
    described = ("type", "version") if is_state_dict else ()
    return Part({k: node.attrs[k] for k in described if k in node.attrs}, children, node)
