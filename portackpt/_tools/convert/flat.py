"""A checkpoint as names and arrays, which is all that most formats hold, and what each loses."""

from __future__ import annotations

from collections.abc import Container, Iterator

from ..._api.load import load_entry
from ..._engine.trust import Trust
from ..._errors import UnsupportedError
from ..._file import dtypes, names, paths
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import (
    KEYS,
    METADATA,
    OBJECT,
    PLAIN,
    STATE,
    TENSOR_GROUPS,
    TENSORS,
    Node,
    holds_arrays,
)
from ..._file.notes import Notes

_NOT_STATE = "left out, as it is not part of its module's state dict"
_CLASSES = "objects lost their classes and settings"
_FLAGS = "the Parameter class and requires_grad are not kept"
_MARKS = "a tensor's own class or attributes are not kept"
OF_OBJECTS = (_CLASSES, _FLAGS, _MARKS)

_NAME_OF_THE_ROOT = "value"


def note_lost_metadata(file: File, notes: Notes) -> None:
    """Its values are not loaded, since a tensor among them would need torch."""
    if stored := file.root.get(METADATA):
        keys = stored.get(KEYS)
        for name, _ in stored.items():
            key = keys.get(name) if keys else None
            shown = load_entry(Entry(file, key, METADATA)) if key else names.key_of(name)
            notes.add("metadata is not kept", str(shown))


def is_array(node: Node) -> bool:
    return node.type in ("tensor", "ndarray", "numpy_scalar") and node.dtype not in ("", "string")


def flatten(top: Entry, notes: Notes) -> dict[str, Node]:
    """Every value under its path with dots, which for a module is its `state_dict()` key."""
    entries: dict[str, Node] = {}
    origins: dict[str, str] = {}
    for path, node in _leaves(top.file, top.stored, notes):
        steps = [str(names.key_of(step)) for step in path.split("/")] if path else []
        key = ".".join(steps) if steps else _NAME_OF_THE_ROOT
        if origins.setdefault(key, path) != path:
            raise UnsupportedError(
                f"{origins[key]} and {path} would both be named {key!r}",
                "rename one of them, or convert to .pt",
            )
        if any(each == "\0" or "\ud800" <= each <= "\udfff" for each in key):
            raise UnsupportedError(
                f"the name of {path} has a character that the output format does not allow",
                "rename it, or convert to .pt",
            )
        if not steps:
            notes.add(f"the saved value had no name, so it is named {key!r}")
        elif len(steps) == 1 and not isinstance(names.key_of(path), str):
            notes.add("keys became strings", key)
        entries[key] = node
        _note_annotations(key, node, notes)
    return entries


def _leaves(file: File, top: Node, notes: Notes) -> Iterator[tuple[str, Node]]:
    outside: tuple[str, ...] = ()  # paths under which nothing is wanted
    for path, node in paths.walk(top):
        if f"{path}/".startswith(outside):
            continue
        if node.children is None:
            yield path, node
        elif node.type == "numpy_other":
            outside += (f"{path}/" if path else "",)
            yield path, node
        elif node.type in TENSOR_GROUPS and node.children:
            notes.add(f"{node.type} tensors became their dense parts", paths.shown(path))
            yield from ((paths.join(path, name), part) for name, part in node.items())
        else:
            plain = [paths.join(path, name) for name in file.texts(node.get(PLAIN), path)]
            outside += tuple(f"{each}/" for each in plain)
            for each in plain:
                notes.add(_NOT_STATE, each)
            _note_group(path, node, notes)


def _note_group(path: str, node: Node, notes: Notes) -> None:
    if node.get(OBJECT) or "class" in node.attrs:
        notes.add(_CLASSES, paths.shown(path))
    elif not any(node.items()) and path:
        notes.add("left out, as it is empty", path)
    elif path or node.type not in ("dict", "ordered_dict"):
        notes.add("nested keys became names joined by dots", paths.shown(path))
    if (state := node.get(STATE)) and holds_arrays(state):
        notes.add(
            "arrays in an object's custom state (__getstate__) are left out", paths.shown(path)
        )
    for name, record in (node.get(TENSORS) or Node({})).items():
        if record.children or "class" in record.attrs:
            notes.add(_MARKS, paths.join(path, name))
    if node.at(".attributes/_metadata"):
        notes.add("a state dict's module versions (_metadata) are not kept", paths.shown(path))


def _note_annotations(key: str, node: Node, notes: Notes) -> None:
    if node.device != "cpu":
        notes.add(f"the saved device {node.device} is not kept", key)
    if node.attrs.keys() & {"parameter", "requires_grad"}:
        notes.add(_FLAGS, key)
    if node.attrs.keys() & {"strides", "storage", "order"}:
        notes.add("strides and shared storage are not kept", key)


def note_ties(entries: dict[str, Node], notes: Notes) -> None:
    first: dict[Node, str] = {}
    for key, node in entries.items():
        if first.setdefault(node, key) != key:
            notes.add("tied tensors became copies", f"{key} = {first[node]}")


def same_bits(
    key: str, node: Node, known: Container[str], notes: Notes
) -> tuple[str, tuple[int, ...]]:
    """A dtype among `known`, and a shape, that hold the dataset's bytes as they are."""
    if node.dtype in known:
        return node.dtype, node.shape
    bits = 8 * dtypes.item_size(node.dtype)
    if node.dtype.startswith("complex"):
        notes.add(f"{node.dtype} became pairs of float{bits // 2} in a last dimension", key)
        return f"float{bits // 2}", (*node.shape, 2)
    notes.add(f"{node.dtype} became uint{bits} with the same bits", key)
    return f"uint{bits}", node.shape


def note_torch_losses(top: Entry, notes: Notes) -> None:
    """A torch file keeps the tree, but none of its objects."""
    file, trust = top.file, Trust(())
    note_lost_metadata(file, notes)
    for path, node in paths.walk(top.stored, top.path):
        name = node.attrs.get("class")
        if node.type == "callable":
            name = file.text(node, path)
        if node.get(OBJECT) or node.type == "rng":
            if node is top.node or not (node.type == "module" and _is_in_module(file, path)):
                notes.add("objects became their state dicts", paths.shown(path))
        elif name and trust.find(str(name), as_value=node.type == "callable") is None:
            notes.add("classes and functions of your own became plain data", paths.shown(path))
        elif node.type == "unsupported":
            notes.add("values that were never stored became None", paths.shown(path))
        for plain in file.texts(node.get(PLAIN), path):
            notes.add(_NOT_STATE, paths.join(path, plain))


def _is_in_module(file: File, path: str) -> bool:
    parent = Entry.top(file).find(path.rpartition("/")[0], exact=True) if path else None
    return parent is not None and parent.type == "module"
