"""A tree without its values. Parts that look alike get one Form, which is what lets them fold."""

from __future__ import annotations

from typing import Any

from .._format import dtypes
from .._format.node import TENSOR_GROUPS, VALUE, Node
from .facts import size_of
from .labels import SEQUENCES, kind_of, size_text
from .values import SPELLED, WRAPPERS, is_small_value


class Form:
    """`nbytes` leaves out small plain values, and whatever was met earlier under another path."""

    __slots__ = ("children", "device", "is_tie", "is_value", "kind", "nbytes", "size")

    def __init__(self, kind: str, device: str = "", nbytes: int = 0) -> None:
        self.kind, self.device, self.nbytes = kind, device, nbytes
        self.size = size_text(nbytes) if nbytes else ""
        self.children: dict[str, Form] = {}
        self.is_value = False  # it can be shown without reading any of the file's data
        self.is_tie = False


class Forms:
    def __init__(self) -> None:
        self.tensors = 0
        self._known: dict[tuple[Any, ...], Form] = {}
        self._homes: dict[Node, tuple[str, str]] = {}

    def home(self, node: Node) -> str:
        """The first path that led to a node."""
        return "".join(self._homes[node])

    def of(self, node: Node, name: str = "", prefix: str = "") -> Form:
        """This runs once for every path, so the usual cases make few calls."""
        if node in self._homes:
            return self._tie(node)
        self._homes[node] = prefix, name
        attrs = node.attrs
        if node.children is None and "type" not in attrs:
            self.tensors += 1
            key = node.dtype, node.shape, attrs.get("device", "cpu")
            form = self._known.get(key)
            if form is None:
                kind = dtypes.describe(node.dtype, node.shape)
                form = self._known[key] = Form(kind, str(key[2]), node.nbytes)
            return form
        if node.children is None or attrs.get("type") in TENSOR_GROUPS:
            return self._leaf(node)
        below = f"{prefix}{name}/" if name else prefix
        children = {
            name: self.of(child, "" if name == VALUE else name, below)
            for name, child in node.items()
        }
        likeness = attrs.get("type"), attrs.get("class"), *children.items()
        form = self._known.get(likeness)
        if form is None:
            form = self._known[likeness] = _group(node, children)
        return form

    def _leaf(self, node: Node) -> Form:
        self.tensors += node.is_tensor
        is_value = is_small_value(node)
        nbytes = 0 if is_value else size_of(node)
        key = kind_of(node), _device(node), nbytes, is_value
        if key not in self._known:
            self._known[key] = Form(*key[:3])
            self._known[key].is_value = is_value
        return self._known[key]

    def _tie(self, node: Node) -> Form:
        key = (kind_of(node), _device(node), ...)
        if key not in self._known:
            self._known[key] = Form(*key[:2])
            self._known[key].is_tie = True
        return self._known[key]


def _device(node: Node) -> str:
    return str(node.attrs.get("device", "cpu")) if node.is_tensor else ""


def _group(node: Node, children: dict[str, Form]) -> Form:
    # A class's full name would widen every row.
    short = kind_of(node).rpartition(".")[2]
    form = Form(short, "", sum([child.nbytes for child in children.values()]))
    kind = node.type
    is_one_line = kind in SEQUENCES or kind in SPELLED or kind in WRAPPERS
    form.is_value = is_one_line and all(each.is_value for each in children.values())
    if not form.is_value:
        form.children = children
    return form
