"""Python's containers and value types, and objects of any class, from their records."""

from __future__ import annotations

import collections
import datetime as dt
import pathlib
import re
import uuid
from typing import Any

from ..._engine import registry
from ..described import Group
from .records import Name, Record
from .resolver import NAME_RULES, OBJECT_RULES, NotKnown, Resolver, handles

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
_LIGHTNING_DICTS = (
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)


def _items(resolver: Resolver, record: Record) -> list[Any]:
    given = resolver.of(record.args[0], list, tuple) if record.args else ()
    return [*given, *record.items]


def _entries(resolver: Resolver, record: Record) -> dict[Any, Any]:
    given = resolver.of(record.args[0], dict, list, tuple) if record.args else {}
    if not isinstance(given, dict):
        pairs = [resolver.of(pair, list, tuple) for pair in given]
        given = dict(zip(resolver.keys(k for k, _ in pairs), (v for _, v in pairs), strict=True))
    else:
        resolver.keys(given)
    return {**given, **resolver.entries(record)}


@handles(*_MAPPINGS)
def _dict(resolver: Resolver, record: Record) -> Any:
    return _MAPPINGS[record.name](_entries(resolver, record))


@handles("collections.OrderedDict")
def _ordered_dict(resolver: Resolver, record: Record) -> Any:
    made = collections.OrderedDict(_entries(resolver, record))
    attributes = resolver.attributes(record.state)
    if attributes.keys() - {"_metadata"}:  # others could take the place of its methods
        return Group({"type": "ordered_dict"}, dict(made), {"attributes": attributes})
    vars(made).update({name: resolver.value(each) for name, each in attributes.items()})
    return made


@handles("collections.defaultdict")
def _defaultdict(resolver: Resolver, record: Record) -> Any:
    factory = record.args[0] if record.args else None
    return Group({"type": "defaultdict"}, resolver.entries(record), {"factory": factory})


@handles("builtins.list", "builtins.tuple")
def _list(resolver: Resolver, record: Record) -> Any:
    return (list if record.name.endswith("list") else tuple)(_items(resolver, record))


@handles("builtins.set", "builtins.frozenset")
def _set(resolver: Resolver, record: Record) -> Any:
    members = resolver.keys(_items(resolver, record))
    return frozenset(members) if record.name.endswith("frozenset") else set(members)


@handles("collections.deque")
def _deque(resolver: Resolver, record: Record) -> Any:
    return collections.deque(_items(resolver, record), *record.args[1:])


@handles("_codecs.encode", "builtins.bytes", "builtins.bytearray")
def _bytes(resolver: Resolver, record: Record) -> Any:
    """Before protocol 3, bytes are text with one character for each."""
    if len(record.args) == 2 and record.args[1] in ("latin1", "latin-1"):
        raw = resolver.of(record.args[0], str).encode("latin-1")
    elif len(record.args) <= 1 and record.name != "_codecs.encode":
        raw = resolver.raw(record.args[0]) if record.args else b""
    else:
        raise NotKnown
    return bytearray(raw) if record.name.endswith("bytearray") else raw


@handles(*_SIMPLE)
def _simple(resolver: Resolver, record: Record) -> Any:
    return _SIMPLE[record.name](*(resolver.of(each, *_PLAIN) for each in record.args))


@handles(*_FIELDS)
def _fields(resolver: Resolver, record: Record) -> Any:
    (kind, *fields), args = _FIELDS[record.name], record.args
    if kind == "fraction" and len(args) == 1:  # before Python 3.11
        found = re.fullmatch(r"(-?\d{1,999})(?:/(\d{1,999}))?", resolver.of(args[0], str))
        args = (int(found[1]), int(found[2] or 1)) if found else ()
    if len(args) != len(fields):
        raise NotKnown
    return Group({"type": kind}, dict(zip(fields, args, strict=True)))


@handles(*_DATED)
def _dated(resolver: Resolver, record: Record) -> Any:
    raw, *zone = record.args
    naive = _DATED[record.name](resolver.raw(raw))
    kind = registry.kind_of(naive)
    fields = kind.split(naive).items
    return Group({"type": kind.name}, {**fields, "tzinfo": zone[0]} if zone else fields)


@handles(*_PATHS)
def _path(resolver: Resolver, record: Record) -> Any:
    pure = pathlib.PureWindowsPath if "Windows" in record.name else pathlib.PurePosixPath
    text = str(pure(*(resolver.of(step, str) for step in record.args)))
    return Group({"type": _PATHS[record.name]}, {"text": text})


@handles("uuid.UUID")
def _uuid(resolver: Resolver, record: Record) -> Any:
    return uuid.UUID(int=resolver.of(resolver.attributes(record.state).get("int"), int))


@handles("random.Random")
def _generator(resolver: Resolver, record: Record) -> Any:
    state = zip(("version", "words", "gauss"), resolver.of(record.state, tuple), strict=True)
    return Group({"type": "python_generator"}, dict(state))


@handles(*_NAMESPACES)
def _namespace(resolver: Resolver, record: Record) -> Any:
    return Group({"type": _NAMESPACES[record.name]}, resolver.attributes(record.state))


@handles(*_LIGHTNING_DICTS)
def _lightning_dict(resolver: Resolver, record: Record) -> Any:
    resolver.notes.add("instances became plain dicts", record.name)
    return resolver.entries(record)


@handles("copyreg._reconstructor", "copyreg.__newobj__")
def _before_protocol_2(resolver: Resolver, record: Record) -> Any:
    return resolver.value(modern(resolver, record))


def modern(resolver: Resolver, record: Record) -> Record:
    """The record that protocol 2 would have given."""
    if record.name == "copyreg.__newobj__":
        made = Record(record.args[0], record.args[1:], is_new=True)
    elif record.name == "copyreg._reconstructor":
        cls, base, contents = record.args
        made = Record(cls, is_new=True)
        if type(base) is Name and base.text == "builtins.dict":
            made.pairs = [each for pair in resolver.of(contents, dict).items() for each in pair]
        elif type(base) is Name and base.text == "builtins.list":
            made.items = list(resolver.of(contents, list))
        elif contents is not None:
            made.args = (contents,)
    else:
        return record
    resolver.spend(len(record.args) + len(record.pairs) + len(record.items))
    made.state = record.state
    made.pairs += record.pairs
    made.items += record.items
    return made


def _time_zone(resolver: Resolver, record: Record) -> Any:
    """Its record calls a method, which a call of `getattr` names."""
    maker = record.maker
    owner = maker.args[0] if type(maker) is Record and maker.args else maker
    if not (type(owner) is Name and owner.text.startswith("zoneinfo.ZoneInfo") and record.args):
        raise NotKnown
    return Group({"type": "zoneinfo"}, {"key": record.args[0]})


def _instance(resolver: Resolver, record: Record) -> Any:
    """One that needs no constructor, and so is stored as `save` would store it."""
    if not record.name or record.args or record.keywords or (record.pairs and record.items):
        raise NotKnown
    if record.pairs or record.items:
        attributes = resolver.attributes(record.state)
        items = resolver.entries(record) or dict(enumerate(record.items))
        # Of Python's dicts, only an ordered one is pickled as a call without arguments.
        kind = "list" if record.items else "" if record.is_new else "ordered_dict"
        attrs = {**({"type": kind} if kind else {}), "class": record.name}
        return Group(attrs, items, {"attributes": attributes} if attributes else {})
    if not record.is_new:
        raise NotKnown
    attrs = {"type": "object", "class": record.name}
    try:
        return Group(attrs, resolver.attributes(record.state))
    except NotKnown:
        return Group(attrs, {}, {"state": record.state})


NAME_RULES.append({"builtins.Ellipsis": ...}.get)
OBJECT_RULES.extend((_time_zone, _instance))
