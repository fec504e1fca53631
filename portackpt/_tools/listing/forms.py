"""A tree without its values. Parts that look alike get one Form, which is what lets them fold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..._file import dtypes, paths
from ..._file.node import SEQUENCES, TENSOR_GROUPS, VALUE, Node
from .facts import kind_of, size_of, size_text
from .values import SPELLED, WRAPPERS, is_small_value

_NONE: dict[str, Form] = {}
_IN_BASE = {None: "", False: "in the base", True: "changed from the base"}


class Form:
    """`nbytes` leaves out small plain values, and whatever was met earlier under another path."""

    __slots__ = ("children", "device", "in_base", "is_tie", "is_value", "kind", "nbytes", "size")

    def __init__(
        self, kind: str, device: str = "", nbytes: int = 0, in_base: bool | None = None
    ) -> None:
        self.in_base = _IN_BASE[in_base]
        self.kind, self.device, self.nbytes = kind, device, nbytes
        self.size = size_text(nbytes) if nbytes else ""
        self.children = _NONE
        self.is_value = False  # it can be shown without reading any of the file's data
        self.is_tie = False


class Forms:
    """Those of one tree, whose top lies at `path`. `in_base` is as in a file's `Facts`."""

    def __init__(
        self, top: Node, path: str, in_base: Mapping[int | None, bool] | None = None
    ) -> None:
        self.tensors = 0
        self._path, self._in_base = path, in_base or {}
        self._known: dict[tuple[Any, ...], Form] = {}
        self._parents: dict[Node, Node] = {}
        self._names: dict[Node, dict[Node, str]] = {}
        self._top = top
        self.top = self._of(top)

    def home(self, node: Node) -> str:
        """The first path that leads to a node. Few are asked for, so none is kept."""
        if node is self._top:
            return self._path
        parent = self._parents[node]
        if parent not in self._names:
            self._names[parent] = {child: name for name, child in reversed([*parent.items()])}
        above, name = self.home(parent), self._names[parent][node]
        return above if name == VALUE else paths.join(above, name)

    def _of(self, node: Node) -> Form:
        attrs, known, parents, in_base = node.attrs, self._known, self._parents, self._in_base
        kind = attrs.get("type")
        if node.children is None or kind in TENSOR_GROUPS:
            return self._leaf(node)
        children = {}
        for name, child in node.items():
            if child in parents:
                form = self._tie(child)
            elif child.children is None and "type" not in child.attrs:
                # What `_leaf` would do, but this is where the time of `inspect` goes.
                self.tensors += 1
                key = (
                    child.dtype,
                    child.shape,
                    child.attrs.get("device", "cpu"),
                    in_base.get(child.id),
                )
                if (found := known.get(key)) is None:
                    text = dtypes.describe(child.dtype, child.shape)
                    found = known[key] = Form(text, str(key[2]), child.nbytes, key[3])
                form, parents[child] = found, node
            else:
                form, parents[child] = self._of(child), node
            children[name] = form
        likeness = kind, attrs.get("class"), *children, *children.values()
        return known.get(likeness) or known.setdefault(likeness, _group(node, children))

    def _leaf(self, node: Node) -> Form:
        self.tensors += node.is_tensor
        is_value = is_small_value(node)
        nbytes = 0 if is_value else size_of(node)
        parts = paths.datasets(node) if self._in_base else ()
        in_base = max((self._in_base[n.id] for n in parts if n.id in self._in_base), default=None)
        key = kind_of(node), _device(node), nbytes, in_base, is_value
        if key not in self._known:
            self._known[key] = Form(*key[:4])
            self._known[key].is_value = is_value
        return self._known[key]

    def _tie(self, node: Node) -> Form:
        key = (kind_of(node), _device(node), ...)
        if key not in self._known:
            self._known[key] = Form(*key[:2])
            self._known[key].is_tie = True
        return self._known[key]


def _device(node: Node) -> str:
    return node.device if node.is_tensor else ""


def _group(node: Node, children: dict[str, Form]) -> Form:
    # A class's full name would widen every row.
    short = kind_of(node).rpartition(".")[2]
    form = Form(short, "", sum([child.nbytes for child in children.values()]))
    kind = node.type
    is_one_line = kind in SEQUENCES or kind in SPELLED or kind in WRAPPERS
    form.is_value = is_one_line and all(c.is_value and n[0] != "." for n, c in children.items())
    if not form.is_value:
        form.children = children
    return form
