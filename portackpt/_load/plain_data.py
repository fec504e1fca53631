"""What stands in for objects whose class is not trusted, when nothing is to be rebuilt."""

from __future__ import annotations

from typing import Any

from .._tree import containers, objects
from .._tree.kind import Kind, Parts, Record


class _Attributes(Kind):
    name = "data"

    def blank(self, cls: Any) -> Any:
        return {}

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        blank.update(parts.items)
        return parts.extras.get("state", blank)


class _Container(Kind):
    """The built-in base of a container's class. It has no room for the subclass's attributes."""

    def __init__(self, kind: Kind) -> None:
        self.name, self.base, self._kind = kind.name, kind.base, kind

    def blank(self, cls: Any) -> Any:
        return self._kind.blank(cls)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        extras = {name: each for name, each in parts.extras.items() if "attributes" not in name}
        return self._kind.build(cls, blank, Parts(parts.items, extras))


_VALUE = Record("value", None, vars, lambda value: value)


def stand_in(kind: Kind | None) -> Kind:
    if isinstance(kind, (containers.Mapping, containers.Sequence)):
        return _Container(kind)
    return _VALUE if kind in (objects.ENUM, objects.SCALAR_SUBCLASS) else _Attributes()


def instead_of_callable(kind: str, items: dict[Any, Any]) -> Any:
    """For a callable whose function has become a name, or its module a state dict. Else None."""
    if kind == "method" and isinstance(items.get("function"), str):
        return items["function"]
    if kind == "partial" and isinstance(items.get("function"), (str, dict, type(None))):
        return items
    return items if kind == "load_hook" and isinstance(items.get("module"), dict) else None


def is_hashable(value: Any) -> bool:
    """An object that was a key or a set's member may have become a dict."""
    try:
        hash(value)
    except TypeError:
        return False
    return True
