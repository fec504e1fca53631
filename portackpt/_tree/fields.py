"""What the parts of each type have to be. A constructor would take a range of 10**12 for a list."""

from __future__ import annotations

import collections
import gc
import numbers
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch

from .kind import Parts, Unstorable

# Python's division and gcd take quadratic time.
MOST_BITS = 1 << 16
MOST_VALUES = 1 << 12
_SHOWN_BY_NAME = (type, FunctionType, BuiltinFunctionType, torch.Tensor)

_Types = type | tuple[type, ...]

_INTEGERS = "year month day hour minute second microsecond fold days seconds microseconds"
_ITEMS: dict[str, dict[str, _Types]] = {
    **dict.fromkeys(
        ("date", "time", "datetime", "timedelta"), dict.fromkeys(_INTEGERS.split(), int)
    ),
    "range": dict.fromkeys(("start", "stop", "step"), int),
    "fraction": dict.fromkeys(("numerator", "denominator"), numbers.Integral),
    "bytearray": {"bytes": bytes},
    "decimal": {"value": str},
    "uuid": {"hex": str},
    "zoneinfo": {"key": str},
    "pattern": {"pattern": (str, bytes), "flags": int},
    "numpy_other": {"dtype": np.dtype, "shape": tuple, "scalar": bool, "data": (bytes, list)},
    "partial": {"args": tuple, "keywords": dict},
    "hook_handle": {"id": int, "tables": list},
    "weight_norm_hook": {"name": str},
}
_NAME_LISTS = ("fields", "parameters", "buffers", "modules", "non_persistent")
_EXTRAS: dict[str, _Types] = {
    **dict.fromkeys(_NAME_LISTS, list),
    **dict.fromkeys(("attributes", "hooks"), dict),
    **dict.fromkeys(("items_are_attributes", "parametrized", "scheduled"), bool),
    "maxlen": int,
}


def check_small(value: Any) -> None:
    """For what goes to code that may print it or go through it, however often a part repeats."""
    pending, left = [value], MOST_VALUES
    while pending:
        value = pending.pop()
        left -= 1 + (len(value[:MOST_VALUES]) if type(value) is range else 0)
        if left < 0 or (isinstance(value, np.ndarray) and value.dtype.hasobject):
            raise Unstorable(f"a value that stands for more than {MOST_VALUES:,} others")
        if not isinstance(value, _SHOWN_BY_NAME):
            pending += gc.get_referents(value)[: left + 1]


def check_sizes(kind: str, parts: Parts) -> None:
    if kind == "enum":
        check_small(parts.items.get("value"))
    for name in _ITEMS.get(kind, ()):
        value = parts.items.get(name)
        if isinstance(value, int) and value.bit_length() > MOST_BITS:
            raise Unstorable(f"a {kind} whose {name!r} has more than {MOST_BITS:,} bits")


def _is_hook_entry(entry: Any) -> bool:
    return type(entry) is tuple and len(entry) == 2 and type(entry[0]) is int


def check(kind: str, parts: Parts) -> None:
    items, extras = parts
    check_sizes(kind, parts)
    for name, types in _ITEMS.get(kind, {}).items():
        value = items.get(name)
        if name in items and not isinstance(value, types):
            raise TypeError(f"its {name!r} is a {type(value).__name__}")
    if kind == "hooks" and not all(map(_is_hook_entry, items.values())):
        raise TypeError("it does not hold pairs of an id and a hook")
    for name, value in extras.items():
        if not isinstance(value, _EXTRAS.get(name, object)):
            raise TypeError(f"its '.{name}' is a {type(value).__name__}")
        if name in _NAME_LISTS and not all(isinstance(each, str) for each in extras[name]):
            raise TypeError(f"its '.{name}' is not a list of names")
    if not all(type(each) is collections.OrderedDict for each in extras.get("hooks", {}).values()):
        raise TypeError("its '.hooks' holds something that is not a table of hooks")
