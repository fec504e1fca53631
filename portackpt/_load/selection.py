"""The `select` argument of `load`: the tree, cut down to what matches."""

from __future__ import annotations

from collections.abc import Iterable

from .._errors import MismatchError
from .._format import names, paths
from .._format.node import ATTRIBUTES, INFO, KEYS, PLAIN, POSITION, TENSORS, VALUE, Node
from .._tree import registry

_KEPT = (ATTRIBUTES, INFO, KEYS, PLAIN, TENSORS)


def prune(top: Node, select: str | Iterable[str], *, rebuild: bool) -> Node:
    patterns = paths.Patterns("select", select)
    kept = _prune(top, "", patterns, rebuild)
    patterns.check_all_matched(path for path, _ in paths.walk(top))
    if kept is None:
        raise MismatchError("`select` is empty; name a path, or pass None to load everything")
    return kept


def _prune(node: Node, path: str, patterns: paths.Patterns, rebuild: bool) -> Node | None:
    """A part of an object cannot be that object, so it is a dict, with a sequence's indices as keys."""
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
    kind = registry.BY_NAME.get(node.type)
    attrs: dict[str, object] = {}
    reserved = {name: child for name in (KEYS, TENSORS) if (child := node.get(name))}
    if node.type == "ordered_dict" or (node.type == "module" and not rebuild):
        attrs = {key: node.attrs[key] for key in ("type", "version") if key in node.attrs}
        reserved = {name: child for name in _KEPT if (child := node.get(name))}
    elif node.type in ("optimizer", "scheduler", "scaler"):
        attrs = {"type": "scaler"}  # a state dict whose dtypes are left alone
    if records := reserved.pop(TENSORS, None):
        reserved[TENSORS] = Node({}, {name: each for name, each in records.items() if name in kept})
    if kind is not None and kind.sequence:
        kept = {f"@{name}": child for name, child in kept.items()}
        if records := reserved.get(TENSORS):
            records.children = {f"@{name}": record for name, record in records.items()}
    if POSITION in kept:
        kept[names.escape(POSITION)] = kept.pop(POSITION)
    return Node(attrs, {**kept, **reserved})
