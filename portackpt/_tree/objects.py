"""Instances of the caller's own classes, and the callables that they hold."""

from __future__ import annotations

import argparse
import copyreg
import dataclasses
import functools
import types
from collections.abc import Iterable
from typing import Any

from .._adapters import torch_private
from .kind import Kind, Parts, Unstorable

_NEW_OBJECT = getattr(copyreg, "__newobj__")  # noqa: B009


def slot_names(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def own_attributes(obj: Any) -> dict[str, Any]:
    slots = {name: getattr(obj, name) for name in slot_names(type(obj)) if hasattr(obj, name)}
    return {**(vars(obj) if type(obj).__dictoffset__ else {}), **slots}


def set_attribute(obj: Any, name: str, value: Any) -> None:
    """Past properties, `__setattr__` and a frozen dataclass's guard."""
    if isinstance(getattr(type(obj), name, None), types.MemberDescriptorType):
        object.__setattr__(obj, name, value)
    else:
        vars(obj)[name] = value


def _state_of(obj: Any) -> Any:
    """The state that `copy` would take, provided that a blank instance can be given it."""
    if reason := torch_private.why_not_rebuildable(obj):
        raise Unstorable(reason)
    name = type(obj).__qualname__
    try:
        recipe = obj.__reduce_ex__(4)
    except Exception as error:
        raise Unstorable(f"a {name}, whose state cannot be read ({error})") from error
    if isinstance(recipe, str) or recipe[0] is not _NEW_OBJECT or len(recipe[1]) != 1:
        raise Unstorable(f"a {name}, which is made by code of its own")
    if any(items is not None for items in recipe[3:5]):
        raise Unstorable(f"a {name}, which is a container as well as an object with state")
    return recipe[2] if len(recipe) > 2 else None


class Object(Kind):
    """Rebuilt without `__init__`, from its attributes or through `__setstate__`."""

    name = "object"

    def split(self, obj: Any) -> Parts:
        state = _state_of(obj)
        if hasattr(type(obj), "__setstate__"):
            if isinstance(state, dict):
                return Parts(dict(state), {})
            return Parts({}, {"state": state})
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        return Parts({**(attributes or {}), **(slots or {})}, {})

    def blank(self, cls: Any) -> Any:
        return cls.__new__(cls)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        if hasattr(cls, "__setstate__"):
            state = parts.extras.get("state", parts.items)
            if state is not None:
                cls.__setstate__(blank, state)
        else:
            for name, value in parts.items.items():
                set_attribute(blank, name, value)
        return blank

    def vet(self, obj: Any) -> None:
        """A dataclass may have gained fields since the save."""
        if not dataclasses.is_dataclass(obj) or hasattr(obj, "__setstate__"):
            return
        for field in dataclasses.fields(obj):
            if hasattr(obj, field.name):
                continue
            if field.default_factory is not dataclasses.MISSING:
                set_attribute(obj, field.name, field.default_factory())
            elif field.default is not dataclasses.MISSING:
                set_attribute(obj, field.name, field.default)
            elif field.init:
                raise Unstorable(
                    f"a {type(obj).__name__} without its field {field.name!r}, which has no default"
                )

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        return own_attributes(obj).items()

    def put(self, obj: Any, key: Any, value: Any) -> None:
        set_attribute(obj, key, value)


class Namespace(Object):
    def __init__(self, name: str, base: type) -> None:
        self.name, self.base = name, base

    def split(self, obj: Any) -> Parts:
        return Parts(dict(vars(obj)), {})


class Stateful(Object):
    """Anything with `state_dict` and `load_state_dict`."""

    stateful = has_state_view = True

    def __init__(self, name: str) -> None:
        self.name = name

    def owns(self, obj: Any, key: Any) -> bool:
        return False


class Enum(Kind):
    name = "enum"
    mutable = False
    opaque = True

    def split(self, obj: Any) -> Parts:
        return Parts({"value": obj.value}, {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return cls(parts.items["value"])


class ScalarSubclass(Kind):
    """Such as `torch.__version__`, which is a subclass of str."""

    name = "scalar_subclass"
    mutable = False
    opaque = True
    BASES: tuple[Any, ...] = (str, int, float, complex, bytes)

    def split(self, obj: Any) -> Parts:
        base = next(base for base in self.BASES if isinstance(obj, base))
        attributes = own_attributes(obj)
        value = base.__getnewargs__(obj)
        return Parts({"value": base(*value)}, {"attributes": attributes} if attributes else {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        base = next(base for base in self.BASES if issubclass(cls, base))
        if type(parts.items["value"]) is not base:
            raise ValueError(f"its value is not a {base.__name__}")
        made = base.__new__(cls, parts.items["value"])
        for name, value in parts.extras.get("attributes", {}).items():
            set_attribute(made, name, value)
        return made


class Partial(Kind):
    name = "partial"
    base = functools.partial
    mutable = False

    def split(self, obj: Any) -> Parts:
        # What functools.wraps copies only describes the function.
        attributes = {k: v for k, v in vars(obj).items() if not k.startswith("__")}
        items = {"function": obj.func, "args": obj.args, "keywords": obj.keywords}
        return Parts(items, {"attributes": attributes} if attributes else {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        made = functools.partial(
            parts.items["function"], *parts.items["args"], **parts.items["keywords"]
        )
        vars(made).update(parts.extras.get("attributes", {}))
        return made


class Method(Kind):
    name = "method"
    base = types.MethodType
    mutable = False

    def split(self, obj: Any) -> Parts:
        return Parts({"function": obj.__func__, "owner": obj.__self__}, {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return types.MethodType(parts.items["function"], parts.items["owner"])

    def owns(self, obj: Any, key: Any) -> bool:
        return False


OBJECT = Object()
STATEFUL = Stateful("stateful")
SCHEDULER = Stateful("scheduler")
SCALER = Stateful("scaler")
ENUM = Enum()
PARTIAL = Partial()
SCALAR_SUBCLASS = ScalarSubclass()
KINDS: list[Kind] = [
    Namespace("namespace", argparse.Namespace),
    Namespace("simple_namespace", types.SimpleNamespace),
    PARTIAL,
    Method(),
    OBJECT,
    STATEFUL,
    SCHEDULER,
    SCALER,
    ENUM,
    SCALAR_SUBCLASS,
]
NEED_A_CLASS = (OBJECT, ENUM, SCALAR_SUBCLASS)
