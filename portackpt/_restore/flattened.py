"""Undoes what torch.distributed.checkpoint does to a state dict, with the target as the guide."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from .._format import atoms, names, paths
from .._format.file import File
from .._format.node import Node
from .members import Names, Pairing, Saved
from .plan import Plan

_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,17}")


def is_flattened(file: File) -> bool:
    """A file that was merged from shards still is."""
    return file.root.attrs.get("flattened") == 1


def with_integer_keys(node: Node, current: Mapping[Any, Any]) -> Node:
    """A dict whose keys were turned into text, where the target's are integers."""
    if not current or any(type(key) is not int for key in current):
        return node
    return _numbered(node, {"type": "counter"} if type(current) is Counter else {})


def with_positions(node: Node, current: Mapping[Any, Any]) -> Node:
    """The same for an optimizer's state dict, whose `state` is empty before the first step."""
    state, groups = node.get("state"), current["param_groups"]
    if state is None or not (isinstance(groups, list) and all(type(g) is dict for g in groups)):
        return node
    members = [member for group in groups for member in group.get("params", ())]
    numbered = _numbered(state, {}) if all(type(member) is int for member in members) else state
    if numbered is state:
        return node
    return Node(node.attrs, {**(node.children or {}), "state": numbered})


def _numbered(node: Node, attrs: dict[str, Any]) -> Node:
    children = node.children or {}
    if node.type != "dict" or not children or not all(map(_DECIMAL.fullmatch, children)):
        return node
    return Node(attrs, {f"@{name}": child for name, child in children.items()})


def leaves_nothing(value: Any) -> bool:
    """Whether it is an empty dict, or holds nothing else."""
    if isinstance(value, Mapping):
        return all(map(leaves_nothing, value.values()))
    return isinstance(value, list) and len(value) > 0 and all(map(leaves_nothing, value))


def is_flat_optimizer(node: Node) -> bool:
    """As from `StateDictOptions(flatten_optimizer_state_dict=True)`."""
    kinds = {name.partition(".")[0] if name.count(".") > 1 else "" for name, _ in node.items()}
    return "param_groups" in kinds and kinds <= {"state", "param_groups"}


def nested_optimizer(plan: Plan, known: Names, node: Node, optimizer: Any, path: str) -> Node:
    """The usual state dict. The flat one has options for each parameter, and no groups."""
    options: defaultdict[str, dict[str, Node]] = defaultdict(dict)
    for name, child in node.items():
        if name.startswith("param_groups."):
            member, _, option = name.removeprefix("param_groups.").rpartition(".")
            options[member][option] = child
    state = Node({}, {})
    for name, child in node.items():
        if name.startswith("state."):
            steps = name.split(".")[1:]
            lengths = range(len(steps) - 1, 0, -1)
            count = next((n for n in lengths if ".".join(steps[:n]) in options), len(steps) - 1)
            _put(state, [".".join(steps[:count]), *steps[count:]], child)
    saved = [Saved("name", member, 0, None, path, None) for member in options]
    pairs = Pairing(plan, known, optimizer, saved, path).pairs
    own = [number for number, group in enumerate(optimizer.param_groups) for _ in group["params"]]
    group_of = {saved[member].key: own[index] for index, member in pairs.items()}
    # Parameters with other options stay apart, so that one group for them is a mismatch.
    groups: defaultdict[Any, list[str]] = defaultdict(list)
    for member in sorted(options, key=lambda member: group_of.get(member, len(own))):
        groups[group_of.get(member), _contents(plan, options[member])].append(member)
    listed = [
        Node({}, {**options[members[0]], "params": _list([_text(each) for each in members])})
        for members in groups.values()
    ]
    return Node({}, {"state": state, "param_groups": _list(listed)})


def _put(group: Node, steps: list[str], child: Node) -> None:
    first, *rest = (step or names.escape(step) for step in steps)
    children: Any = group.children
    below = children.get(first)
    if rest and (below is None or below.id is not None):  # the file's own nodes stay as they are
        below = children[first] = Node({}, {})
    if rest:
        _put(below, rest, child)
    else:
        children[first] = child


def _contents(plan: Plan, options: dict[str, Node]) -> tuple[Any, ...]:
    found = paths.walk(Node({}, options))
    return tuple((path, plan.file.raw(node)) for path, node in found if node.children is None)


def _text(name: str) -> Node:
    return atoms.text("str", names.unescape(name))


def _list(items: list[Node]) -> Node:
    return Node({"type": "list"}, {str(number): item for number, item in enumerate(items)})
