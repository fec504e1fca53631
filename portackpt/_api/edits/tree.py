"""Changes a tree of nodes by copying its groups, since other views of the file may share them."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from ..._file import atoms, paths
from ..._file.node import OBJECT, TENSORS, VALUE, Node

_MAPPINGS = ("dict", "ordered_dict", "defaultdict", "module", "stateful", "value")
EDITED_MARK = ".edited"
EDITED = "an object whose tensors were edited or renamed"


def changed(group: Node, links: dict[str, Node]) -> Node:
    """The group with other links. Its class may no longer fit those, so it cannot be rebuilt."""
    if (parts := links.get(OBJECT)) and parts.children is not None:
        marker = {EDITED_MARK: atoms.text("unsupported", EDITED)}
        links = links | {OBJECT: Node(parts.attrs, parts.children | marker)}
    return Node(group.attrs, links)


def substituted(root: Node, new: Mapping[Node, Node], *, keeps_classes: bool = False) -> Node:
    """The tree with other nodes in the place of some, under each of their paths."""
    made = dict(new)

    def visit(node: Node) -> Node:
        if node.children and node not in made:
            links = {name: visit(child) for name, child in node.children.items()}
            is_same = links == node.children
            make = Node(node.attrs, links) if keeps_classes else changed(node, links)
            made[node] = node if is_same else make
        return made.get(node, node)

    return visit(root)


class Tree:
    """Its paths are as `paths.walk` gives them. It raises a ValueError for what it cannot do."""

    def __init__(self, root: Node) -> None:
        self._places: dict[Node, dict[str, int]] = {}  # of each link in the groups that it copied
        self._shrunk: set[Node] = set()
        self._root = self._copy(root)

    def _copy(self, group: Node) -> Any:
        copy = changed(group, dict(group.children or {}))
        self._places[copy] = {name: place for place, name in enumerate(copy.children or ())}
        return copy

    def _below(self, group: Any, name: str) -> Any:
        if group.children[name] not in self._places:
            group.children[name] = self._copy(group.children[name])
        return group.children[name]

    def _contents(self, group: Any) -> Any:
        return self._below(group, VALUE) if (n := group.get(VALUE)) and not n.is_leaf else group

    def _require_mapping(self, group: Node, path: str) -> None:
        if group.type not in _MAPPINGS or group.get(VALUE):
            raise ValueError(f"{paths.shown(path)} is not inside a dict or a module")

    def remove(self, path: str) -> None:
        *steps, last = path.split("/")
        group = self._contents(self._root)
        for step in steps:
            group = self._contents(self._below(group, step))
        self._require_mapping(group, path)
        self._shrunk.add(group)
        del group.children[last]
        if group.record(last):
            del self._below(group, TENSORS).children[last]

    def add(self, path: str, node: Node, like: str) -> str:
        """It comes where the path `like` was, and is a dotted key if that was. Returns its path."""
        if not path:
            raise ValueError("the path of the edit's result is empty")
        group, steps, stored = self._contents(self._root), paths.canonical(path).split("/"), ""
        while name := next(filter(group.get, accumulate(steps, "{}.{}".format)), None):
            steps, stored = steps[name.count(".") + 1 :], paths.join(stored, name)
            if not steps or group.get(name).is_leaf:
                raise ValueError(f"the file has {stored} already")
            group = self._contents(self._below(group, name))
        self._require_mapping(group, path)
        steps = [".".join(steps)] if "." in like.rpartition("/")[2] else steps
        places, near = self._places[group], like.removeprefix(f"{stored}/").partition("/")[0]
        places[steps[0]] = places.get(near, len(group.children))
        for step in steps[:-1]:
            attrs = {"type": "module"} if group.type == "module" else {}
            group.children[step] = group = self._copy(Node(attrs, {}))
        group.children[steps[-1]] = node
        return paths.join(stored, "/".join(steps))

    def finished(self) -> Node:
        """The root, without the groups that have lost all their items."""
        for group, places in reversed(self._places.items()):
            links, is_mapping = list((group.children or {}).items()), group.type in _MAPPINGS
            empty = {n for _, n in links if is_mapping and n in self._shrunk and not any(n.items())}
            self._shrunk.update([group] if empty else ())
            links.sort(key=lambda link: places.get(link[0], len(places)))
            group.children = {name: node for name, node in links if node not in empty}
        return self._root  # type: ignore[no-any-return]
