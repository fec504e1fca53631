"""The `select` argument: which paths it takes, and groups that hold only those."""

from __future__ import annotations

from collections.abc import Iterable

from . import names, paths
from .node import ATTRIBUTES, INFO, KEYS, PLAIN, POSITION, SEQUENCES, TENSORS, Node


class Selection:
    def __init__(self, root: Node, select: str | Iterable[str]) -> None:
        self._patterns = paths.Patterns("select", select)
        self._on_the_way: set[str] = set()
        for path, _ in paths.walk(root):
            if self._patterns.matches(path):
                while path and (path := path.rpartition("/")[0]) not in self._on_the_way:
                    self._on_the_way.add(path)
        self._patterns.check_all_matched(path for path, _ in paths.walk(root))
        self.is_empty = not self._patterns

    def takes(self, path: str) -> bool:
        return self._patterns.matches(path)

    def reaches(self, path: str) -> bool:
        """Whether it takes anything at or under a stored path."""
        return path in self._on_the_way or self.takes(path)


class Subset(Node):
    """Some children of the group `whole`, which still decides their dtypes and devices."""

    __slots__ = ("whole",)

    whole: Node


def subset(
    group: Node | None, kept: dict[str, tuple[Node, Node | None]], *, as_state_dict: bool = False
) -> Node:
    """`kept` has nodes and their records. A part of an object cannot be that object, so it is a
    dict, or a state dict. A sequence's indices become its keys.
    """
    whole = group or Node({}, {})
    is_sequence = whole.type in SEQUENCES or whole.type == "hooks"
    is_state_dict = whole.type == "ordered_dict" or (whole.type == "module" and as_state_dict)

    def key(name: str) -> str:
        return f"@{name}" if is_sequence else names.escape(name) if name == POSITION else name

    children = {key(name): node for name, (node, _) in kept.items()}
    if records := {key(name): record for name, (_, record) in kept.items() if record}:
        children[TENSORS] = Node({}, records)
    reserved = (KEYS, ATTRIBUTES, INFO, PLAIN) if is_state_dict else (KEYS,)
    children.update({name: child for name in reserved if (child := whole.get(name))})
    described = ("type", "version") if is_state_dict else ()
    made = Subset({name: whole.attrs[name] for name in described if name in whole.attrs}, children)
    made.whole = whole
    return made
