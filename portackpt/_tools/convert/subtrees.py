"""A part of a checkpoint as a whole one. What names a path in it has to name the new one."""

from __future__ import annotations

from collections import deque
from typing import Any

from ..._backends.state_dicts import members_of
from ..._file import atoms, flattened, paths
from ..._file.entry import Entry
from ..._file.node import METADATA, OBJECT, TENSORS, VALUE, Node, descend, is_folded
from ..._file.notes import Notes

_OF_THE_ROOT = ("torch_version", flattened.MARK)
_OUTSIDE = "outside the part that was converted"


def root_of(top: Entry, notes: Notes, *, takes_referents: bool = True) -> Node:
    """Changes the nodes of the open file, which is of no further use but for their data.

    With `takes_referents`, it keeps a tensor from outside that it refers to, such as a parameter.
    """
    file, node = top.file, top.stored
    root = node
    if node.is_leaf:
        records = {TENSORS: Node({}, {VALUE: top.record})} if top.record else {}
        root = Node({"type": "value"}, {VALUE: node, **records})
    kept = {name: v for name, v in file.root.attrs.items() if name in _OF_THE_ROOT}
    root.attrs = {**root.attrs, **kept}
    for each in filter(is_folded, _homes(root)):  # so that their links can be changed
        each.children = dict(each.children or {})
    children: Any = root.children
    children.update({METADATA: metadata} if (metadata := file.root.get(METADATA)) else {})
    nodes = list(_homes(root))
    referents = {
        each: Entry(file, each, top.path).referent() for each in nodes if each.type == "reference"
    }
    visible: dict[Node, str] = {}
    for path, each in paths.walk(root):
        visible[each] = min(path, visible.get(each, path))
    for each in [each for each in nodes if each.type == "optimizer"]:
        _rename_members(Entry(file, each, top.path), visible)
    homes = _homes(root)
    for group, home in homes.items():
        for name, child in (group.children or {}).items():
            if group.children and (found := referents.get(child)):
                path = paths.join(home, name)
                group.children[name] = _link_to(found, homes, path, notes, takes_referents)
    return root


def _homes(root: Node) -> dict[Node, str]:
    """A path to each node, through reserved names only where there is no other.

    A tensor's record has the path of the link that it belongs to.
    """
    homes, later = {root: ""}, deque([root])
    while later:
        group = later.popleft()
        for name, child in (group.children or {}).items():
            path = paths.join(homes[group], name)
            if record := group.record(name):
                homes[record] = homes.get(record, path)
                later.append(record)
            if child not in homes and name != TENSORS:
                homes[child] = path
                (later.append if name[0] == "." else later.appendleft)(child)
    return homes


def _link_to(
    found: Entry, homes: dict[Node, str], path: str, notes: Notes, takes_leaf: bool
) -> Node:
    if (home := homes.get(found.record or found.stored)) is not None:
        return atoms.text("reference", home)
    if found.stored.is_leaf and takes_leaf:
        return found.stored
    if takes_leaf or f"/{OBJECT}/" not in f"/{path}":  # an object that has lost a part is noted
        notes.add(f"left out, as it refers to something {_OUTSIDE}", paths.logical(path))
    return atoms.text("unsupported", _OUTSIDE)


def _rename_members(optimizer: Entry, visible: dict[Node, str]) -> None:
    node, prefix = optimizer.stored, f"{optimizer.path}/"
    if "keyed_by" in node.attrs or not node.children or not (members := members_of(optimizer)):
        return
    whole, state = Entry(optimizer.file, optimizer.file.root), Node({}, {})
    lists: list[list[str]] = [[] for _ in node.children["param_groups"].items()]
    for member in members:
        parameter = whole.find(member.key, exact=True)
        key = visible.get(parameter.stored) if parameter else None
        lists[member.group].append(key := key or member.key.removeprefix(prefix))
        if member.state is not None:
            *steps, last = key.split("/")
            children: Any = descend(state, steps, {}).children
            children[last] = member.state.stored
    node.children["state"] = state
    for (_, group), keys in zip(node.children["param_groups"].items(), lists, strict=True):
        options: Any = group.children
        options["params"] = atoms.list_of_atoms(keys)
