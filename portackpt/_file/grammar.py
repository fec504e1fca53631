"""The rules of spec/format.md that the core leaves to us. Code that reads nodes relies on them."""

from __future__ import annotations

from collections.abc import Sequence

from . import paths
from .node import COLUMNS, KEYS, METADATA, PLAIN, RANKS, TENSOR_GROUPS, TENSORS, Node, malformed

_ATTRIBUTES = {
    **dict.fromkeys(
        (
            "type",
            "class",
            "device",
            "dtype",
            "layout",
            "keyed_by",
            "family",
            "key_impl",
            "placements",
        ),
        str,
    ),
    **dict.fromkeys(("storage", "storage_offset", "axis", "version"), int),
    **dict.fromkeys(("shape", "strides"), tuple),
}
_NAMES = {str: "a text", int: "an integer", tuple: "a list of integers"}
GROUPS = TENSOR_GROUPS | {"module", "optimizer", "scheduler", "scaler", "stateful", "value"}
_TEXTS = frozenset({"reference", "callable", "unsupported", "device", "torch_constant"})
_DATASETS = _TEXTS | {"ndarray", "numpy_scalar"}
_NAME_LISTS = (PLAIN, ".fields")
# All that `_problem_of_group` has a rule for.
_RULED_NAMES = frozenset({KEYS, TENSORS, *_NAME_LISTS})
_RULED_TYPES = TENSOR_GROUPS | {"optimizer"}


def check(nodes: Sequence[Node]) -> None:
    # Nodes share their attributes, and most have nothing else that could be wrong.
    datasets: set[int] = set()
    groups: set[int] = set()
    lists: set[Node] = set()  # of names, and sound
    for node in nodes:
        attrs, children = id(node.attrs), node.children
        if children is None:
            if attrs in datasets:
                continue
            datasets.add(attrs)
        elif attrs in groups and _RULED_NAMES.isdisjoint(children):
            continue
        elif node.type not in _RULED_TYPES:
            groups.add(attrs)
        if problem := _problem(node, lists):
            raise malformed(paths.of_ids(nodes[-1], [node.id])[0], problem)
    metadata = nodes[-1].get(METADATA)
    ranks = nodes[-1].get(RANKS)
    if ranks and not _are_ranks(ranks.children or {}):
        raise malformed("", f"its {RANKS} is not a group of groups named .0, .1 and so on")
    if metadata is not None and (metadata.type != "dict" or metadata.children is None):
        raise malformed("", f"its {METADATA} is not a dict")


def _are_ranks(roots: dict[str, Node]) -> bool:
    found = [roots.get(f".{rank}") for rank in range(len(roots) or 1)]
    return all(root and root.children is not None for root in found)


def _problem(node: Node, lists: set[Node]) -> str | None:
    for name, value in node.attrs.items():
        if type(value) is not _ATTRIBUTES.get(name, type(value)):
            return f"its attribute {name!r} is not {_NAMES[_ATTRIBUTES[name]]}"
    kind = node.attrs.get("type")
    if kind == "tensor" or kind in (GROUPS if node.children is None else _DATASETS):
        return f"a {'dataset' if node.children is None else 'group'} cannot have the type {kind!r}"
    return None if node.children is None else _problem_of_group(node, node.children, lists)


def _problem_of_group(group: Node, children: dict[str, Node], lists: set[Node]) -> str | None:
    if group.type in TENSOR_GROUPS:
        if not all(part.is_dense and part.dtype != "string" for _, part in group.items()):
            return "a part of it is not a dense tensor"
        if "dtype" not in group.attrs or min(group.attrs.get("shape", ()), default=0) < 0:
            return "it has no dtype, or a negative size"
    if any(name in children and children[name].children is None for name in (KEYS, TENSORS)):
        return f"its {KEYS} or {TENSORS} is not a group"
    records = children[TENSORS].children if TENSORS in children else None
    for name, record in (records or {}).items():  # also those under reserved names
        if record.type != "tensor_object" or record.children is None:
            return f"the record of {name!r} is not a tensor_object"
    name_lists = [children[name] for name in _NAME_LISTS if name in children]
    if group.type == "optimizer" and group.attrs.get("keyed_by") != "own":
        if "param_groups" in children and children["param_groups"].type == COLUMNS:
            return "its param_groups are stored as columns"
        groups = children["param_groups"].items() if "param_groups" in children else ()
        name_lists += filter(None, (each.get("params") for _, each in groups))
    if not all(map(_is_list_of_texts, set(name_lists) - lists)):
        return "something else stands where it needs a list of names"
    lists.update(name_lists)
    return None


def _is_list_of_texts(node: Node) -> bool:
    if node.children is None:
        return node.dtype == "string" and len(node.shape) == 1
    items = [child for _, child in node.items()]
    # One long text under many names would be read once for each.
    return len(set(items)) == len(items) and all(
        child.children is None and child.type == "str" for child in items
    )
