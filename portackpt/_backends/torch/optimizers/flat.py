"""The flat optimizer state dict that torch.distributed.checkpoint can make."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ...._engine.planner import Planner
from ...._file import atoms, names, paths
from ...._file.node import Node
from .members import Pairing, Saved
from .state import groups_of


def is_flat_optimizer(node: Node) -> bool:
    """As from `StateDictOptions(flatten_optimizer_state_dict=True)`."""
    kinds = {name.partition(".")[0] if name.count(".") > 1 else "" for name, _ in node.items()}
    return "param_groups" in kinds and kinds <= {"state", "param_groups"}


def nested_optimizer(planner: Planner, node: Node, optimizer: Any, path: str) -> Node:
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
    pairs = Pairing(planner, optimizer, saved, path).pairs
    own = [number for number, group in enumerate(groups_of(optimizer)) for _ in group["params"]]
    group_of = {saved[member].key: own[index] for index, member in pairs.items()}
    # Parameters with other options stay apart, so that one group for them is a mismatch.
    groups: defaultdict[Any, list[str]] = defaultdict(list)
    for member in sorted(options, key=lambda member: group_of.get(member, len(own))):
        groups[group_of.get(member), _contents(planner, options[member])].append(member)
    listed = [
        Node({}, {**options[members[0]], "params": atoms.list_of(map(_text, members))})
        for members in groups.values()
    ]
    return Node({}, {"state": state, "param_groups": atoms.list_of(listed)})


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


def _contents(planner: Planner, options: dict[str, Node]) -> tuple[Any, ...]:
    found = paths.walk(Node({}, options))
    return tuple(
        (path, planner.request.file.raw(node)) for path, node in found if node.children is None
    )


def _text(name: str) -> Node:
    return atoms.text("str", names.unescape(name))
