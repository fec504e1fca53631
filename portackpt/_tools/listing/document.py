"""A checkpoint as JSON.

docs/reference/command-line.md promises its fields: add to them, never change one.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

from ..._file import paths
from ..._file.file import File
from ..._file.node import METADATA, Node
from .facts import base_problem, describe, size_of
from .values import SPELLED, is_small_value, value_of

_VERSIONS = ("format_version", "portackpt_version", "torch_version")


def document(
    file: File, entries: Iterable[tuple[str, Node]], stats: Iterable[object] | None = None
) -> Iterator[str]:
    """A line for each entry, and for each tensor's statistics. ASCII is safe on a terminal."""
    stored = file.root.get(METADATA)
    opening: dict[str, object] = {
        "file": file.name,
        **{name: file.root.attrs.get(name) for name in _VERSIONS},
        "metadata": {} if stored is None else value_of(file, stored, METADATA),
    }
    if base := file.facts.base:
        opening["base"] = {"name": base.name, "sha256": base.digest, "problem": base_problem(file)}
    yield json.dumps(opening)[:-1] + ', "entries": ['
    # Entries are put together from pieces, since `json.dumps` takes all the time `inspect` has.
    homes: dict[Node, str] = {}
    heads: dict[tuple[Any, ...], str] = {}
    known: dict[tuple[Any, ...], tuple[str, int, bool]] = {}
    tensors = nbytes = 0
    separator = " "
    for path, node in entries:
        likeness = id(node.attrs), node.dtype, node.shape  # equal attributes are mostly shared
        if (found := known.get(likeness)) is None:
            found = _fields(file, node, path, heads)
            if node.is_dense or not (node.is_leaf or node.type in SPELLED):
                known[likeness] = found
        fields, size, is_tensor = found
        if base and node.is_leaf:
            in_base = any(each.id in file.facts.in_base for each in paths.datasets(node))
            fields += f', "in_base": {json.dumps(in_base)}'
        if file.facts.is_compressed and node.is_leaf:
            fields += f', "stored_nbytes": {file.stored_size(paths.datasets(node))}'
        quoted, home = _quoted(path), homes.get(node, "null")
        if home == "null":
            homes[node] = quoted
            tensors += is_tensor
            nbytes += size
        yield f'{separator}{{"path": {quoted}, {fields}, "tied_to": {home}}}'
        separator = ","
    if stats is not None:
        yield '], "stats": ['
        yield from (("," if n else " ") + json.dumps(each) for n, each in enumerate(stats))
    yield f'], "tensors": {tensors}, "nbytes": {nbytes}}}'


def _fields(
    file: File, node: Node, path: str, heads: dict[tuple[Any, ...], str]
) -> tuple[str, int, bool]:
    """All but the path and the tie, then the node's size and whether it is a tensor."""
    get = node.attrs.get
    key = node.dtype, get("type"), get("class"), get("device"), get("dtype")
    if key not in heads:
        facts = describe(node)
        del facts["shape"]
        heads[key] = json.dumps(facts)[1:-1]
    if node.is_dense:
        return f'{heads[key]}, "shape": {[*node.shape]}, "nbytes": {node.nbytes}', node.nbytes, True
    if node.is_leaf:
        size, shape = size_of(node), describe(node)["shape"]
        fields = f'{heads[key]}, "shape": {"null" if shape is None else [*shape]}, "nbytes": {size}'
    else:
        size, fields = 0, f'{heads[key]}, "shape": null, "nbytes": null'
    if is_small_value(node) or (not node.is_leaf and node.type in SPELLED):
        fields += f', "value": {json.dumps(value_of(file, node, path))}'
    return fields, size, node.is_tensor
