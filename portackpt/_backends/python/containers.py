"""Mappings, sequences and sets, and their subclasses."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from types import MappingProxyType
from typing import Any

from ..._engine import registry
from ..._engine.agenda import MatchPhase
from ..._engine.capabilities import (
    Assigns,
    HasOptimizerState,
    HasPlainForm,
    HasSideAttributes,
    InBulk,
)
from ..._engine.decode import Decoder, Decodes, is_hashable
from ..._engine.encode import Encoder, Encodes
from ..._engine.findings import Advice, Kept, Refusal
from ..._engine.kind import Kind, Parts, Role, Unstorable, Value
from ..._engine.planner import Child, Matches, Planner
from ..._engine.site import Site
from ..._engine.slot import contents_of
from ..._engine.survey import Survey, Surveys
from ..._engine.trust import DEFAULT, NeedsClasses, Trust
from ..._engine.walk import holds_only_data, holds_state
from ..._errors import warn
from ..._file import atoms, flattened, names, paths
from ..._file.entry import Entry
from ..._file.node import ATTRIBUTES, Node, holds_arrays, item_count
from .. import state_dicts
from . import attributes, context, identity_keys, objects, settings, validation
from .methods import allow_helpers

_NO_STATE = ("reference", "callable", "unsupported")
_EMPTY_IT = "empty it in the target first, so that it takes all the saved items"


class Container(Matches, Assigns, HasSideAttributes, HasPlainForm):
    is_container = True
    base: Any
    extra_types = MappingProxyType(
        {"attributes": dict, "items_are_attributes": bool, "fields": list, "maxlen": int}
    )

    def __init__(self, name: str, base: type, *, mutable: bool = True) -> None:
        self.name, self.base, self.mutable = name, base, mutable

    def blank(self, cls: Any) -> Any:
        return self.base.__new__(cls) if self.mutable else None

    def side_attributes(self, obj: Any) -> dict[str, Any]:
        return getattr(obj, "__dict__", {})

    def _extras(self, obj: Any) -> dict[str, Any]:
        """Its attributes, such as a state dict's `_metadata`."""
        if type(obj) in (dict, list, tuple):
            return {}
        if type(obj).__dictoffset__ and vars(obj) is obj:
            return {"items_are_attributes": True}
        own = objects.own_attributes(obj)
        return {"attributes": own} if own else {}

    def _with_attributes(self, obj: Any, parts: Parts) -> Any:
        for name, value in parts.extras.get("attributes", {}).items():
            objects.set_attribute(obj, name, value)
        if parts.extras.get("items_are_attributes"):
            object.__setattr__(obj, "__dict__", obj)
        return obj

    def validate(self, cls: Any, parts: Parts) -> None:
        validation.check_attributes(cls, parts.extras.get("attributes", {}))
        if parts.extras.get("items_are_attributes"):
            if DEFAULT.name_of(cls):
                raise Unstorable(f"a {cls.__name__} whose items are its attributes")
            validation.check_attributes(cls, parts.items)

    def untrusted_kind(self) -> Kind:
        return _BuiltIn(self)

    def can_assign(self, obj: Any, entry: Entry) -> bool:
        """It keeps its class. But an empty one of another kind is only a placeholder."""
        saved = registry.named(entry.type)
        is_twin = saved is self and (entry.class_name is None) == (type(obj) is self.base)
        is_alike = type(saved) is type(self) and saved.mutable and not entry.class_name
        return self.mutable and (is_twin or (is_alike and len(obj) > 0))

    def assign(self, obj: Any, saved: Any) -> None:
        """Past a subclass's own methods, as in `build`."""
        items = registry.kind_of(saved).split(saved).items
        self.base.clear(obj)
        self._add(obj, items)
        self._with_attributes(obj, Parts({}, self._extras(saved) if self._has_room(obj) else {}))

    def is_saved(self, obj: Any, entry: Entry) -> bool:
        node = entry.stored
        length = math.prod(node.shape) if node.is_leaf else item_count(node)
        return len(obj) == length and settings.is_setting(obj) and context.is_saved(entry, obj)

    def _has_room(self, obj: Any) -> bool:
        return type(obj) is not self.base or self.base is collections.OrderedDict

    def _add(self, obj: Any, items: dict[Any, Any]) -> None:
        raise NotImplementedError

    def pair_children(self, planner: Planner, site: Site) -> Iterator[Child]:
        yield from super().pair_children(planner, site)
        entry = site.entry
        if entry and entry.is_whole and (stored := entry.link(ATTRIBUTES)):
            stored.path = entry.path
            self._match_attributes(planner, site, dict(stored.links()))

    def _match_attributes(self, planner: Planner, site: Site, saved: dict[str, Entry]) -> None:
        """A subclass may keep state in attributes, beside its items."""
        own = self._extras(site.obj).get("attributes", {})
        for key, value in own.items() if not site.as_attribute else ():
            entry = saved.get(name := names.escape(key))
            if entry and entry.stored.is_leaf and entry.type not in _NO_STATE:
                child = site.child(objects.OBJECT, name, key, value, saved.pop(name))
                planner.match(child._replace(is_given=site.is_given))
        saved = {name: entry for name, entry in saved.items() if holds_arrays(entry.stored)}
        own = {key: value for key, value in own.items() if names.escape(key) in saved}
        attributes.match_all(planner, objects.OBJECT, site, own, saved)


class _BuiltIn(HasPlainForm):
    """The built-in base of a container's class. It has no room for the subclass's attributes."""

    def __init__(self, kind: Container) -> None:
        self.name, self.base, self._kind = kind.name, kind.base, kind
        self.extra_types = kind.extra_types

    def blank(self, cls: Any) -> Any:
        return self._kind.blank(cls)

    def validate(self, cls: Any, parts: Parts) -> None:
        self._kind.validate(cls, _without_attributes(parts))

    def plain_form(self, parts: Parts) -> Any:
        return self._kind.plain_form(parts)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return self._kind.build(cls, blank, _without_attributes(parts))


def _without_attributes(parts: Parts) -> Parts:
    extras = {name: each for name, each in parts.extras.items() if "attributes" not in name}
    return Parts(parts.items, extras)


class Mapping(Container, Surveys, NeedsClasses, HasOptimizerState):
    def split(self, obj: Any) -> Parts:
        extras = self._extras(obj)
        if self.base is collections.defaultdict:
            extras["factory"] = obj.default_factory
        return Parts(obj if type(obj) is dict else dict(self.base.items(obj)), extras)

    def _add(self, obj: Any, items: dict[Any, Any]) -> None:
        if isinstance(obj, collections.OrderedDict):
            for key, value in items.items():
                collections.OrderedDict.__setitem__(obj, key, value)
        else:
            dict.update(obj, items)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        self._add(blank, parts.items)
        if self.base is collections.defaultdict:
            factory = parts.extras["factory"]  # only its name, if it is not trusted
            blank.default_factory = None if type(factory) is str else factory
        return self._with_attributes(blank, parts)

    def get(self, obj: Any, key: Any) -> Any:
        return dict.get(obj, key)

    def allow_classes(self, allowed: Trust, obj: Any) -> None:
        if self.base is collections.defaultdict and isinstance(obj.default_factory, type):
            allowed.allow(obj.default_factory)
            allow_helpers(allowed, obj.default_factory)

    def validate(self, cls: Any, parts: Parts) -> None:
        super().validate(cls, parts)
        if "factory" in parts.extras and not validation.is_cheap_factory(parts.extras["factory"]):
            raise Unstorable(
                "a defaultdict whose default_factory could do an unbounded amount of work",
                "store its items in a dict",
            )

    def survey(self, survey: Survey, node: Node, path: str) -> Role:
        children = node.children or {}
        if state_dicts.is_optimizer_state(children):
            for _, state in children["state"].items():
                state_dicts.note_counters(survey, state)
        return Role.EXACT if state_dicts.is_detached_state(children) else Role.FREE

    def parameter_states(self, obj: Any) -> Any:
        states = obj["state"] if state_dicts.is_optimizer_state(obj) else None
        return states if isinstance(states, dict) else {}

    def match(self, planner: Planner, site: Site) -> None:
        if site.entry and type(site.obj) is dict and state_dicts.is_detached_state(site.obj):
            problem = (
                f"{paths.shown(site.path)} is the state dict of an optimizer, a scheduler or a "
                "scaler, and filling it would not restore that object"
            )
            planner.report(Refusal(problem, "put the object itself in the target", site.entry))
        else:
            super().match(planner, site)

    def pair_children(self, planner: Planner, site: Site) -> Iterator[Child]:
        """A key that is a parameter or a module waits until that has been matched."""
        waiting = []
        for name, key, child, entry in super().pair_children(planner, site):
            if site.entry and name.startswith("@=") and identity_keys.has_identity(key):
                waiting.append((name, key, child))
            elif entry or not (site.entry and flattened.is_flattened(planner.request.file)):
                yield name, key, child, entry
            elif not flattened.leaves_nothing(child):
                yield name, key, child, site.entry.child(name.removeprefix("@"))
        if waiting:
            planner.later(MatchPhase.KEYS, identity_keys.match, planner, self, site, waiting)


def _field_names(cls: type) -> list[str]:
    """Those of a named tuple."""
    return list(getattr(cls, "_fields", ())) if issubclass(cls, tuple) else []


def _is_irreplaceable(item: Any) -> bool:
    """Whether it is or has a plain value that `restore` could put only in a new tuple."""
    if isinstance(item, tuple):
        return any(map(_is_irreplaceable, item))
    kind = registry.kind_of(item)
    if isinstance(kind, Value):
        return kind.name != "callable"
    return kind.name == "frozenset"


class Sequence(Container, Encodes, Decodes, InBulk):
    sequence = True

    def ordered(self, obj: Any) -> Iterable[Any]:
        return self.base.__iter__(obj)  # type: ignore[no-any-return]

    def _add(self, obj: Any, items: dict[Any, Any]) -> None:
        (set.update if self.base is set else self.base.extend)(obj, items.values())

    def split(self, obj: Any) -> Parts:
        extras = self._extras(obj)
        if self.base is collections.deque and obj.maxlen is not None:
            extras["maxlen"] = obj.maxlen
        if fields := _field_names(type(obj)):
            extras["fields"] = fields
        return Parts(dict(enumerate(self.ordered(obj))), extras)

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        return list(enumerate(self.ordered(obj)))

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        values = list(parts.items.values())
        saved, current = parts.extras.get("fields"), _field_names(cls)
        if saved and not all(isinstance(field, str) for field in saved):
            raise TypeError("its '.fields' is not a list of names")
        if saved and current and saved != current:
            if sorted(saved) != sorted(current):
                raise Unstorable(
                    f"a named tuple with the fields {saved}, but its class now has {current}"
                )
            values = [values[saved.index(field)] for field in current]
        if not self.mutable:
            # What torch.max and the like return has a constructor of its own.
            make = cls.__new__ if hasattr(cls, "n_sequence_fields") else self.base.__new__
            return self._with_attributes(make(cls, values), parts)
        limit = [parts.extras["maxlen"]] if "maxlen" in parts.extras else []
        self.base.__init__(blank, values, *limit)
        return self._with_attributes(blank, parts)

    def build_like(
        self, first: Any, parts: Parts, rows: Iterable[tuple[Any, ...]]
    ) -> list[Any] | None:
        cls = type(first)
        if self.base is tuple and parts.extras == {"fields": _field_names(cls)}:
            return list(map(tuple.__new__, itertools.repeat(cls), rows))
        return None

    def encode(self, encoder: Encoder, obj: Any, path: str) -> None:
        """A tuple of mere data, such as a sample and its label, is meant for `load`."""
        if path or encoder.is_hidden or self.name != "tuple":
            return
        if any(registry.kind_of(item).stateful for item in obj) and _is_irreplaceable(obj):
            warn(
                "the saved object is a tuple, so `restore` will not be able to replace the plain "
                "values in it; save and restore a dict or a list instead"
            )

    def decode(self, decoder: Decoder, entry: Entry) -> Any:
        """One that is packed."""
        node = entry.stored
        items = atoms.unpack(node, decoder.raw(node))
        if isinstance(self, Set):
            decoder.key_limits.check(items, entry.path)
        made = self.build(self.base, self.blank(self.base), Parts(dict(enumerate(items)), {}))
        return decoder.made.setdefault(node, made)

    def pair_children(self, planner: Planner, site: Site) -> Iterator[Child]:
        """A named tuple's items are found by their fields."""
        entry, fields = site.entry, _field_names(type(site.obj))
        saved = (
            entry.file.texts(entry.stored.get(".fields"), entry.path) if entry and fields else []
        )
        is_flattened = entry is not None and flattened.is_flattened(entry.file)
        for name, key, child, found in super().pair_children(planner, site):
            if entry and saved:
                found = entry.child(str(saved.index(fields[key]))) if fields[key] in saved else None
            if found or not (is_flattened and flattened.leaves_nothing(child)):
                yield name, key, child, found

    def match(self, planner: Planner, site: Site) -> None:
        entry, items = site.entry, site.obj
        if not (entry and entry.is_intact and {entry.type, self.name} <= {"list", "deque"}):
            super().match(planner, site)
        elif not holds_state(items):
            planner.assign(self, site)
        elif holds_only_data(items):
            self._match_data(planner, site, entry)
        else:
            super().match(planner, site)

    def _match_data(self, planner: Planner, site: Site, entry: Entry) -> None:
        """Such as a replay buffer. It is filled item by item, unless the caller empties it."""
        items, where = site.obj, paths.shown(site.path)
        is_packed = entry.stored.is_leaf
        if is_packed or item_count(entry.stored) != len(items):
            if planner.request.takes_attributes or (site.held_as and site.held_as.is_updated):
                slot = contents_of(items) if site.may_change(self) else site.slot
                planner.replace(site._replace(slot=slot))
                return
            saved, own = item_count(entry.stored), len(items)
            found = f"{where} has {saved} items in the file but {own} in the target"
            if not is_packed:
                planner.report(Refusal(found, _EMPTY_IT, only_if_strict=True))
                if planner.request.strict:  # that says it all
                    planner.report(Kept(entry))
                    return
                warn(f"{entry.file.name}: {found}, and the target keeps its length; {_EMPTY_IT}")
        super().match(planner, site)
        planner.report(Advice(f"{where} is filled item by item, so {_EMPTY_IT}", site.path))


class Set(Sequence):
    def ordered(self, obj: Any) -> Iterable[Any]:
        """Sorted, since a set's own order changes from one process to the next."""
        members = list(super().ordered(obj))
        if set(map(type, members)) in ({int}, {str}):
            return sorted(members)
        return sorted(
            members, key=lambda member: (type(member).__name__, names.describe_key(member))
        )

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        return ()  # a member cannot be replaced by its position

    def plain_form(self, parts: Parts) -> Any:
        members = list(parts.items.values())
        return None if all(map(is_hashable, members)) else members


DICT = Mapping("dict", dict)

# Subclasses come before their bases.
KINDS: list[Container] = [
    Mapping("ordered_dict", collections.OrderedDict),
    Mapping("defaultdict", collections.defaultdict),
    Mapping("counter", collections.Counter),
    DICT,
    Sequence("list", list),
    Sequence("deque", collections.deque),
    Sequence("tuple", tuple, mutable=False),
    Set("set", set),
    Set("frozenset", frozenset, mutable=False),
]


def kind_for(cls: type) -> Kind | None:
    return next((kind for kind in KINDS if issubclass(cls, kind.base)), None)
