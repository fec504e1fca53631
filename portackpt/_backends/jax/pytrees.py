"""Classes that are registered with JAX as pytrees. Their key paths are their paths."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from jax import tree_util

from ..._engine import registry, trust
from ..._engine.capabilities import ReadsOtherTypes
from ..._engine.encode import Encoder, Encodes, Markers
from ..._engine.findings import TAKE_SHAPE, Kept, Lost, Refusal, describe, mismatch
from ..._engine.kind import Kind, Parts, Unstorable
from ..._engine.leaf import Leaf
from ..._engine.planner import Child, Matches, Planner
from ..._engine.registry import is_unit
from ..._engine.site import HasAttributes, Site
from ..._engine.walk import holds_state, walk
from ..._errors import warn
from ..._file import paths
from ..._file.descriptions import describe_node
from ..._file.entry import Entry
from ..._file.node import CONTEXT, Node, holds_arrays
from ..._report import Difference
from ..python import context, objects
from ..python.class_code import Attribute
from .arrays import ARRAYS

_WRAP_IT = (
    "call restore(target := {'state': state}, f, rename={'': 'state'}) and take target['state']"
)


def _flatten(obj: Any) -> tuple[dict[Any, Any], Any]:
    """The children by key, and the static data."""
    pairs, static = tree_util.flatten_one_level_with_keys(obj)
    children = {_label(key): child for key, child in pairs}
    if len(children) < len(list(pairs)):
        children = {str(number): child for number, (_, child) in enumerate(pairs)}
    return children, static


def _unflatten(cls: type, static: Any, children: tuple[Any, ...]) -> Any:
    """JAX's public way reads past the end of a dataclass's static data, which a file can cut short.

    Only this needs JAX's private registry, so a JAX without it can still save.
    """
    from jax._src.tree_util import _registry

    return _registry[cls].from_iter(static, children)


def _label(key: Any) -> Any:
    """Only a mapping's keys stay what they are, so that a position is spelled as in a list."""
    if isinstance(key, tree_util.DictKey):
        return key.key
    return str(next((getattr(key, n) for n in ("name", "idx", "key") if hasattr(key, n)), key))


class _Examined(threading.local):
    def __init__(self) -> None:
        self.ids: set[int] = set()


_examined = _Examined()


def _differences(entry: Entry, own: Any, path: str) -> list[Difference]:
    return [Difference(*each) for each in context.differences(entry, own, path)]


def _compare_static(planner: Planner, saved: Entry, site: Site) -> None:
    """Static fields stay the target's, which would start a counter among them over."""
    (children, static), path = _flatten(site.obj), paths.join(site.path, CONTEXT)
    planner.report(*(found := _differences(saved, static, path)))
    if not found or planner.request.excludes(path) or planner.request.keeps_attributes:
        return
    for name, value in objects.own_attributes(site.obj).items():
        is_static_number = type(value) in (int, float, bool) and name not in children
        if is_static_number and Attribute(site.obj, name).is_updated:
            remedy = f"its methods update the static field {name!r}, so keep that field in an array"
            planner.report(Lost(path, "one set of static fields", "another", remedy))


def _attribute_names(obj: Any) -> dict[Any, Any]:
    """The attribute that holds each child, or None, by the child's key.

    A key may name a property, such as the `value` of a Flax variable.
    """
    own, only = objects.own_attributes(obj), dict[int, str | None]()
    for name, value in own.items():
        only[id(value)] = None if id(value) in only else name
    return {
        key: (key if own[key] is child else None) if key in own else only.get(id(child))
        for key, child in _flatten(obj)[0].items()
    }


def _holds_jax_arrays(obj: Any) -> bool:
    if tree_util.is_tree_node(type(obj)):
        return any(map(_holds_jax_arrays, tree_util.flatten_one_level(obj)[0]))
    return registry.kind_of_class(type(obj)) is ARRAYS  # type: ignore[arg-type]


def _is_ordinary_object(obj: Any) -> bool:
    """One that has nothing to do with JAX yet keeps all its attributes, flattened or not."""
    if _holds_jax_arrays(obj):
        return False
    held = [visit.kind for visit in walk(objects.own_attributes(obj))]
    has_arrays = any(isinstance(kind, Leaf) for kind in held)
    try:
        parts = objects.OBJECT.split(obj)
    except Unstorable:
        return False
    types = context.types_in(list(parts))
    return "unsupported" not in types and (has_arrays or "callable" not in types)


def _arrays_in(obj: Any) -> set[int]:
    return {id(visit.obj) for visit in walk(obj) if isinstance(visit.kind, Leaf)}


def _warn_of_other_arrays(obj: Any, children: dict[Any, Any], path: str) -> None:
    taken = set(map(id, children.values()))
    in_children = functools.cache(lambda: _arrays_in(children))
    for name, value in objects.own_attributes(obj).items():
        found = set() if id(value) in taken else _arrays_in(value)
        if found and found - in_children():
            warn(
                f"{paths.join(paths.logical(path), name)} holds arrays but is not a child of its "
                "pytree node, so it will not be restored; return it among the children when the "
                "node is flattened"
            )


class Pytree(Encodes, Matches, HasAttributes, ReadsOtherTypes):
    """One that is immutable. `restore` rebuilds it inside whatever holds it."""

    name = "pytree"
    is_container = True
    is_matched = True
    trusted_with_package = True
    mutable = False

    def narrow(self, obj: Any) -> Kind:
        cls: Any = type(obj)
        if id(obj) not in _examined.ids:
            _examined.ids.add(id(obj))  # what it holds may lead back to it
            try:
                if _is_ordinary_object(obj):
                    return objects.OBJECT
            finally:
                _examined.ids.remove(id(obj))
        is_frozen = dataclasses.is_dataclass(obj) and cls.__dataclass_params__.frozen
        if is_frozen or cls.__hash__ not in (None, object.__hash__):
            return self
        is_open = isinstance(obj, MutableMapping) or all(_attribute_names(obj).values())
        return _MUTABLE if is_open else self

    def split(self, obj: Any) -> Parts:
        children, static = _flatten(obj)
        return Parts(children, {"context": static})

    def get(self, obj: Any, key: Any) -> Any:
        return self.getter(obj)(key)

    def getter(self, obj: Any) -> Callable[[Any], Any]:
        return _flatten(obj)[0].__getitem__

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        made = _unflatten(cls, parts.extras["context"], tuple(parts.items.values()))
        if list(_flatten(made)[0]) != list(parts.items):
            raise Unstorable(
                f"a {cls.__name__} whose saved children differ from those that the class now has"
            )
        return made

    def builder_for(self, node: Node) -> Kind | None:
        """An instance that held no JAX array, or whose class was not registered, is an `object`."""
        return objects.OBJECT if node.type == "object" else None

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        children, static = _flatten(obj)
        _warn_of_other_arrays(obj, children, path)
        with encoder.group(self, obj, path) as node, encoder.allowing(Markers.FUNCTIONS):
            encoder.fill(node, Parts(children, {}), path)
        context.add_later(encoder, node, static, path)
        return node

    def match(self, planner: Planner, site: Site) -> None:
        entry = site.entry
        if entry and entry.type == "object":
            objects.OBJECT.match(planner, site)
        elif entry and is_unit(entry):
            planner.report(mismatch(site, describe_node(entry.node)))
        elif site.slot is None and not self.mutable and _flatten(site.obj)[0]:
            problem = (
                f"{paths.shown(site.path)} is {describe(site.obj)}, which is immutable, and no "
                "dict or list holds it, so `restore` cannot replace it"
            )
            planner.report(Refusal(problem, "put it in a list" if site.path else _WRAP_IT, entry))
        else:
            is_twin = entry is not None and entry.class_name == trust.full_name(type(site.obj))
            if entry and is_twin and (saved := entry.link(CONTEXT)):
                _compare_static(planner, saved, site)
            planner.enter(self, site)

    def pair_children(self, planner: Planner, site: Site) -> Iterator[Child]:
        for name, key, child, found in super().pair_children(planner, site):
            # An NNX state has integer keys where its module has positions.
            entry = found or (site.entry.child(f"@{name}") if site.entry else None)
            below = site.child(self, name, key, child, entry)
            is_state = entry is not None and holds_arrays(entry.stored)
            if entry and child is None and is_state and not planner.request.takes_attributes:
                planner.report(mismatch(below, describe_node(entry.node), remedy=TAKE_SHAPE))
            elif entry and callable(child) and not (is_state or holds_state(child)):
                planner.report(Kept(entry), *_differences(entry, child, below.path))
            elif entry or not tree_util.is_tree_node(type(child)) or tree_util.tree_leaves(child):
                yield name, key, child, entry

    def is_transparent(self, obj: Any) -> bool:
        return True


class _Mutable(Pytree):
    """Such as a Flax NNX module. Others refer to it, so it stays the object that it is."""

    is_container = False
    mutable = True

    def put(self, obj: Any, key: Any, value: Any) -> None:
        self.update(obj, {key: value})

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        names = None if isinstance(obj, MutableMapping) else _attribute_names(obj)
        for key, value in changes.items():
            if names is None:
                obj[key] = value
            else:
                objects.set_attribute(obj, names[key], value)


PYTREE, _MUTABLE = Pytree(), _Mutable()
