"""Instances of the caller's own classes."""

from __future__ import annotations

import argparse
import copyreg
import dataclasses
import itertools
import types
from collections import UserDict, UserList
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._engine import registry
from ..._engine.capabilities import Assigns, CopiesItself, HasPlainForm, InBulk, Sanitizes
from ..._engine.decode import is_hashable
from ..._engine.findings import Matched, Restored, Skipped
from ..._engine.kind import Kind, Parts, Unstorable, Value
from ..._engine.plan import Action, Load, LoadPhase
from ..._engine.planner import Child, Matches, Planner, match_as_usual
from ..._engine.site import HasAttributes, HeldAs, Site
from ..._engine.trust import NeedsClasses, Trust
from ..._engine.walk import holds_state, substitute
from ..._file import names
from ..._file.entry import Entry
from ..._file.node import holds_arrays
from . import settings, validation
from .class_code import Attribute
from .methods import allow_helpers, has_own_setstate
from .values import Struct

_NEW_OBJECT = getattr(copyreg, "__newobj__")  # noqa: B009
_COPYING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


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


def get_attribute(obj: Any, name: str) -> Any:
    """One of `own_attributes`, or None."""
    if isinstance(getattr(type(obj), name, None), types.MemberDescriptorType):
        return getattr(obj, name, None)
    return vars(obj).get(name)


def set_attribute(obj: Any, name: str, value: Any) -> None:
    """Past properties, `__setattr__` and a frozen dataclass's guard."""
    if isinstance(getattr(type(obj), name, None), types.MemberDescriptorType):
        object.__setattr__(obj, name, value)
    else:
        vars(obj)[name] = value


def _state_of(obj: Any) -> Any:
    """The state that `copy` would take, provided that a blank instance can be given it."""
    name = type(obj).__qualname__
    try:
        recipe = obj.__reduce_ex__(4)
    except Exception as error:
        raise Unstorable(f"a {name}, whose state cannot be read ({error})") from error
    if isinstance(recipe, str) or recipe[0] is not _NEW_OBJECT or len(recipe[1]) != 1:
        raise Unstorable(f"a {name}, which needs its own code (such as __reduce__) to be rebuilt")
    if any(items is not None for items in recipe[3:5]):
        raise Unstorable(f"a {name}, which is a container as well as an object with state")
    return recipe[2] if len(recipe) > 2 else None


def attributes_in(state: Any) -> Parts:
    """For a class without `__setstate__`, whose slots come as the second of a pair."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return Parts({**(attributes or {}), **(slots or {})}, {})


def _is_constant(obj: Any) -> bool:
    """A frozen dataclass of immutable fields may be a default that many share, or a dict's key."""
    is_frozen = dataclasses.is_dataclass(obj) and type(obj).__dataclass_params__.frozen  # type: ignore[union-attr]
    return bool(is_frozen) and is_hashable(obj) and not holds_state(obj)


class MayBeBorrowed(Kind):
    """In an attribute, such an object may be no part of its holder's state."""

    def is_borrowed(self, site: Site) -> bool:
        return True


@dataclasses.dataclass(eq=False)
class _Assign(Action):
    kind: Assigns
    obj: Any

    def run(self, values: dict[Any, Any]) -> None:
        self.kind.assign(self.obj, values[0])


class Object(
    Matches,
    Assigns,
    HasAttributes,
    Sanitizes,
    NeedsClasses,
    CopiesItself,
    MayBeBorrowed,
    InBulk,
):
    """Rebuilt without `__init__`, from its attributes or through `__setstate__`."""

    name = "object"
    is_config = False  # all that it holds is a setting, though its methods tidy some up

    def split(self, obj: Any) -> Parts:
        state = _state_of(obj)
        if has_own_setstate(type(obj)):
            if isinstance(state, dict):
                return Parts(dict(state), {})
            return Parts({}, {"state": state})
        if hasattr(type(obj), "__setstate__"):
            return Parts(own_attributes(obj), {})
        return attributes_in(state)

    def blank(self, cls: Any) -> Any:
        return cls.__new__(cls)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        if has_own_setstate(cls) or ("state" in parts.extras and hasattr(cls, "__setstate__")):
            if parts.state is not None:
                cls.__setstate__(blank, parts.state)
        else:
            for name, value in parts.items.items():
                set_attribute(blank, name, value)
        return blank

    def items_of_all(self, objects: list[Any]) -> list[dict[Any, Any]] | None:
        cls = type(objects[0])
        is_usual = all(getattr(cls, n, None) is getattr(object, n, None) for n in _COPYING_METHODS)
        if not (is_usual and cls.__dictoffset__) or slot_names(cls):
            return None
        self.split(objects[0])  # it refuses a class that is made by code of its own
        every: list[Any] = list(map(vars, objects))
        keys = dict.fromkeys(itertools.chain.from_iterable(every))
        validation.check_attributes(cls, keys)
        return None if any(validation.could_hide(cls, key) for key in keys) else every

    def build_like(
        self, first: Any, parts: Parts, rows: Iterable[tuple[Any, ...]]
    ) -> list[Any] | None:
        cls, keys = type(first), list(parts.items)
        is_plain = not hasattr(cls, "__setstate__") and list(getattr(first, "__dict__", [])) == keys
        if not is_plain or slot_names(cls) or any(validation.could_hide(cls, key) for key in keys):
            return None
        made = []
        for row in rows:
            made.append(obj := self.blank(cls))
            vars(obj).update(zip(keys, row, strict=True))
        return made

    def sanitize(self, obj: Any) -> None:
        """A dataclass may have gained fields since the save."""
        if not dataclasses.is_dataclass(obj) or has_own_setstate(type(obj)):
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
                    f"a {type(obj).__name__} without its field {field.name!r}, which has no "
                    "default",
                    at_load="give the field a default",
                )

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        return own_attributes(obj).items()

    def get(self, obj: Any, key: Any) -> Any:
        return get_attribute(obj, key)

    def put(self, obj: Any, key: Any, value: Any) -> None:
        set_attribute(obj, key, value)

    def validate(self, cls: Any, parts: Parts) -> None:
        state = parts.state if has_own_setstate(cls) else parts.items
        if isinstance(state, dict):
            validation.check_attributes(cls, state)

    def is_transparent(self, obj: Any) -> bool:
        return self.base is not None or dataclasses.is_dataclass(obj)

    def allow_classes(self, allowed: Trust, obj: Any) -> None:
        allow_helpers(allowed, type(obj))

    def held_as(self, obj: Any, key: Any, outer: HeldAs | None) -> HeldAs | None:
        return Attribute(obj, str(key), outer if isinstance(outer, Attribute) else None)

    def can_assign(self, obj: Any, entry: Entry) -> bool:
        """Its class may have moved to another module."""
        if _is_constant(obj):
            return False
        saved = (entry.class_name or "").rpartition(".")[2]
        return entry.type == self.name and saved in ("", type(obj).__name__)

    def shows_children(self, obj: Any) -> bool:
        return not has_own_setstate(type(obj))

    def assign(self, obj: Any, saved: Any) -> None:
        own, new = own_attributes(obj), own_attributes(saved)
        if self.shows_children(obj):
            for name in own.keys() - new.keys():
                object.__delattr__(obj, name)
        else:  # `__setstate__` may bind methods, and blank what `__getstate__` left out
            substitute(new, {id(saved): obj})
            lost = [key for key, value in new.items() if value is None and key in own]
            new.update({key: own[key] for key in lost if self._is_transient(obj, key)})
        for name, value in new.items():
            set_attribute(obj, name, value)
        if hasattr(saved, "__del__"):  # it must not close what is now the target's
            quiet = {"__del__": lambda _: None, "__slots__": ()}
            object.__setattr__(saved, "__class__", type("Spent", (type(obj),), quiet))

    def is_borrowed(self, site: Site) -> bool:
        """A class's one instance belongs to the process, as does a state that all share."""
        own = (site.obj, getattr(site.obj, "__dict__", site.obj))
        return any(value is each for value in vars(type(site.obj)).values() for each in own)

    def has_other_state(self, obj: Any, entry: Entry | None) -> bool:
        """Whether the file has arrays for it that only its `__setstate__` can make sense of."""
        if not (entry and entry.type == "object" and hasattr(type(obj), "__setstate__")):
            return False
        try:
            items, extras = self.split(obj)
        except Unstorable:
            return False
        own = own_attributes(obj)
        made = [value for key, value in items.items() if value is not own.get(key)]
        is_other = bool(extras or entry.link(".state")) or holds_state(made)
        return entry.is_whole and holds_arrays(entry.stored) and is_other

    def match(self, planner: Planner, site: Site) -> None:
        obj, entry = site.obj, site.entry
        if entry is None or not self.has_other_state(obj, entry):
            super().match(planner, site)
            return
        planner.request.trust.allow_all(obj)
        planner.report(Matched(entry), Restored(site.path, entry.path))
        planner.add(Load(site.path, LoadPhase.STATEFUL, _Assign(self, obj), {0: entry}))

    def pair_children(self, planner: Planner, site: Site) -> Iterator[Child]:
        """Without the attributes that `__getstate__` leaves out, and with those made late."""
        for name, key, child, entry in super().pair_children(planner, site):
            if entry or not site.entry or not self._is_transient(site.obj, key):
                yield name, key, child, entry
        own = own_attributes(site.obj)
        allow_helpers(planner.request.trust, type(site.obj))
        for name, entry in site.entry.children.items() if site.entry else ():
            key = names.unescape(name)
            if key in own or not Attribute(site.obj, key).is_late:
                continue
            if settings.is_disposable(entry):
                planner.report(Skipped(entry))
            else:
                yield name, key, None, entry

    def _is_transient(self, obj: Any, key: Any) -> bool:
        try:
            items, extras = self.split(obj)
        except Unstorable:
            return False
        return not extras and key not in items

    def copies_itself(self, obj: Any) -> bool:
        return not self.stateful and hasattr(type(obj), "__deepcopy__")


class Namespace(Object):
    def __init__(self, name: str, base: type) -> None:
        self.name, self.base = name, base

    def split(self, obj: Any) -> Parts:
        return Parts(dict(vars(obj)), {})


class Enum(Value, HasPlainForm):
    name = "enum"
    trusted_with_package = True

    def split(self, obj: Any) -> Parts:
        return Parts({"value": obj.value}, {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return cls(parts.items["value"])

    def untrusted_kind(self) -> Kind:
        return _ITS_VALUE

    def validate(self, cls: Any, parts: Parts) -> None:
        validation.check_small(parts.items.get("value"))


class ScalarSubclass(Value, HasPlainForm):
    """Such as `torch.__version__`, which is a subclass of str."""

    name = "scalar_subclass"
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

    def untrusted_kind(self) -> Kind:
        return _ITS_VALUE

    def validate(self, cls: Any, parts: Parts) -> None:
        validation.check_attributes(cls, parts.extras.get("attributes", {}))


class UserContainer(Object):
    """A UserDict or a UserList keeps its items in an attribute, which a saved dict has not."""

    def is_transparent(self, obj: Any) -> bool:
        return True

    def match(self, planner: Planner, site: Site) -> None:
        saved = registry.named(site.entry.type) if site.entry else None
        if saved and saved.is_container and saved.sequence == isinstance(site.obj, UserList):
            inner = site.child(self, "data", "data", site.obj.data, site.entry)
            planner.match(inner._replace(path=site.path, above=site.above))
        else:
            match_as_usual(planner, self, site)


class Registered(Value, Matches):
    """A class that `register` has been told how to take apart."""

    name = "registered"
    opaque = False
    is_shared = True

    def __init__(self, to_state: Callable[[Any], Any], from_state: Callable[[Any], Any]) -> None:
        self._to_state, self._from_state = to_state, from_state

    def split(self, obj: Any) -> Parts:
        state = self._to_state(obj)
        return Parts(state, {}) if type(state) is dict else Parts({}, {"state": state})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return self._from_state(parts.state)

    def may_lack(self, obj: Any, below: str) -> bool:
        return True  # only `from_state` knows

    def match(self, planner: Planner, site: Site) -> None:
        planner.replace(site)  # it can only be made anew


_ITS_VALUE = Struct("value", None, vars, lambda value: value)
OBJECT = Object()
ENUM = Enum()
SCALAR_SUBCLASS = ScalarSubclass()
_USER_CONTAINER = UserContainer()
KINDS: list[Kind] = [
    OBJECT,
    Namespace("namespace", argparse.Namespace),
    Namespace("simple_namespace", types.SimpleNamespace),
    ENUM,
    SCALAR_SUBCLASS,
    Registered(vars, dict),  # it stands for those of classes that are not trusted
]


def kind_for(cls: type) -> Kind:
    return _USER_CONTAINER if issubclass(cls, (UserDict, UserList)) else OBJECT
