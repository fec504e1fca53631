"""What the writer of a sharded checkpoint takes for a location, and where it puts each key."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from ..._file import names
from ..._file.node import Node
from ..._storage.folders import folder_at

PLANNER_DATA = "planner_data"


def is_location(location: str | os.PathLike[str]) -> bool:
    try:
        folder_at(location)
    except (ImportError, TypeError, ValueError):  # such as for an unknown protocol
        return False
    return True


Steps = tuple[str | int, ...]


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
            is_valid = step >= 0 if type(step) is int else type(step) is str
            if not is_valid or kinds.setdefault(steps[:depth], type(step)) is not type(step):
                return False
    return len(set(every)) == len(every) and kinds.keys().isdisjoint(every)


def name_of(step: str | int) -> str:
    return names.escape(step) if isinstance(step, str) else str(step)


def steps_of(root: Node, path: str) -> Steps:
    """The way back from a path that exists."""
    node: Any = root
    steps: list[str | int] = []
    for name in path.split("/"):
        is_position = node.type == "list" and name.isdecimal() and len(name) < 10
        steps.append(int(name) if is_position else names.unescape(name))
        node = node.get(name)
    return tuple(steps)
