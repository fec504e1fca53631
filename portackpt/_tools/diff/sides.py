"""What one file has at a path, in the terms in which two are compared."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._errors import naming
from ..._file import atoms
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import (
    KEYS,
    METADATA,
    OBJECT,
    OF_THE_FILE,
    POSITION,
    SEQUENCES,
    TENSORS,
    VALUE,
    Node,
)
from ..listing.facts import size_of
from ..listing.labels import ARRAYS, kind_of, size_text
from ..listing.values import SPELLED, WRAPPERS, decoding, is_small_value, preview

_FLAGS = ("parameter", "requires_grad")
# The kind shows the first two. The number of a storage, and who wrote a file, mean nothing here.
_UNCOMPARED = OF_THE_FILE | {"dtype", "shape", "storage", "torch_version"}
# The last three list a module's members, which its paths show too.
_NO_SETTINGS = frozenset(
    {KEYS, METADATA, OBJECT, POSITION, TENSORS, VALUE, ".parameters", ".buffers", ".modules"}
)


class Side(NamedTuple):
    file: File
    node: Node
    record: Node | None = None
    # For a prefix that some dotted keys of `node` share: their values, by the rest of each key.
    gathered: dict[str, Side] | None = None

    @property
    def is_array(self) -> bool:
        return self.node.children is None and self.node.attrs.get("type", "ndarray") in ARRAYS

    @property
    def holds_items(self) -> bool:
        return not self.node.is_leaf or self.node.type in SEQUENCES

    def content(self, path: str) -> object:
        """Of a dataset. Writers may pad a text as they like."""
        file, node = self.file, self.node
        with naming(file.name):
            return file.text(node, path) if node.dtype == "string" else file.raw(node)

    def attributes(self) -> dict[str, Any]:
        attrs = {name: value for name, value in self.node.attrs.items() if name not in _UNCOMPARED}
        attrs["type"] = self.node.type
        if self.node.is_tensor:
            own = (self.record or self.node).attrs
            attrs |= {name: bool(own.get(name)) for name in _FLAGS}
            attrs |= {"device": attrs.get("device", "cpu"), "class": own.get("class")}
        return attrs

    def child(self, name: str) -> Side | None:
        node = self.node.get(name)
        return None if node is None else Side(self.file, node, self.node.record(name))

    def items(self, path: str) -> dict[str, Side]:
        """Of a group, or of a packed sequence."""
        file, node = self.file, self.node
        if self.gathered is not None:
            return self.gathered
        if node.children is not None:
            return {name: Side(file, child, node.record(name)) for name, child in node.items()}
        with naming(file.name), decoding(node, path):
            values = atoms.unpack(node, file.raw(node))
        return {str(i): Side(file, _atom(value)) for i, value in enumerate(values)}

    def settings(self) -> dict[str, Side]:
        """What no path goes through: reserved children, and the parts of an object."""
        file, node = self.file, self.node
        found = {
            name: Side(file, child, node.record(name))
            for name, child in (node.children or {}).items()
            if name[0] == "." and name not in _NO_SETTINGS
        }
        parts = self.record or node.get(OBJECT)
        if parts is None:
            return found
        if parts.children is None:
            return {**found, OBJECT: Side(file, parts)}
        return found | {
            name: Side(file, child, parts.record(name))
            for name, child in parts.children.items()
            if name not in _NO_SETTINGS
        }

    def unwrapped(self) -> Side:
        """An object's state dict, where that lies one reserved name further down."""
        value = self.child(VALUE)
        return value if value and sum(1 for _ in self.node.items()) == 1 else self

    def followed(self, path: str) -> Side:
        if self.node.type != "reference":
            return self
        with naming(self.file.name):
            found = Entry(self.file, self.node, path).referent()
        return Side(self.file, found.stored, found.record)

    def described(self, path: str) -> str:
        node = self.node
        if is_small_value(node) or node.type in SPELLED or node.type in WRAPPERS:
            return f"{kind_of(node)} {self.preview(path)}"
        return f"{kind_of(node)} ({size_text(size_of(node))})"

    def preview(self, path: str) -> str:
        with naming(self.file.name):
            return preview(self.file, self.node, path)


def _atom(value: Any) -> Node:
    node = atoms.ENCODERS[type(value)](value)
    node.data = bytes(node.data)
    return node
