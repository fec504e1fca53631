"""Python's scalars, and the standard library's value types, each as a group of plain fields."""

from __future__ import annotations

import datetime as dt
import decimal
import fractions
import numbers
import os
import pathlib
import re
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

from ..._engine.capabilities import Assigns
from ..._engine.kind import Atom, Kind, Parts, Types, Unstorable, Value
from ..._file import atoms
from ..._file.entry import Entry

# Python's division and gcd take quadratic time.
MOST_BITS = 1 << 16


class Plain(Atom):
    """The engine stores these by itself."""

    name = "plain"


class Struct(Value, Assigns):
    """A value that is rebuilt from named fields. One that `is_shared` keeps its identity."""

    names_class = False

    def __init__(
        self,
        name: str,
        base: type | None,
        fields: Callable[[Any], dict[str, Any]],
        make: Callable[..., Any],
        types: Types | None = None,
        *,
        is_shared: bool = False,
    ) -> None:
        self.name, self.base, self._fields, self._make = name, base, fields, make
        self.item_types, self.is_shared = types or {}, is_shared

    def split(self, obj: Any) -> Parts:
        return Parts(self._fields(obj), {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return self._make(**parts.items)

    def can_assign(self, obj: Any, entry: Entry) -> bool:
        return self.is_shared and entry.type == self.name

    def assign(self, obj: Any, saved: Any) -> None:
        obj[:] = saved

    def validate(self, cls: Any, parts: Parts) -> None:
        for name in self.item_types:
            value = parts.items.get(name)
            if isinstance(value, int) and value.bit_length() > MOST_BITS:
                raise Unstorable(
                    f"a {self.name} whose {name!r} has more than {MOST_BITS:,} bits",
                    "store its integers instead",
                )


def _fields(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda obj: {name: getattr(obj, name) for name in names}


def _path(pure: type, concrete: type, native: bool) -> list[Kind]:
    """A concrete path of another operating system can only come back as a pure one."""
    flavour = pure.__name__.removeprefix("Pure").removesuffix("Path").lower()
    return [
        Struct(name, cls, lambda path: {"text": str(path)}, lambda text, make=make: make(text))
        for name, cls, make in [
            (f"pure_{flavour}_path", pure, pure),
            (f"{flavour}_path", concrete, concrete if native else pure),
        ]
    ]


def _timezone(zone: dt.timezone) -> dict[str, Any]:
    offset = zone.utcoffset(None)
    named = zone.tzname(None) != dt.timezone(offset).tzname(None)
    return {"offset": offset, "name": zone.tzname(None) if named else None}


def _zone_key(zone: zoneinfo.ZoneInfo) -> dict[str, Any]:
    if zone.key is None:
        raise Unstorable("a time zone without a key", "make it with ZoneInfo(key)")
    return {"key": zone.key}


_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_SPAN = ("days", "seconds", "microseconds")
_STEPS = _fields("start", "stop", "step")
_INTEGERS = {
    name: int for name in (*_DATE, *_TIME, *_SPAN, "start", "stop", "step") if name != "tzinfo"
}

PLAIN, PLAIN_CLASSES = Plain(), tuple(atoms.ENCODERS)

KINDS: list[Kind] = [
    Struct("range", range, _STEPS, lambda start, stop, step: range(start, stop, step), _INTEGERS),
    Struct("slice", slice, _STEPS, lambda start, stop, step: slice(start, stop, step)),
    Struct(
        "bytearray",
        bytearray,
        lambda b: {"bytes": bytes(b)},
        lambda bytes: bytearray(bytes),
        {"bytes": bytes},
        is_shared=True,
    ),
    *_path(pathlib.PurePosixPath, pathlib.PosixPath, os.name != "nt"),
    *_path(pathlib.PureWindowsPath, pathlib.WindowsPath, os.name == "nt"),
    Struct("datetime", dt.datetime, _fields(*_DATE, *_TIME), dt.datetime, _INTEGERS),
    Struct("date", dt.date, _fields(*_DATE), dt.date, _INTEGERS),
    Struct("time", dt.time, _fields(*_TIME), dt.time, _INTEGERS),
    Struct("timedelta", dt.timedelta, _fields(*_SPAN), dt.timedelta, _INTEGERS),
    Struct(
        "timezone",
        dt.timezone,
        _timezone,
        lambda offset, name: dt.timezone(offset) if name is None else dt.timezone(offset, name),
    ),
    Struct("zoneinfo", zoneinfo.ZoneInfo, _zone_key, zoneinfo.ZoneInfo, {"key": str}),
    Struct(
        "decimal",
        decimal.Decimal,
        lambda d: {"value": str(d)},
        lambda value: decimal.Decimal(value),
        {"value": str},
    ),
    Struct(
        "fraction",
        fractions.Fraction,
        _fields("numerator", "denominator"),
        lambda numerator, denominator: fractions.Fraction(int(numerator), int(denominator)),
        dict.fromkeys(("numerator", "denominator"), numbers.Integral),
    ),
    Struct("uuid", uuid.UUID, _fields("hex"), lambda hex: uuid.UUID(hex), {"hex": str}),
    Struct(
        "pattern",
        re.Pattern,
        _fields("pattern", "flags"),
        lambda pattern, flags: re.compile(pattern, flags & ~re.DEBUG),  # that flag prints
        {"pattern": (str, bytes), "flags": int},
    ),
]
