"""Undoes what torch.distributed.checkpoint does to a state dict.

The planner's data gives the tree back. For what that has lost, the target is the guide.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from .file import File
from .node import Node

Steps = tuple[str | int, ...]  # the keys and positions that lead to an entry

MARK = "flattened"  # an attribute of the root
_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,17}")


def steps_by_key(keys: Iterable[str], planner_data: Any) -> dict[str, Steps]:
    """Where each entry goes, in the state dict's order. Flat if `planner_data` gives no tree."""
    flat: dict[str, Steps] = {key: (key,) for key in keys}
    if not isinstance(planner_data, dict):
        return flat
    nested = {key: steps for key, steps in planner_data.items() if key in flat}
    nested.update({key: steps for key, steps in flat.items() if key not in nested})
    return nested if _form_a_tree(list(nested.values())) else flat


def _form_a_tree(every: list[Any]) -> bool:
    kinds: dict[Steps, type] = {(): str}  # what each container is keyed by
    for steps in every:
        if type(steps) is not tuple or not steps:
            return False
        for depth, step in enumerate(steps):
            is_valid = 0 <= step < 2**31 if type(step) is int else type(step) is str
            if not is_valid or kinds.setdefault(steps[:depth], type(step)) is not type(step):
                return False
    return len(set(every)) == len(every) and kinds.keys().isdisjoint(every)


def is_flattened(file: File) -> bool:
    """A file that was merged from shards still is."""
    return file.root.attrs.get(MARK) == 1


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
