"""A saved optimizer's parameters, in each form that a file may have them, and new ones for it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._backends import state_dicts
from ..._errors import MismatchError
from ..._file import atoms, names, paths
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import OBJECT, Node, descend, nodes_under
from ..load import load_entry
from .tree import EDITED, changed

# Given an optimizer's path and a model's: whether the one may be meant for the other.
MayTrain = Callable[[str, str], bool]


def tensors_and_optimizers(
    file: File, may_train: MayTrain
) -> tuple[dict[str, Node], list[SavedOptimizer]]:
    """The arrays that are no optimizer's, by their paths, and the optimizers."""
    whole = {node for node in nodes_under(file.root) if node.is_array or _is_optimizer(node)}
    every = paths.walk(file.root, avoided=whole)
    found = [(path, node) for path, node in every if node in whole or node.is_array]
    tensors = {path: node for path, node in found if node.is_array}
    by_path = {paths.canonical(path): node for path, node in tensors.items()}
    entries = {node: Entry(file, node, path) for path, node in found[::-1] if not node.is_array}
    return tensors, [SavedOptimizer(each, by_path, may_train) for each in entries.values()]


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


class SavedOptimizer:
    """One of a design of its own, or in the flat form, has no `members`."""

    def __init__(self, entry: Entry, tensors: dict[str, Node], may_train: MayTrain) -> None:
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
        # Its names fit each copy of its model, such as an average of the weights.
        roots = [""] if self.is_by_path else self._roots(tensors)
        self.roots = [r for r in roots if may_train(entry.path, r)] if roots[1:] else roots
        self.has_names = any(self._label(each) for each in self.members)
        if len(self.roots) == 1:
            self.members = [
                each._replace(parameter=tensors.get(self.path_of(each))) for each in self.members
            ]

    def path_of(self, member: Member) -> str:
        """The canonical path of its parameter, if there is one of the `roots`."""
        return self.roots[0] + self._label(member)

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
        return paths.canonical(label) if isinstance(label, str) else ""

    def _roots(self, tensors: dict[str, Node]) -> list[str]:
        """The paths under which the file has each of the names."""
        labels = list(map(self._label, self.members))
        found: defaultdict[str, int] = defaultdict(int)
        wanted = set(labels)
        for path in tensors:
            for end in [0, *(at + 1 for at, c in enumerate(path) if c == "/")]:
                found[path[:end]] += path[end:] in wanted
        return [root for root, count in found.items() if count == len(labels) > 0]

    def member_at(self, path: str, like: Member, number: int) -> Member:
        """For a new parameter. `number` is a position that no other member has."""
        made = self._moved(like, self.path_of(like), paths.canonical(path), str)
        key = path if self.is_by_path else made.key if isinstance(like.key, str) else number
        return made._replace(key=key)

    def renamed(self, member: Member, new_path: Callable[[str], str]) -> Member:
        """A key that is a path stays, for the caller to find the parameter by."""
        olds = [root + self._label(member) for root in self.roots]
        found = {self._moved(member, old, new_path(old), new_path) for old in olds}
        if len(found) > 1:
            raise MismatchError(
                f"the parameter names in {self.entry.path} match each of "
                f"{' and '.join(self.roots)}, and `rename` treats those models differently",
                "rename the parameters of both in the same way, or `exclude` the model that the "
                "optimizer does not train",
            )
        return found.pop() if found else member

    def _moved(self, member: Member, old: str, new: str, new_path: Callable[[str], str]) -> Member:
        """A name is the end of the path within some model, perhaps after a wrapper's prefix."""

        def moved(name: Any, separator: str) -> Any:
            own, steps = str(name).split(separator), old.split("/")
            if not isinstance(name, str) or names.escape(own[-1]) != steps[-1]:
                return name
            while own and steps and names.escape(own[-1]) == steps[-1]:
                del own[-1], steps[-1]
            rest = new.removeprefix(paths.join(new_path("/".join(steps)), "")).split("/")
            return separator.join(
                own + (rest if separator == "/" else [*map(names.unescape, rest)])
            )

        key = member.key if self.is_by_path else moved(member.key, "/" if self._is_object else ".")
        return member._replace(key=key, name=moved(member.name, "."))

    def with_members(self, members: list[Member]) -> Node:
        state = Node({}, {})
        for each in members:
            if each.state:
                *steps, last = self._link(each.key).split("/")
                links: Any = descend(state, steps, {}).children
                links[last] = each.state
        groups = []
        for number, group in enumerate(self.groups):
            own = [each for each in members if each.group == number]
            lists = {"params": atoms.list_of_atoms([each.key for each in own])}
            if group.get("param_names"):
                lists["param_names"] = atoms.list_of_atoms([each.name for each in own])
            groups.append(Node(group.attrs, {**(group.children or {}), **lists}))
        new = {"state": state, "param_groups": atoms.list_of(groups)}
        if (parts := self.node.get(OBJECT)) and parts.children:
            gone = {name: atoms.text("unsupported", EDITED) for name in new if parts.get(name)}
            new[OBJECT] = Node(parts.attrs, parts.children | gone)
        return changed(self.node, {**(self.node.children or {}), **new})
