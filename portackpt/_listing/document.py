"""A checkpoint as JSON. docs/command-line.md promises its fields: add to them, never change one."""

from __future__ import annotations

import json
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

from .._format import paths
from .._format.file import File
from .._format.node import METADATA, Node
from .facts import describe
from .values import SPELLED, is_small_value, value_of

_VERSIONS = ("format_version", "portackpt_version", "torch_version")


def document(file: File) -> Iterator[str]:
    """Its lines, with one for each entry. Only ASCII, so that they are safe on any terminal."""
    stored = file.root.get(METADATA)
    head = {
        "file": file.name,
        **{name: file.root.attrs.get(name) for name in _VERSIONS},
        "metadata": {} if stored is None else value_of(file, stored, METADATA),
    }
    yield json.dumps(head)[:-1] + ', "entries": ['
    entries = _Entries(file)
    separator = " "
    for path, node in paths.walk(file.root):
        yield separator + entries.line(path, node)
        separator = ","
    yield f'], "tensors": {entries.tensors}, "nbytes": {entries.nbytes}}}'


class _Entries:
    """Written by hand, since `json.dumps` would take all the time that `inspect` has."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._homes: dict[Node, str] = {}
        self._fields: dict[tuple[Any, ...], str] = {}
        self.tensors = self.nbytes = 0

    def line(self, path: str, node: Node) -> str:
        quoted, attrs = _quoted(path), node.attrs
        home = self._homes.setdefault(node, quoted)
        is_first = home is quoted
        value = ""
        if node.children is None and "type" not in attrs:
            shape, nbytes, is_tensor = str(list(node.shape)), str(node.nbytes), True
            stored = node.nbytes
        else:
            is_tensor, is_leaf = node.is_tensor, node.is_leaf
            extents = describe(node).shape if is_leaf else None
            stored = sum(part.nbytes for part in paths.datasets(node)) if is_leaf else 0
            shape = "null" if extents is None else str(list(extents))
            nbytes = str(stored) if is_leaf else "null"
            if is_small_value(node) or node.type in SPELLED:
                value = f', "value": {json.dumps(value_of(self._file, node, path))}'
        if is_first:
            self.tensors += is_tensor
            self.nbytes += stored
        return (
            f'{{"path": {quoted}, {self._shared_fields(node)}, "shape": {shape}, '
            f'"nbytes": {nbytes}, "tied_to": {"null" if is_first else home}{value}}}'
        )

    def _shared_fields(self, node: Node) -> str:
        key = (node.dtype, *node.attrs.items())
        if key not in self._fields:
            kind, dtype, _, device, class_name = describe(node)
            fields = {"type": kind, "class_name": class_name, "dtype": dtype, "device": device}
            self._fields[key] = json.dumps(fields)[1:-1]
        return self._fields[key]
