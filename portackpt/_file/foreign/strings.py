"""HDF5's strings, of fixed or variable length, as `str` and lists of them."""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np

from .. import atoms
from ..node import Node


def read(dataset: Any) -> Node:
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
