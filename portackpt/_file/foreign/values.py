"""HDF5's attributes, and its strings of fixed or variable length, as plain values."""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5t

from ... import _core
from .. import atoms
from ..node import Node


def attributes_of(obj: Any) -> tuple[dict[str, Any], list[str]]:
    """Those that the format can hold (texts, integers and lists of them), and the others' names."""
    names: list[bytes] = []
    h5a.iterate(obj, names.append)
    kept: dict[str, Any] = {}
    dropped = []
    for raw in names:
        name = raw.decode(errors="surrogateescape")
        if is_utf8(name) and (value := _value(obj, raw)) is not None:
            kept[name] = value
        else:
            dropped.append(raw.decode(errors="replace"))
    return kept, dropped


def _value(obj: Any, name: bytes) -> Any:
    """What a checkpoint has on every tensor is read directly; h5py's manager is far slower."""
    attribute = h5a.open(obj, name)
    datatype, shape = attribute.get_type(), attribute.shape
    kind = datatype.get_class()
    if shape is None:
        return None
    if kind == h5t.STRING and shape == ():
        if datatype.is_variable_str() or datatype.get_strpad() != h5t.STR_NULLPAD:
            value = h5py.AttributeManager(h5py.HLObject(obj))[name]
        else:
            attribute.read(padded := np.empty((), f"S{datatype.get_size()}"), mtype=datatype)
            value = padded.item()
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
        fits = is_utf8(text) and "\0" not in text and len(text) <= _core.MAX_NAME_SIZE
        return text if fits else None
    if kind in (h5t.INTEGER, h5t.ENUM) and len(shape) <= 1 and sum(shape) <= _core.MAX_RANK:
        attribute.read(numbers := np.empty(shape, np.int64), mtype=h5t.NATIVE_INT64)
        return tuple(numbers.tolist()) if shape else numbers.item()
    return None


def strings_in(dataset: Any) -> Node:
    return node_of(np.asarray(h5py.Dataset(dataset)[...]).tolist())


def node_of(value: Any) -> Node:
    """For a string or nested lists of strings. Bytes that are not UTF-8 stay bytes."""
    value = _decoded(value)
    if not isinstance(value, list):
        return atoms.ENCODERS[type(value)](value)
    items = [_decoded(item) for item in value]
    return atoms.pack("list", items) or atoms.list_of(map(node_of, items))


def to_list(node: Node | None) -> list[str]:
    """The strings of a list that is in memory. Anything else has none."""
    if node is None:
        return []
    if node.children is not None:
        return [text for _, child in node.items() for text in to_list(child)]
    if node.dtype != "string":
        return []
    try:
        return atoms.unpack(node, bytes(node.data))
    except UnicodeDecodeError:
        return []


def is_utf8(text: str) -> bool:
    """For text that was decoded with surrogateescape."""
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)


def _decoded(value: Any) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value
