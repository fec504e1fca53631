"""Reads the paths of a module or an optimizer as the state dict that torch would have made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._format import names, paths
from .._format.file import File
from .._format.node import INFO, OBJECT, PLAIN, UNOWNED, Node, malformed
from .._tree.modules import new_state_dict

# Decodes the child of a group, given the group, the child's name and the group's path.
Child = Callable[[Node, str, str], Any]


class Member(NamedTuple):
    """One parameter of a saved optimizer."""

    key: str  # its path, its name, or a position
    group: int
    position: int  # in its group
    state: Node | None


def members_of(file: File, optimizer: Node, path: str) -> list[Member]:
    groups, states = optimizer.get("param_groups"), optimizer.get("state")
    if groups is None or optimizer.attrs.get("keyed_by") == "own":
        return []
    members: dict[str, Member] = {}
    for number, (_, group) in enumerate(groups.items()):
        for position, key in enumerate(file.texts(group.get("params"), path)):
            if key in members:
                raise malformed(path, f"it lists the parameter {key!r} twice")
            state = states.at(key) if states and key else None
            members[key] = Member(key, number, position, state)
    return list(members.values())


def parameter_of(file: File, optimizer: Node, member: Member, path: str) -> Node | None:
    """The node of the parameter's values, if the file has them."""
    if "keyed_by" not in optimizer.attrs and (found := file.find(member.key)):
        return found[0] if found[0].is_tensor else None
    node = optimizer.at(f"{OBJECT}/param_groups/{member.group}/params/{member.position}")
    if node is not None and node.type == "reference":
        node = file.follow(node, path)[0]
    return node if node is not None and node.is_tensor else None


def as_dict(value: Any, path: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise malformed(paths.logical(path), f"it has a {type(value).__name__} in place of a dict")
    return value


def module_metadata(node: Node, path: str, child: Child) -> dict[str, Any]:
    version = {"version": node.attrs["version"]} if "version" in node.attrs else {}
    return {**version, **(as_dict(child(node, INFO, path), path) if node.get(INFO) else {})}


def module_state_dict(file: File, root: Node, path: str, child: Child) -> Any:
    entries: dict[str, Any] = {}
    metadata: dict[str, Any] = {}

    def add(node: Node, path: str, prefix: str) -> None:
        if "class" in node.attrs or "version" in node.attrs:
            metadata[prefix[:-1]] = module_metadata(node, path, child)
        plain = file.texts(node.get(PLAIN), path)
        for name, below in node.items():
            key = prefix + names.unescape(name)
            if below.type == "module":
                add(below, paths.join(path, name), f"{key}.")
            elif name not in plain:
                value = child(node, name, path)
                is_lazy = below.type == "uninitialized"
                entries[key] = (
                    torch.Tensor.detach(value)
                    if isinstance(value, torch.Tensor) and not is_lazy
                    else value
                )

    add(root, path, "")
    return new_state_dict(entries, metadata)


def optimizer_state_dict(file: File, node: Node, path: str, child: Child) -> dict[str, Any]:
    rest = {names.key_of(n): child(node, n, path) for n, _ in node.items() if n != "state"}
    members = members_of(file, node, path)
    groups = rest.pop("param_groups", None)
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        raise malformed(path, "it has no list of parameter groups")
    groups = [{**group, "params": []} for group in groups]
    state = {}
    for number, member in enumerate(members):
        groups[member.group]["params"].append(number)
        if member.state is not None:
            above, _, name = f"state/{member.key}".rpartition("/")
            state[number] = child(node.at(above) or node, name, paths.join(path, above))
    if node.get(UNOWNED):
        state.update(as_dict(child(node, UNOWNED, path), path))
    return {"state": state, "param_groups": groups, **rest}  # type: ignore[dict-item]
