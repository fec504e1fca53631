"""Classes that are registered with JAX as pytrees. Their key paths are their paths."""

from __future__ import annotations

import dataclasses
from collections.abc import MutableMapping
from typing import Any

from jax import tree_util
from jax._src.tree_util import _registry

from ..._engine.coverage import is_unit
from ..._engine.encode import Encoder, Markers
from ..._engine.findings import describe, describe_node
from ..._engine.kind import Kind, Parts, Unstorable
from ..._engine.match import Matcher
from ..._engine.site import Site
from ..._file import paths
from ..._file.node import CONTEXT, Node
from ..python import context, objects


def _flatten(obj: Any) -> tuple[dict[Any, Any], Any]:
    """The children by key, and the static data."""
    pairs, static = tree_util.flatten_one_level_with_keys(obj)
    children = {_label(key): child for key, child in pairs}
    if len(children) < len(list(pairs)):
        children = {str(number): child for number, (_, child) in enumerate(pairs)}
    return children, static


def _label(key: Any) -> Any:
    """Only a mapping's keys stay what they are, so that a position is spelled as in a list."""
    if isinstance(key, tree_util.DictKey):
        return key.key
    return str(next((getattr(key, n) for n in ("name", "idx", "key") if hasattr(key, n)), key))


def _attribute_for(obj: Any, key: Any, child: Any) -> str | None:
    """A key may name a property, such as the `value` of a Flax variable."""
    own = objects.own_attributes(obj)
    if key in own:
        return key if own[key] is child else None
    found = [name for name, value in own.items() if value is child]
    return found[0] if len(found) == 1 else None


class Pytree(Kind):
    """One that is immutable. `restore` rebuilds it inside whatever holds it."""

    name = "pytree"
    is_container = True
    is_matched = True
    mutable = False

    def narrow(self, obj: Any) -> Kind:
        cls: Any = type(obj)
        is_frozen = dataclasses.is_dataclass(obj) and cls.__dataclass_params__.frozen
        if is_frozen or cls.__hash__ not in (None, object.__hash__):
            return self
        is_open = isinstance(obj, MutableMapping) or all(
            _attribute_for(obj, *each) for each in _flatten(obj)[0].items()
        )
        return _MUTABLE if is_open else self

    def split(self, obj: Any) -> Parts:
        children, static = _flatten(obj)
        return Parts(children, {"context": static})

    def get(self, obj: Any, key: Any) -> Any:
        return _flatten(obj)[0][key]

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        # Not PyTreeDef.unflatten, which reads past the end of a dataclass's static data.
        made = _registry[cls].from_iter(parts.extras["context"], tuple(parts.items.values()))
        if list(_flatten(made)[0]) != list(parts.items):
            raise Unstorable(f"a {cls.__name__} of other children than that class now has")
        return made

    def builder_for(self, node: Node) -> Kind | None:
        """One that was saved before JAX knew its class is an ordinary object."""
        return super().builder_for(node) or objects.OBJECT.builder_for(node)

    def comes_with_package(self, cls: type) -> bool:
        return True

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        children, static = _flatten(obj)
        with encoder.group(self, obj, path) as node, encoder.allowing(Markers.FUNCTIONS):
            encoder.fill(node, Parts(children, {}), path)
        context.add_later(encoder, node, static, path)
        return node

    def match(self, matcher: Matcher, site: Site) -> None:
        entry = site.entry
        if entry and entry.type == "object":
            objects.OBJECT.match(matcher, site)
        elif entry and is_unit(entry):
            matcher.mismatched(site, describe_node(entry.node))
        elif site.slot is None and not self.mutable and _flatten(site.obj)[0]:
            matcher.coverage.excuse(entry)
            how = (
                "hold it in a list"
                if site.path
                else (
                    "call restore(target := {'state': state}, f, rename={'': 'state'}) and take "
                    "target['state']"
                )
            )
            matcher.findings.refuse(
                f"{paths.shown(site.path)} is {describe(site.obj)}, which is immutable and in "
                f"nothing that could take a new one; {how}"
            )
        else:
            saved = entry.link(CONTEXT) if entry else None
            if saved and not context.is_saved(saved, _flatten(site.obj)[1]):
                matcher.findings.differs(paths.join(site.path, CONTEXT), "static fields", "others")
            matcher.enter(self, site)

    def is_transparent(self, obj: Any) -> bool:
        return True


class _Mutable(Pytree):
    """Such as a Flax NNX module. Others refer to it, so it stays the object that it is."""

    is_container = False
    mutable = True

    def put(self, obj: Any, key: Any, value: Any) -> None:
        if isinstance(obj, MutableMapping):
            obj[key] = value
        else:
            name: Any = _attribute_for(obj, key, self.get(obj, key))
            objects.set_attribute(obj, name, value)


PYTREE, _MUTABLE = Pytree(), _Mutable()
