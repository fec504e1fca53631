"""The standard library's value types, each as a record of plain fields."""

from __future__ import annotations

import datetime as dt
import decimal
import fractions
import os
import pathlib
import re
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

from .kind import Kind, Record, Unstorable


def _fields(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda obj: {name: getattr(obj, name) for name in names}


def _path(pure: type, concrete: type, native: bool) -> list[Kind]:
    """A concrete path of another operating system can only come back as a pure one."""
    flavour = pure.__name__.removeprefix("Pure").removesuffix("Path").lower()
    return [
        Record(name, cls, lambda path: {"text": str(path)}, lambda text, make=make: make(text))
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
        raise Unstorable("a time zone without a key")
    return {"key": zone.key}


_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_STEPS = _fields("start", "stop", "step")

KINDS: list[Kind] = [
    Record("range", range, _STEPS, lambda start, stop, step: range(start, stop, step)),
    Record("slice", slice, _STEPS, lambda start, stop, step: slice(start, stop, step)),
    Record(
        "bytearray",
        bytearray,
        lambda b: {"bytes": bytes(b)},
        lambda bytes: bytearray(bytes),
        keeps_identity=True,
    ),
    *_path(pathlib.PurePosixPath, pathlib.PosixPath, os.name != "nt"),
    *_path(pathlib.PureWindowsPath, pathlib.WindowsPath, os.name == "nt"),
    Record("datetime", dt.datetime, _fields(*_DATE, *_TIME), dt.datetime),
    Record("date", dt.date, _fields(*_DATE), dt.date),
    Record("time", dt.time, _fields(*_TIME), dt.time),
    Record("timedelta", dt.timedelta, _fields("days", "seconds", "microseconds"), dt.timedelta),
    Record(
        "timezone",
        dt.timezone,
        _timezone,
        lambda offset, name: dt.timezone(offset) if name is None else dt.timezone(offset, name),
    ),
    Record("zoneinfo", zoneinfo.ZoneInfo, _zone_key, zoneinfo.ZoneInfo),
    Record(
        "decimal",
        decimal.Decimal,
        lambda d: {"value": str(d)},
        lambda value: decimal.Decimal(value),
    ),
    Record(
        "fraction",
        fractions.Fraction,
        _fields("numerator", "denominator"),
        lambda numerator, denominator: fractions.Fraction(int(numerator), int(denominator)),
    ),
    Record("uuid", uuid.UUID, _fields("hex"), lambda hex: uuid.UUID(hex)),
    Record(
        "pattern",
        re.Pattern,
        _fields("pattern", "flags"),
        lambda pattern, flags: re.compile(pattern, flags & ~re.DEBUG),  # that flag prints
    ),
]
