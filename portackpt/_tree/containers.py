"""Mappings, sequences and sets, and their subclasses."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import torch

from .._format.names import describe_key
from .kind import Kind, Parts, Unstorable
from .objects import own_attributes, set_attribute


def _attributes(obj: Any) -> dict[str, Any]:
    """Such as a state dict's `_metadata`."""
    if type(obj) in (dict, list, tuple):
        return {}
    if type(obj).__dictoffset__ and vars(obj) is obj:
        return {"items_are_attributes": True}
    attributes = own_attributes(obj)
    return {"attributes": attributes} if attributes else {}


def _with_attributes(obj: Any, parts: Parts) -> Any:
    for name, value in parts.extras.get("attributes", {}).items():
        set_attribute(obj, name, value)
    if parts.extras.get("items_are_attributes"):
        object.__setattr__(obj, "__dict__", obj)
    return obj


def field_names(cls: type) -> list[str]:
    """Those of a named tuple."""
    return list(getattr(cls, "_fields", ())) if issubclass(cls, tuple) else []


class Mapping(Kind):
    base: Any

    def __init__(self, name: str, base: type) -> None:
        self.name, self.base = name, base

    def split(self, obj: Any) -> Parts:
        extras = _attributes(obj)
        if self.base is collections.defaultdict:
            extras["factory"] = obj.default_factory
        return Parts(obj if type(obj) is dict else dict(self.base.items(obj)), extras)

    def blank(self, cls: Any) -> Any:
        return self.base.__new__(cls)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        if isinstance(blank, collections.OrderedDict):
            for key, value in parts.items.items():
                collections.OrderedDict.__setitem__(blank, key, value)
        else:
            dict.update(blank, parts.items)
        if self.base is collections.defaultdict:
            blank.default_factory = parts.extras["factory"]
        return _with_attributes(blank, parts)


class Sequence(Kind):
    sequence = True
    base: Any

    def __init__(self, name: str, base: type, *, mutable: bool) -> None:
        self.name, self.base, self.mutable = name, base, mutable

    def ordered(self, obj: Any) -> Iterable[Any]:
        return self.base.__iter__(obj)  # type: ignore[no-any-return]

    def split(self, obj: Any) -> Parts:
        extras = _attributes(obj)
        if self.base is collections.deque and obj.maxlen is not None:
            extras["maxlen"] = obj.maxlen
        if fields := field_names(type(obj)):
            extras["fields"] = fields
        return Parts(dict(enumerate(self.ordered(obj))), extras)

    def blank(self, cls: Any) -> Any:
        return self.base.__new__(cls) if self.mutable else None

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        values = list(parts.items.values())
        saved, current = parts.extras.get("fields"), field_names(cls)
        if saved and current and saved != current:
            if sorted(saved) != sorted(current):
                raise Unstorable(f"a named tuple of {saved}, but its class now has {current}")
            values = [values[saved.index(field)] for field in current]
        if not self.mutable:
            # What torch.max and the like return has a constructor of its own.
            make = cls.__new__ if hasattr(cls, "n_sequence_fields") else self.base.__new__
            return _with_attributes(make(cls, values), parts)
        limit = [parts.extras["maxlen"]] if "maxlen" in parts.extras else []
        self.base.__init__(blank, values, *limit)
        return _with_attributes(blank, parts)


class Set(Sequence):
    def ordered(self, obj: Any) -> Iterable[Any]:
        """Sorted, since a set's own order changes from one process to the next."""
        members = list(super().ordered(obj))
        if set(map(type, members)) in ({int}, {str}):
            return sorted(members)
        return sorted(members, key=lambda member: (type(member).__name__, describe_key(member)))

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        return ()  # a member cannot be replaced by its position


DICT = Mapping("dict", dict)

# Subclasses come before their bases.
KINDS: list[Kind] = [
    Mapping("ordered_dict", collections.OrderedDict),
    Mapping("defaultdict", collections.defaultdict),
    Mapping("counter", collections.Counter),
    DICT,
    Sequence("list", list, mutable=True),
    Sequence("deque", collections.deque, mutable=True),
    Sequence("size", torch.Size, mutable=False),
    Sequence("tuple", tuple, mutable=False),
    Set("set", set, mutable=True),
    Set("frozenset", frozenset, mutable=False),
]
