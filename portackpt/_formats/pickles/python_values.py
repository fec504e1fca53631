"""Python's containers and value types, and objects of any class, from the calls that make them."""

from __future__ import annotations

import collections
import datetime as dt
import inspect
import pathlib
import re
import sys
import uuid
from typing import Any

from ..._engine import registry
from ..described import Group
from .resolver import OBJECT_RULES, NotKnown, Resolver, handles
from .unpickler import Call, Name

_PLAIN = (type(None), int, float, str, dt.timedelta)
# Each is cheap and harmless, whatever plain values it is given.
_SIMPLE: dict[str, Any] = {
    "builtins.complex": complex,
    "datetime.timedelta": dt.timedelta,
    "datetime.timezone": dt.timezone,
}
_DATED: dict[str, Any] = {
    f"datetime.{cls.__name__}": cls for cls in (dt.date, dt.time, dt.datetime)
}
# Those whose arguments are the fields of a saved type.
_FIELDS = {
    "builtins.range": ("range", "start", "stop", "step"),
    "builtins.slice": ("slice", "start", "stop", "step"),
    "decimal.Decimal": ("decimal", "value"),
    "fractions.Fraction": ("fraction", "numerator", "denominator"),
    "re._compile": ("pattern", "pattern", "flags"),
}
_PATHS = {
    f"{module}.{pure}{system}Path": f"{pure and 'pure_'}{system.lower()}_path"
    for module in ("pathlib", "pathlib._local")
    for pure in ("", "Pure")
    for system in ("Posix", "Windows")
}
_MAPPINGS = {"builtins.dict": dict, "collections.Counter": collections.Counter}
_NAMESPACES = {"argparse.Namespace": "namespace", "types.SimpleNamespace": "simple_namespace"}
_LIBRARY_DICTS = (
    "flax.core.frozen_dict.FrozenDict",
    "haiku._src.data_structures.FlatMap",
    "haiku._src.data_structures.FlatMapping",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)


def _items(resolver: Resolver, call: Call) -> list[Any]:
    given = resolver.of(call.args[0], list, tuple) if call.args else ()
    return [*given, *call.items]


def _entries(resolver: Resolver, call: Call) -> dict[Any, Any]:
    given = resolver.of(call.args[0], dict, list, tuple) if call.args else {}
    if not isinstance(given, dict):
        pairs = [resolver.of(pair, list, tuple) for pair in given]
        given = dict(zip(resolver.keys(k for k, _ in pairs), (v for _, v in pairs), strict=True))
    else:
        resolver.keys(given)
    return {**given, **resolver.entries(call)}


@handles(*_MAPPINGS)
def _dict(resolver: Resolver, call: Call) -> Any:
    return _MAPPINGS[call.name](_entries(resolver, call))


@handles("collections.OrderedDict")
def _ordered_dict(resolver: Resolver, call: Call) -> Any:
    made = collections.OrderedDict(_entries(resolver, call))
    attributes = resolver.attributes(call.state)
    if attributes.keys() - {"_metadata"}:  # others could take the place of its methods
        return Group({"type": "ordered_dict"}, dict(made), {"attributes": attributes})
    vars(made).update({name: resolver.value(each) for name, each in attributes.items()})
    return made


@handles("collections.defaultdict")
def _defaultdict(resolver: Resolver, call: Call) -> Any:
    factory = call.args[0] if call.args else None
    return Group({"type": "defaultdict"}, resolver.entries(call), {"factory": factory})


@handles("builtins.list", "builtins.tuple")
def _list(resolver: Resolver, call: Call) -> Any:
    return (list if call.name.endswith("list") else tuple)(_items(resolver, call))


@handles("builtins.set", "builtins.frozenset")
def _set(resolver: Resolver, call: Call) -> Any:
    members = resolver.keys(_items(resolver, call))
    return frozenset(members) if call.name.endswith("frozenset") else set(members)


@handles("collections.deque")
def _deque(resolver: Resolver, call: Call) -> Any:
    return collections.deque(_items(resolver, call), *call.args[1:])


@handles("_codecs.encode", "builtins.bytes", "builtins.bytearray")
def _bytes(resolver: Resolver, call: Call) -> Any:
    """Before protocol 3, bytes are text with one character for each."""
    if len(call.args) == 2 and call.args[1] in ("latin1", "latin-1"):
        raw = resolver.of(call.args[0], str).encode("latin-1")
    elif len(call.args) <= 1 and call.name != "_codecs.encode":
        raw = resolver.raw(call.args[0]) if call.args else b""
    else:
        raise NotKnown
    return bytearray(raw) if call.name.endswith("bytearray") else raw


@handles(*_SIMPLE)
def _simple(resolver: Resolver, call: Call) -> Any:
    return _SIMPLE[call.name](*(resolver.of(each, *_PLAIN) for each in call.args))


@handles(*_FIELDS)
def _fields(resolver: Resolver, call: Call) -> Any:
    (kind, *fields), args = _FIELDS[call.name], call.args
    if kind == "fraction" and len(args) == 1:  # before Python 3.11
        found = re.fullmatch(r"(-?\d{1,999})(?:/(\d{1,999}))?", resolver.of(args[0], str))
        args = (int(found[1]), int(found[2] or 1)) if found else ()
    if len(args) != len(fields):
        raise NotKnown
    return Group({"type": kind}, dict(zip(fields, args, strict=True)))


@handles(*_DATED)
def _dated(resolver: Resolver, call: Call) -> Any:
    raw, *zone = call.args
    naive = _DATED[call.name](resolver.raw(raw))
    kind = registry.kind_of(naive)
    fields = kind.split(naive).items
    return Group({"type": kind.name}, {**fields, "tzinfo": zone[0]} if zone else fields)


@handles(*_PATHS)
def _path(resolver: Resolver, call: Call) -> Any:
    pure = pathlib.PureWindowsPath if "Windows" in call.name else pathlib.PurePosixPath
    text = str(pure(*(resolver.of(step, str) for step in call.args)))
    return Group({"type": _PATHS[call.name]}, {"text": text})


@handles("uuid.UUID")
def _uuid(resolver: Resolver, call: Call) -> Any:
    return uuid.UUID(int=resolver.of(resolver.attributes(call.state).get("int"), int))


@handles("random.Random")
def _generator(resolver: Resolver, call: Call) -> Any:
    state = zip(("version", "words", "gauss"), resolver.of(call.state, tuple), strict=True)
    return Group({"type": "python_generator"}, dict(state))


@handles(*_NAMESPACES)
def _namespace(resolver: Resolver, call: Call) -> Any:
    return Group({"type": _NAMESPACES[call.name]}, resolver.attributes(call.state))


@handles(*_LIBRARY_DICTS)
def _library_dict(resolver: Resolver, call: Call) -> Any:
    if not (call.args or call.pairs) and call.state is not None:  # an older form, not its items
        raise NotKnown
    entries = _entries(resolver, call)
    resolver.notes.add("instances became plain dicts", call.name)
    return entries


@handles("copyreg._reconstructor", "copyreg.__newobj__")
def _before_protocol_2(resolver: Resolver, call: Call) -> Any:
    return resolver.value(modern(resolver, call))


def modern(resolver: Resolver, call: Call) -> Call:
    """The call that protocol 2 would have given."""
    if call.name == "copyreg.__newobj__":
        made = Call(call.args[0], call.args[1:], is_new=True)
    elif call.name == "copyreg._reconstructor":
        cls, base, contents = call.args
        made = Call(cls, is_new=True)
        if type(base) is Name and base.text == "builtins.dict":
            made.pairs = [each for pair in resolver.of(contents, dict).items() for each in pair]
        elif type(base) is Name and base.text == "builtins.list":
            made.items = list(resolver.of(contents, list))
        elif contents is not None:
            is_named = class_constant(made.name, "_fields", tuple) is not None
            made.args = resolver.of(contents, tuple) if is_named else (contents,)
    else:
        return call
    resolver.spend(len(call.args) + len(call.pairs) + len(call.items))
    made.state = call.state
    made.pairs += call.pairs
    made.items += call.items
    return made


def _time_zone(resolver: Resolver, call: Call) -> Any:
    """It is made by a method, which a call of `getattr` names."""
    maker = call.maker
    owner = maker.args[0] if type(maker) is Call and maker.args else maker
    if not (type(owner) is Name and owner.text.startswith("zoneinfo.ZoneInfo") and call.args):
        raise NotKnown
    return Group({"type": "zoneinfo"}, {"key": call.args[0]})


def class_constant(class_name: str, name: str, kind: type) -> Any:
    """What a pickle leaves to an object's class, if that class is imported already, or else None.

    No attribute is looked up in the usual way, since that may run code or import more.
    """
    module, _, short = class_name.rpartition(".")
    cls = inspect.getattr_static(sys.modules.get(module), short, None)
    found = inspect.getattr_static(cls, name, None)
    return found if type(found) is kind else None


def _named_tuple(resolver: Resolver, call: Call) -> Any:
    """Only its class shows that the arguments are items, as they are for optax's states."""
    is_bare = call.is_new and not (call.state or call.keywords or call.items or call.pairs)
    fields = class_constant(call.name, "_fields", tuple) if is_bare else None
    if fields is None or len(fields) != len(call.args):
        raise NotKnown
    attrs = {"type": "tuple", "class": call.name}
    return Group(attrs, dict(enumerate(call.args)), {"fields": list(fields)})


def _instance(resolver: Resolver, call: Call) -> Any:
    """One that needs no constructor, and so is stored as `save` would store it."""
    if not call.name or call.args or call.keywords or (call.pairs and call.items):
        raise NotKnown
    if call.pairs or call.items:
        attributes = resolver.attributes(call.state)
        items = resolver.entries(call) or dict(enumerate(call.items))
        # Of Python's dicts, only an ordered one is pickled as a call without arguments.
        kind = "list" if call.items else "" if call.is_new else "ordered_dict"
        attrs = {**({"type": kind} if kind else {}), "class": call.name}
        return Group(attrs, items, {"attributes": attributes} if attributes else {})
    if not call.is_new:
        raise NotKnown
    attrs = {"type": "object", "class": call.name}
    try:
        return Group(attrs, resolver.attributes(call.state))
    except NotKnown:
        return Group(attrs, {}, {"state": call.state})


OBJECT_RULES.extend((_time_zone, _named_tuple, _instance))
