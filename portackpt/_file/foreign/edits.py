"""Brings what only the format uses into line with the entries that an edit changed."""

from __future__ import annotations

from typing import Any

from .. import atoms, names, paths
from ..node import (
    COLUMNS,
    KEYS,
    MEMBER_LISTS,
    OBJECT,
    SEQUENCES,
    TENSOR_GROUPS,
    VALUE,
    Node,
    nodes_under,
)
from . import values

_NUMBERED = SEQUENCES | {"hooks", "module"}
# What h5py makes of Python's numbers.
_NUMBERS = {"bool": "bool", "int64": "int", "float64": "float", "complex128": "complex"}


def put_in_order(group: Node, stated: str) -> None:
    """The names in `stated` that are still there, then the others in the default order."""
    children = group.children or {}
    items = {name for name in children if name[0] != "."}
    by_number = group.type in _NUMBERED or items == set(map(str, range(len(items))))
    places = {name: place for place, name in enumerate(stated.split("/"))}

    def rank(name: str) -> tuple[int, float, str]:
        digits = len(name) if by_number and name.isdecimal() else float("inf")
        return places.get(name, len(places)), digits, name

    group.children = {name: children[name] for name in sorted(children, key=rank)}


def reconcile(root: Node, added: set[Node]) -> None:
    groups = [each for each in paths.first_paths(root).items() if each[0].children is not None]
    tensors_only: set[Node] = set()
    for group, path in groups:
        children: Any = group.children
        if group.type == "module":
            _reconcile_module(root, group, path, added)
        elif group.type == "optimizer":
            _drop_deleted_state(root, group, path)
        if group.type in ("module", *TENSOR_GROUPS) or group.at(".attributes/_metadata"):
            tensors_only.add(group)
        elif children.keys() >= {"state", "param_groups"}:
            tensors_only.update(nodes_under(children["state"]))
    for group, _ in groups:
        children = group.children
        rank = int("rows" in group.attrs)  # of a scalar, or of a column of scalars
        for name, child in children.items():
            is_number = child in added and len(child.shape) == rank and child.dtype in _NUMBERS
            if is_number and group not in tensors_only:
                child.attrs = {"type": _NUMBERS[child.dtype]}
            elif rank and name[0] != "." and child.dtype == "string" and len(child.shape) == 1:
                child.attrs = {"type": "str"} if child.type == "list" else child.attrs
            elif _dangles(root, child):
                why = f"a reference to {_text(child)}, which an edit removed"
                children[name] = atoms.text("unsupported", why)


def _text(node: Node) -> str:
    return "".join(values.to_list(node))


def _dangles(root: Node, node: Node | None) -> bool:
    return node is not None and node.type == "reference" and _target(root, node) is None


def _target(root: Node, reference: Node) -> Node | None:
    node: Node | None = root
    for name in filter(None, _text(reference).split("/")):
        if node and node.type == COLUMNS:  # its rows have no nodes here
            break
        node = node and (node.get(name) or node.at(f"{VALUE}/{name}"))
    return node


def _reconcile_module(root: Node, module: Node, path: str, added: set[Node]) -> None:
    """A module is rebuilt from `.object`, but it is the module's items that people edit."""
    described = module.get(OBJECT)
    if described is None or described.children is None or described.type != "dict":
        return
    parts = described.children
    roles = {role: values.to_list(parts.get(role)) for role in MEMBER_LISTS}
    before = {role: list(keys) for role, keys in roles.items()}
    devices = [item.attrs["device"] for _, item in module.items() if "device" in item.attrs]
    for name, item in module.items():
        key, part = names.unescape(name), parts.get(name)
        if item in added:
            item.attrs = {**item.attrs, "device": devices[0] if devices else "cpu"}
            if key in roles[".parameters"]:
                item.attrs["parameter"] = 1
                if item.dtype.startswith(("float", "bfloat", "complex")):
                    item.attrs["requires_grad"] = 1
            elif part is None:
                roles[".buffers"].append(key)
        # It may have been tied to a path that was replaced or deleted since.
        is_stale = part and part.type == "reference" and _target(root, part) in added
        if item in added or is_stale or _dangles(root, part):
            parts[name] = atoms.text("reference", paths.join(path, name))
    for role, keys in roles.items():
        for key in before[role]:
            name = names.escape(key)
            if not _dangles(root, parts.get(name)):
                continue
            if role == ".modules":
                keys.remove(key)
                del parts[name]
            else:
                parts[name] = atoms.ENCODERS[type(None)](None)  # as in a layer without a bias
        if keys != before[role]:
            parts[role] = values.node_of(keys)


def _drop_deleted_state(root: Node, optimizer: Node, path: str) -> None:
    """A parameter whose state was deleted starts afresh."""
    states = optimizer.at(f"{OBJECT}/state")
    if states is None or states.children is None:
        return
    own = paths.join(path, "state/")
    for name, state in list(states.items()):
        if _dangles(root, state) and _text(state).startswith(own):
            del states.children[name]
            if (keys := states.get(KEYS)) and keys.children:
                keys.children.pop(name, None)
