"""Turns a tree of objects into a tree of nodes.

The paths that users see are made first. What only rebuilding needs follows, once everything that
has a path is in its place. There, whatever is stored already is referred to by its path, so no link
can close a cycle and HDF5 tools show each tensor under the name that users know; and a value that
cannot be stored leaves a marker instead of failing the save.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import _core
from .._errors import LimitError, UnsupportedError
from .._format import atoms, names, paths
from .._format.node import KEYS, METADATA, OBJECT, TENSORS, VALUE, Node
from .._rng import RNG
from .._tensors import identity
from .._tensors.identity import PLAIN_CLASSES
from .._tensors.writing import InMemory
from .._tree import arrays, containers, fields, registry, screening, trust
from .._tree.keys import KeyLimits
from .._tree.kind import Kind, Parts, Unstorable
from .._tree.modules import unwrap
from . import state_views
from .exclusion import Exclusion
from .tensors import TensorTable, is_record
from .tolerance import Tolerance

_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)


class Encoder:
    def __init__(self, exclude: str | Iterable[str] = ()) -> None:
        self.tensors = TensorTable()
        self.exclusion = Exclusion(exclude)
        self.hidden = False
        self.optimizers: list[tuple[Node, Any, str]] = []
        self._tolerance = Tolerance.NOTHING
        # It holds each object, so that the id stays that object's own.
        self._memo: dict[int, tuple[Node, str, Any]] = {}
        self._open: set[Node] = set()
        self._later: deque[Callable[[], None]] = deque()
        self._state_values: dict[str, Any] = {}
        self._key_limits = KeyLimits()
        self._markers: dict[Node, tuple[Any, Unstorable]] = {}
        self._met_again: set[tuple[Node, Tolerance]] = set()

    def encode(self, obj: Any, metadata: Any = None) -> Node:
        """The root group."""
        root = Node({"type": "value"}, {})
        self.link(root, VALUE, obj, "")
        top = root.get(VALUE)
        if top is not None and not top.is_leaf:
            root = top
        state_views.add_optimizer_states(self, root)
        self.add_metadata(root, metadata)
        self.finish(root)
        return root

    def add_metadata(self, root: Node, metadata: Any) -> None:
        if metadata is not None:
            self._open.add(root)  # the metadata may hold the tree itself
            self.link(root, METADATA, metadata, METADATA)
            self._open.remove(root)

    def finish(self, root: Node) -> None:
        self.exclusion.check_ties(self.known)
        self.hidden = True
        with self.tolerating(Tolerance.ANYTHING):
            while self._later:
                self._later.popleft()()
        self.hidden = False
        self.exclusion.check_all_matched(root)
        self.tensors.note_overlaps()
        root.attrs = {**root.attrs, "torch_version": str(torch.__version__)}

    def known(self, obj: Any) -> tuple[Node, str] | None:
        """The node of an object that has one, and where it was first stored."""
        entry = self._memo.get(id(obj))
        return entry[:2] if entry else None

    @contextlib.contextmanager
    def tolerating(self, tolerance: Tolerance) -> Iterator[None]:
        before = self._tolerance
        self._tolerance = max(before, tolerance)
        try:
            yield
        finally:
            self._tolerance = before

    def link(self, group: Node, name: str, obj: Any, path: str) -> None:
        """Store `obj` as a child of `group`, unless it is excluded."""
        if self.exclusion.active and self.exclusion.leaves_out(path, obj):
            return
        try:
            node = self._node(obj, path)
        except Unstorable as why:
            node = self._marker(obj, path, why)
        self.attach(group, name, node)

    def attach(self, group: Node, name: str, node: Node) -> None:
        children: Any = group.children
        if is_record(node):
            children.setdefault(TENSORS, Node({}, {})).children[name] = node
            node = node.data
        children[name] = node

    def _marker(self, obj: Any, path: str, why: Unstorable) -> Node:
        is_function = isinstance(obj, _FUNCTIONS) and self._tolerance is Tolerance.FUNCTIONS
        if self._tolerance is Tolerance.ANYTHING or is_function:
            marker = atoms.text("unsupported", str(why))
            self._markers[marker] = obj, why
            return marker
        path = paths.logical(path)
        leave_out = f"leave it out with exclude=[{path!r}], or " if path else ""
        raise UnsupportedError(
            f"{paths.shown(path)} is {why}; {leave_out}say how to store its class with "
            "portackpt.register"
        ) from why.__cause__

    def _meet_markers_again(self, node: Node, path: str) -> None:
        """A marker that was good enough at a container's first path may not be at this one."""
        if node in self._markers:
            obj, why = self._markers[node]
            self._marker(obj, path, why)
        elif (node, self._tolerance) not in self._met_again:
            self._met_again.add((node, self._tolerance))
            kind = registry.BY_NAME.get(node.type)
            if node.children and kind is not None and not kind.has_state_view:
                for name, child in node.children.items():
                    self._meet_markers_again(child, paths.join(path, name))

    def _node(self, obj: Any, path: str) -> Node:
        if encode := atoms.ENCODERS.get(type(obj)):
            return self._plain_value(obj, path, encode)
        if entry := self._memo.get(id(obj)):
            node = entry[0]
            if self.hidden or node in self._open:
                return atoms.text("reference", entry[1])
            if self._markers and self._tolerance is not Tolerance.ANYTHING:
                self._meet_markers_again(node, path)
            return node
        if self.hidden and self.exclusion.was_left_out(obj):
            raise Unstorable("excluded from the file")
        if isinstance(obj, torch.Tensor):
            try:
                return self._tensor(obj, path)
            except Unstorable:
                if type(obj) not in registry.REGISTERED:
                    raise
        if isinstance(obj, torch.nn.Module) and (inner := unwrap(obj)) is not obj:
            return self._node(inner, path)
        if arrays.is_numeric(obj):
            return self._array(obj, path)
        kind = registry.kind_of(obj)
        if kind is None:
            if obj is RNG and not self.hidden:
                raise UnsupportedError(
                    f"{paths.shown(path)} is the class RNG, which has no state; write RNG()"
                )
            return _by_name(obj)
        if kind.has_state_view:
            return state_views.encode(self, kind, obj, path)
        parts = kind.split(obj)
        if kind is not containers.DICT:
            _check_loadable(kind, obj, parts)
        if isinstance(kind, containers.Set):
            self._key_limits.check(parts.items.values(), path)
        packed = self._packed(kind, obj, parts, path)
        if packed is not None:
            return packed
        with self.group(kind, obj, path, remember=_is_stored_once(kind, parts)) as node:
            self.fill(node, parts, path, sequence=kind.sequence)
        return node

    def _plain_value(self, obj: Any, path: str, encode: Callable[[Any], Node]) -> Node:
        """Under `.object`, a value of the state dict is referred to, so that an edit reaches it."""
        if self.hidden:
            twin = paths.logical(path)
            if twin in self._state_values and self._state_values[twin] is obj:
                return atoms.text("reference", twin)
        elif self._tolerance is Tolerance.FUNCTIONS:
            self._state_values[path] = obj
        return encode(obj)

    def _tensor(self, tensor: torch.Tensor, path: str) -> Node:
        screening.check_attributes(type(tensor), identity.attributes_of(tensor))
        node = self.tensors.node(tensor, path)
        self._memo[id(tensor)] = node, path, tensor
        if is_record(node):
            above, _, name = (path or VALUE).rpartition("/")
            home = paths.join(paths.join(above, TENSORS), name)
            attributes = Parts(dict(identity.attributes_of(tensor)), {})
            self._later.append(functools.partial(self.fill, node, attributes, home))
        return node

    def _array(self, array: Any, path: str) -> Node:
        node = arrays.to_node(array)
        if node.data is array and array.flags.c_contiguous:
            node.data = InMemory(array.ctypes.data, array)
        if node.type == "ndarray":
            self._memo[id(array)] = node, path, array
        return node

    def _packed(self, kind: Kind, obj: Any, parts: Parts, path: str) -> Node | None:
        if not kind.sequence or parts.extras or kind.class_of(obj):
            return None
        lists_names = self.hidden and type(parts.items.get(0)) is str
        if len(parts.items) < atoms.SHORTEST_PACKED and not lists_names:
            return None
        node = atoms.pack(kind.name, list(parts.items.values()))
        if node is not None and kind.mutable:
            self._memo[id(obj)] = node, path, obj
        return node

    @contextlib.contextmanager
    def group(self, kind: Kind, obj: Any, path: str, *, remember: bool = True) -> Iterator[Node]:
        """The group of `obj`. Until the block ends, reaching `obj` again makes a reference."""
        if path.count("/") + 1 >= _core.MAX_DEPTH:
            raise LimitError(
                f"{path[:60]}... is nested more than {_core.MAX_DEPTH} levels deep; "
                "flatten the tree"
            )
        attrs = {} if kind.name == "dict" else {"type": kind.name}
        if cls := kind.class_of(obj):
            attrs["class"] = trust.full_name(cls)
        node = Node(attrs, {})
        if remember:
            self._memo[id(obj)] = node, path, obj
        self._open.add(node)
        yield node
        self._open.remove(node)

    def fill(self, node: Node, parts: Parts, path: str, *, sequence: bool = False) -> None:
        prefix = f"{path}/" if path else ""
        children: Any = node.children
        keys = list(parts.items)
        spelled = list(map(str, keys)) if sequence else names.names_of(keys)
        if not sequence and spelled != keys:
            self._key_limits.check([k for k in keys if names.name_of(k) is None], path)
        quick, memo, usual = not self.exclusion.active, self._memo, self.tensors.usual
        for name, key, child in zip(spelled, keys, list(parts.items.values()), strict=True):
            is_new = quick and type(child) in PLAIN_CLASSES and id(child) not in memo
            if is_new and (made := usual(child)) is not None:
                children[name] = made
                memo[id(child)] = made, prefix + name, child
            else:
                self.link(node, name, child, prefix + name)
            if name not in children:
                if sequence:  # the other items keep their places
                    children[name] = atoms.ENCODERS[type(None)](None)
            elif name.startswith("@="):
                unspelled = children.setdefault(KEYS, Node({}, {}))
                self.link(unspelled, name, key, f"{prefix}{KEYS}/{name}")
        for name, extra in parts.extras.items():
            self.link(node, f".{name}", extra, f"{prefix}.{name}")

    def add_parts_later(self, node: Node, kind: Kind, obj: Any, path: str) -> None:
        def add() -> None:
            registered = registry.REGISTERED.get(type(obj))
            try:
                parts = (registered or kind).split(obj)
            except Unstorable as why:
                self.attach(node, OBJECT, atoms.text("unsupported", str(why)))
                return
            group = Node({"type": "registered"} if registered else {}, {})
            self.attach(node, OBJECT, group)
            self.fill(group, parts, paths.join(path, OBJECT))

        self._later.append(add)


def _check_loadable(kind: Kind, obj: Any, parts: Parts) -> None:
    fields.check_sizes(kind.name, parts)
    screening.screen(kind.name, type(obj), parts)


def _is_stored_once(kind: Kind, parts: Parts) -> bool:
    """Python shares equal constants as it pleases, and that must not show in the file."""
    if kind.mutable or kind.keeps_identity:
        return True
    return not kind.opaque and any(type(v) not in atoms.ENCODERS for v in parts.items.values())


def _by_name(obj: Any) -> Node:
    if isinstance(obj, torch.device):
        return atoms.text("device", str(obj))
    if isinstance(obj, registry.TORCH_CONSTANTS):
        return atoms.text("torch_constant", str(obj).removeprefix("torch."))
    if isinstance(obj, type):
        return atoms.text("callable", trust.full_name(obj))
    if isinstance(obj, _FUNCTIONS):
        return atoms.text("callable", trust.function_name(obj))
    raise Unstorable(f"a {type(obj).__name__}")
