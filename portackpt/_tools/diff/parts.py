"""An entry's values, items and settings, in the terms in which two are compared."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._errors import naming
from ..._file import atoms, paths
from ..._file.entry import Entry
from ..._file.node import (
    KEYS,
    MEMBER_LISTS,
    METADATA,
    OBJECT,
    OF_THE_FILE,
    POSITION,
    SEQUENCES,
    TENSORS,
    VALUE,
    Node,
)
from ..listing import values
from ..listing.facts import ARRAYS, kind_of, size_of, size_text
from ..stats.batches import decoder

Items = dict[str, Entry]

_FLAGS = ("parameter", "requires_grad")
# The kind shows the first two. The number of a storage, and who wrote a file, mean nothing here.
_UNCOMPARED = OF_THE_FILE | {"dtype", "shape", "storage", "torch_version"}
_NO_SETTINGS = frozenset({KEYS, METADATA, OBJECT, POSITION, TENSORS, VALUE, *MEMBER_LISTS})


def is_array(node: Node) -> bool:
    return node.children is None and node.attrs.get("type", "ndarray") in ARRAYS


def is_scalar(node: Node) -> bool:
    """An array of one number, such as Adam's step."""
    return is_array(node) and math.prod(node.shape) == 1 and decoder(node.dtype) is not None


def holds_items(node: Node) -> bool:
    return not node.is_leaf or node.type in SEQUENCES


def content(entry: Entry) -> object:
    """Of a dataset. Writers may pad a text as they like."""
    file, node = entry.file, entry.stored
    with naming(file.name):
        return file.text(node, entry.path) if node.dtype == "string" else file.raw(node)


def attributes(entry: Entry) -> dict[str, Any]:
    node = entry.stored
    attrs = {name: value for name, value in node.attrs.items() if name not in _UNCOMPARED}
    attrs["type"] = node.type
    if node.is_tensor:
        own = (entry.record or node).attrs
        attrs |= {name: bool(own.get(name)) for name in _FLAGS}
        attrs |= {"device": node.device, "class": own.get("class")}
    return attrs


def items(entry: Entry) -> Items:
    """Of a group, a step of dotted keys or a packed sequence, under their stored names."""
    file, node = entry.file, entry.node
    if node is None:
        return dict(entry.links())
    if node.children is not None:
        return {name: child for name, _ in node.items() if (child := entry.link(name))}
    with naming(file.name), values.decoding(node, entry.path):
        unpacked = atoms.unpack(node, file.raw(node))
    return {str(i): Entry(file, _atom(value), entry.path) for i, value in enumerate(unpacked)}


def _atom(value: Any) -> Node:
    node = atoms.ENCODERS[type(value)](value)
    node.data = bytes(node.data)
    return node


def lined_up(old: Entry, new: Entry, olds: Items, news: Items) -> tuple[Items, Items]:
    """The items of two groups, under names that match where only dots set them apart."""
    if olds.keys() == news.keys():
        return olds, news
    olds = _with_steps(old, olds, news)
    news = _with_steps(new, news, olds)
    if (old.type == "module") == (new.type == "module"):
        return olds, news
    return _with_state(olds, news), _with_state(news, olds)


def _with_steps(group: Entry, own: Items, others: Items) -> Items:
    """Where the other file has a group, a step of dotted keys takes the place of those keys."""
    steps: dict[str, tuple[str, Entry]] = {}  # by key
    for name, other in others.items():
        if name not in own and (other.node is None or holds_items(other.node)):
            with naming(group.file.name):
                step = group.child(name)
            if step and step.node is None:
                keys = [f"{name}.{rest}" for rest, _ in step.links()]
                if not any(key in others or key in steps for key in keys):
                    steps |= dict.fromkeys(keys, (name, step))
    return dict(steps.get(name, (name, item)) for name, item in own.items())


def _with_state(own: Items, others: Items) -> Items:
    """A state dict has no trace of a module without state, such as an activation."""
    return {
        name: item
        for name, item in own.items()
        if name in others or item.type != "module" or paths.datasets(item.stored)
    }


def settings(entry: Entry) -> Items:
    """What no path goes through: reserved children, and the parts of an object."""
    found = {name: child for name, child in _settings_in(entry).items() if name[0] == "."}
    table = entry.record or entry.stored.get(OBJECT)
    if table is None:
        return found
    parts = Entry(entry.file, table, entry.path)
    return found | ({OBJECT: parts} if table.children is None else _settings_in(parts))


def _settings_in(group: Entry) -> Items:
    names = (name for name in group.stored.children or () if name not in _NO_SETTINGS)
    return {name: child for name in names if (child := group.link(name))}


def unwrapped(entry: Entry) -> Entry:
    """An object's state dict, where that is all that its paths go through."""
    state = entry.contents
    return state if state is not entry and len(items(entry)) == 1 else entry


def followed(entry: Entry) -> Entry:
    with naming(entry.file.name):
        return entry.referent()


def described(entry: Entry) -> str:
    node = entry.stored
    if values.is_small_value(node) or node.type in values.SPELLED or node.type in values.WRAPPERS:
        return f"{kind_of(node)} {preview(entry)}"
    if is_scalar(node):
        with naming(entry.file.name):
            return f"{kind_of(node)} {scalar_text(node, entry.file.raw(node))}"
    return f"{kind_of(node)} ({size_text(size_of(node))})"


def scalar_text(node: Node, raw: bytes) -> str:
    """With the fewest digits that tell it from its neighbours."""
    decode = decoder(node.dtype)
    return " ".join(map(str, decode(np.frombuffer(raw, np.uint8)) if decode else ()))


def old_and_new(before: str, after: str) -> str:
    unseen = " (they differ in what is not shown)" if before == after else ""
    return f"{before} -> {after}{unseen}"


def preview(entry: Entry) -> str:
    with naming(entry.file.name):
        return values.preview(entry.file, entry.stored, entry.path)
