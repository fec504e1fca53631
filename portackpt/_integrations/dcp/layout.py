"""What the writer of a sharded checkpoint takes for a location, and where it puts each key."""

from __future__ import annotations

import os
from typing import Any

from ..._file import names
from ..._file.flattened import Steps
from ..._file.node import Node
from ..._storage.folders import folder_at

PLANNER_DATA = "planner_data"


def is_location(location: str | os.PathLike[str]) -> bool:
    try:
        folder_at(location)
    except (ImportError, TypeError, ValueError):  # such as for an unknown protocol
        return False
    return True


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
