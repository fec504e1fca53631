"""Undoes what torch.distributed.checkpoint does to a state dict, with the target as the guide."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .file import File
from .node import Node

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
