"""A checkpoint as JSON. docs/command-line.md promises its fields: add to them, never change one."""

from __future__ import annotations

import json
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

from .._format import paths
from .._format.file import File
from .._format.node import METADATA, Node
from .facts import describe, size_of
from .values import SPELLED, is_small_value, value_of

_VERSIONS = ("format_version", "portackpt_version", "torch_version")


def document(file: File) -> Iterator[str]:
    """Its lines, with one for each entry. Only ASCII, so that they are safe on any terminal."""
    stored = file.root.get(METADATA)
    opening = {
        "file": file.name,
        **{name: file.root.attrs.get(name) for name in _VERSIONS},
        "metadata": {} if stored is None else value_of(file, stored, METADATA),
    }
    yield json.dumps(opening)[:-1] + ', "entries": ['
    # Entries are put together from pieces, since `json.dumps` takes all the time `inspect` has.
    homes: dict[Node, str] = {}
    heads: dict[tuple[Any, ...], tuple[str, bool]] = {}
    tensors = nbytes = 0
    separator, attrs, dtype, head, is_tensor = " ", None, "", "", False
    for path, node in paths.walk(file.root):
        if node.attrs is not attrs or node.dtype != dtype:  # neighbours often share both
            attrs, dtype = node.attrs, node.dtype
            key = dtype, attrs.get("type"), attrs.get("class"), attrs.get("device")
            if "dtype" in attrs or key not in heads:
                heads[key] = _head(node), node.is_tensor
            head, is_tensor = heads[key]
        if node.children is None and is_tensor:
            size, tail = node.nbytes, f'"shape": {[*node.shape]}, "nbytes": {node.nbytes}'
        else:
            size, tail = _tail(file, node, path, is_tensor)
        quoted, home = _quoted(path), homes.get(node, "null")
        if home == "null":
            homes[node] = quoted
            tensors += is_tensor
            nbytes += size
        yield f'{separator}{{"path": {quoted}, {head}, {tail}, "tied_to": {home}}}'
        separator = ","
    yield f'], "tensors": {tensors}, "nbytes": {nbytes}}}'


def _head(node: Node) -> str:
    facts = describe(node)._asdict()
    return json.dumps({name: value for name, value in facts.items() if name != "shape"})[1:-1]


def _tail(file: File, node: Node, path: str, is_tensor: bool) -> tuple[int, str]:
    """The size of what is no dense tensor, and its fields that vary."""
    if node.children is not None and not is_tensor:
        size, tail = 0, '"shape": null, "nbytes": null'
        has_value = node.attrs.get("type") in SPELLED
    else:
        size, shape = size_of(node), describe(node).shape
        tail = f'"shape": {"null" if shape is None else [*shape]}, "nbytes": {size}'
        has_value = is_small_value(node)
    if has_value:
        tail += f', "value": {json.dumps(value_of(file, node, path))}'
    return size, tail
