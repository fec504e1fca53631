"""A saved optimizer's parameters, in each form that a file may have them, and new ones for it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._backends import state_dicts
from ..._file import atoms, names, paths
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import OBJECT, Node, nodes_under
from ..load import load_entry
from .tree import EDITED, changed


def tensors_and_optimizers(file: File) -> tuple[dict[str, Node], list[SavedOptimizer]]:
    """The arrays that are no optimizer's, by their paths, and the optimizers."""
    whole = {node for node in nodes_under(file.root) if node.is_array or _is_optimizer(node)}
    found = [(path, node) for path, node in paths.walk(file.root, avoided=whole) if node in whole]
    tensors = {path: node for path, node in found if node.is_array}
    by_path = {paths.canonical(path): node for path, node in tensors.items()}
    entries = {node: Entry(file, node, path) for path, node in found[::-1] if not node.is_array}
    return tensors, [SavedOptimizer(each, by_path) for each in entries.values()]


def _is_optimizer(node: Node) -> bool:
    """Also a state dict of one, and the flat form of torch.distributed.checkpoint."""
    keys = (name.partition(".")[0] for name in node.children or ())
    return node.type == "optimizer" or (node.type != "module" and "param_groups" in keys)


class Member(NamedTuple):
    key: Any  # in its group's `params`
    name: Any  # in its `param_names`, if there are such
    group: int
    state: Node | None
    parameter: Node | None = None  # if the file tells
    root: str | None = None  # the path of the model, if it is known by a name within that


class SavedOptimizer:
    """One of a design of its own, or in the flat form, has no `members`."""

    def __init__(self, entry: Entry, tensors: dict[str, Node]) -> None:
        """`tensors` has the file's by their canonical paths."""
        self.entry, self.node, self._is_object = entry, entry.stored, entry.type == "optimizer"
        listed = self.node.get("param_groups")
        is_usual = listed and listed.type == "list" and not state_dicts.has_own_design(self.node)
        self.groups = [each for _, each in listed.items()] if listed and is_usual else []
        self.members = [
            Member(key, name, number, self._state(key))
            for number, group in enumerate(self.groups)
            for key, name in itertools.zip_longest(
                self.option(group, "params") or (), self.option(group, "param_names") or ()
            )
        ]
        self.is_by_path = self._is_object and "keyed_by" not in self.node.attrs
        root = "" if self.is_by_path else self._root(tensors)
        if root is not None:
            self.members = [
                each._replace(parameter=tensors.get(root + self._label(each)), root=root)
                for each in self.members
            ]

    def option(self, group: Node, name: str) -> Any:
        node = group.get(name)
        return load_entry(Entry(self.entry.file, node, self.entry.path)) if node else None

    def _link(self, key: Any) -> str:
        """Where a member's state lies, under `state`."""
        return str(key) if self._is_object else names.name_of(key) or ""

    def _state(self, key: Any) -> Node | None:
        return self.node.at(f"state/{self._link(key)}") or self.node.at(f"state/{key}")

    def state_path(self, member: Member) -> str:
        return paths.join(self.entry.path, f"state/{self._link(member.key)}")

    def _label(self, member: Member) -> str:
        label = member.key if isinstance(member.key, str) else member.name
        return paths.canonical(label) if isinstance(label, str) else "?"

    def _root(self, tensors: dict[str, Node]) -> str | None:
        """The one path under which the file has each of the names."""
        labels = list(map(self._label, self.members))
        found: defaultdict[str, int] = defaultdict(int)
        wanted = set(labels)
        for path in tensors:
            for end in [0, *(at + 1 for at, c in enumerate(path) if c == "/")]:
                found[path[:end]] += path[end:] in wanted
        roots = [root for root, count in found.items() if count == len(labels)]
        return roots[0] if len(roots) == 1 else None

    def member_at(self, path: str, like: Member, number: int) -> Member:
        """For a new parameter. `number` is a position that no other member has."""
        own = paths.canonical(path).removeprefix(like.root or "")
        dotted = names.unescape(own.replace("/", "."))
        key: Any = path if self.is_by_path else own if self._is_object else dotted
        name = like.name
        if isinstance(name, str):  # it has as many steps less than the path as the other's has
            lost = self._label(like).count("/") - name.count(".")
            name = dotted.split(".", lost)[-1] if lost >= 0 else dotted
        return like._replace(key=key if isinstance(like.key, str) else number, name=name)

    def renamed(self, new_path: Callable[[str], str]) -> Node:
        """For one that knows its parameters by their names."""
        members = []
        for each in self.members:
            if each.root is not None and not self.is_by_path:
                root = paths.join(new_path(each.root.rstrip("/")), "")
                path = new_path(each.root + self._label(each))
                if path != root + self._label(each):
                    each = self.member_at(path, each._replace(root=root), each.key)
            members.append(each)
        return self.node if members == self.members else self.with_members(members)

    def with_members(self, members: list[Member]) -> Node:
        state: Any = Node({}, {})
        for each in members:
            *steps, last = self._link(each.key).split("/")
            group = state
            for step in steps if each.state else ():
                group = group.children.setdefault(step, Node({}, {}))
            group.children.update({last: each.state} if each.state else {})
        groups = []
        for number, group in enumerate(self.groups):
            own = [each for each in members if each.group == number]
            lists = {"params": _list_of([each.key for each in own])}
            if group.get("param_names"):
                lists["param_names"] = _list_of([each.name for each in own])
            groups.append(Node(group.attrs, {**(group.children or {}), **lists}))
        new = {"state": state, "param_groups": atoms.list_of(groups)}
        if (parts := self.node.get(OBJECT)) and parts.children:
            gone = {name: atoms.text("unsupported", EDITED) for name in new if parts.get(name)}
            new[OBJECT] = Node(parts.attrs, parts.children | gone)
        return changed(self.node, {**(self.node.children or {}), **new})


def _list_of(items: list[Any]) -> Node:
    packed = atoms.pack("list", items) if len(items) >= atoms.SHORTEST_PACKED else None
    return packed or atoms.list_of(atoms.ENCODERS[type(each)](each) for each in items)
