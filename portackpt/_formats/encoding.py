"""Turns what a file holds into the nodes that `save` would have made of it."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import numpy as np

from .. import _core
from .._engine import registry
from .._engine.encode import Encoder, SavePhase
from .._engine.kind import Atom, Kind, Parts
from .._file import atoms, dtypes, paths, strides
from .._file.node import TENSORS, VALUE, Node
from .._file.writer import InMemory, Streamed
from .blobs import Blob
from .described import Composite, Contents, Group, Tensor, Text, View
from .pickles.resolver import Resolver

_CONSTANTS = (str, bytes, int, tuple, frozenset)
_SMALL = 128  # bytes of a constant that is stored anew at each use, as `save` does


class _Described(Atom):
    name = "dict"


class _Encoder(Encoder):
    def __init__(self, resolver: Resolver) -> None:
        super().__init__()
        self._resolver = resolver
        self._constants: dict[int, tuple[Node, Any]] = {}
        self._tensors: dict[View | Composite, Node] = {}
        self.agenda.add(SavePhase.END, self._note_overlaps)

    def link(self, group: Node, name: str, obj: Any, path: str) -> None:
        self._resolver.spend(1)
        obj = self._resolver.value(obj)
        if isinstance(obj, Text):
            self.attach(group, name, atoms.text(obj.type, obj.text))
        elif isinstance(obj, Tensor):
            self.attach(group, name, self._ready(obj, path) or self._tensor(obj, path))
        elif isinstance(obj, Group):
            self.attach(group, name, self._ready(obj, path) or self._group(obj, path))
        elif id(obj) in self._constants:
            self.attach(group, name, self._constants[id(obj)][0])
        else:
            super().link(group, name, obj, path)
            node: Any = group.get(name)
            is_large = type(obj) in _CONSTANTS and sys.getsizeof(obj) > _SMALL
            if is_large and node.type != "reference":
                self._constants[id(obj)] = node, obj

    def _packed(self, kind: Kind, obj: Any, parts: Parts) -> Node | None:
        """Packing would copy a long text for each of its uses."""
        texts = [item for item in parts.items.values() if type(item) is str]
        if sum(map(len, texts)) > _SMALL * len(texts) + sum(map(len, set(texts))):
            return None
        return super()._packed(kind, obj, parts)

    def _group(self, described: Group, path: str) -> Node:
        with self.group(_Described(), described, path) as node:
            node.attrs = described.attrs
            is_sequence = registry.BY_NAME.get(node.type, Kind).sequence
            self.fill(node, Parts(described.items, described.extras), path, sequence=is_sequence)
        return node

    def _tensor(self, tensor: Tensor, path: str) -> Node:
        flags = {"parameter": tensor.is_parameter, "requires_grad": tensor.requires_grad}
        attrs: dict[str, Any] = {name: 1 for name, is_set in flags.items() if is_set}
        is_new = tensor.values not in self._tensors
        node = self._values(tensor, attrs)
        extras = {} if tensor.state is None else {"state": tensor.state}
        if not is_new or tensor.class_name or tensor.attributes or extras:
            attrs = {"type": "tensor_object", **attrs}
            attrs.update({"class": tensor.class_name} if tensor.class_name else {})
            node = Node(attrs, {}, data=node)
            above, _, name = (path or VALUE).rpartition("/")
            home = paths.join(paths.join(above, TENSORS), name)
            self.agenda.add(
                SavePhase.PARTS, self.fill, node, Parts(tensor.attributes, extras), home
            )
        return self.remember(tensor, node, path)

    def _values(self, tensor: Tensor, flags: dict[str, Any]) -> Node:
        values, attrs = tensor.values, {"device": tensor.device, **tensor.family, **flags}
        if values in self._tensors:
            return self._tensors[values]
        if isinstance(values, Composite):
            parts = {name: self._values(part, {}) for name, part in values.parts.items()}
            return self._tensors.setdefault(values, Node({**values.attrs, **attrs}, parts))
        attrs.update(
            {"strides": values.strides} if values.strides and tensor.has_own_strides else {}
        )
        node = Node(attrs, None, values.dtype, values.shape, values.nbytes, values)
        return self._tensors.setdefault(values, node) if node.nbytes else node

    def _note_overlaps(self) -> None:
        dense = [(view, node) for view, node in self._tensors.items() if isinstance(view, View)]

        def element_of(index: int) -> tuple[int, bool]:
            view = dense[index][0]
            return dtypes.item_size(view.dtype), view.is_conjugated or view.is_negated

        places = [(id(view.blob), view.start, view.end) for view, _ in dense]
        for index, (storage, offset) in strides.overlaps(places, element_of).items():
            node = dense[index][1]
            node.attrs = {**node.attrs, "storage": storage, "storage_offset": offset}


def nodes_of(contents: Contents, resolver: Resolver) -> tuple[list[Node], dict[int | None, View]]:
    """Every node, after its children and without an id, and each dataset's bytes by its place."""
    nodes: dict[Node, None] = {}

    def add(node: Node) -> None:
        for child in (node.children or {}).values():
            if child not in nodes:
                add(child)
        nodes[node] = None

    add(root := _Encoder(resolver).encode(contents.tree, dict(contents.metadata) or None))
    # The versions that the encoder notes are this process's, not those that wrote the file.
    root.attrs = {name: each for name, each in root.attrs.items() if name != "torch_version"}
    views: dict[int | None, View] = {
        place: _view_of(node) for place, node in enumerate(nodes) if node.children is None
    }
    return list(nodes), views


def _view_of(node: Node) -> View:
    data = node.data
    if isinstance(data, View):
        return data
    if isinstance(data, Streamed):
        data = np.concatenate(list(data.pieces()))
    blob = Blob.of(data.owner if isinstance(data, InMemory) else data)
    is_array = node.dtype in _core.DTYPES
    return View(blob, node.dtype, node.shape) if is_array else View(blob, "uint8", (blob.size,))


class _Nowhere:
    def write_at(self, offset: int, data: bytes) -> int:
        return len(data)


def finish(nodes: list[Node]) -> None:
    """Holds them to the format's limits, and makes them as those of a file that is being read."""
    with contextlib.closing(_core.Writer(_Nowhere(), False, _core.BLOCK_SIZE)) as writer:
        awaited = writer.add(nodes[-1], False)
    for node in (*awaited, *(node for node in nodes if node.children is None and not node.nbytes)):
        node.data = None if node.nbytes else b""
    for place, node in enumerate(nodes):
        node.id = place
