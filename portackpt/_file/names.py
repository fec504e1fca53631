"""Keys as HDF5 link names, and back (spec/format.md, "Names")."""

from __future__ import annotations

import datetime
import enum
import hashlib
import numbers
import pathlib
import re
from collections.abc import Container
from typing import Any
from urllib.parse import unquote_to_bytes

from .._core import MAX_NAME_SIZE

_SPECIAL = re.compile(r"^[.@]|[%/\x00-\x1f\x7f\ud800-\udfff]")
_INTEGER = re.compile(r"@(0|-?[1-9][0-9]{0,18})")
_CONSTANTS = {"@None": None, "@True": True, "@False": False}
_LONGEST_LABEL = 80


def _percent(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass"))


def escape(text: str) -> str:
    return _SPECIAL.sub(_percent, text) if text else "%"


def unescape(name: str) -> str:
    if "%" not in name:
        return name
    try:
        return "" if name == "%" else unquote_to_bytes(name).decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return name


def name_of(key: object) -> str | None:
    """The name that spells `key`, or None if the key has to be stored as a value."""
    if type(key) is str:
        name = escape(key)
        return name if len(name) * 4 <= MAX_NAME_SIZE or _fits(name) else None
    if key is None or type(key) is bool or (type(key) is int and abs(key) < 2**63):
        return f"@{key}"
    return None


def _fits(name: str) -> bool:
    return len(name.encode()) <= MAX_NAME_SIZE


def key_of(name: str) -> object:
    if name[0] != "@":
        return unescape(name)
    return int(name[1:]) if _INTEGER.fullmatch(name) else _CONSTANTS.get(name, name)


def describe_key(key: object) -> str:
    """Text that is the same for equal keys in every process."""
    import dataclasses  # slow to import, and `inspect` never gets here

    if isinstance(key, tuple):
        return f"({','.join(map(describe_key, key))})"
    if isinstance(key, frozenset):
        return f"{{{','.join(sorted(map(describe_key, key)))}}}"
    if isinstance(key, enum.Enum):
        return f"{type(key).__name__}:{key.name}"
    if dataclasses.is_dataclass(key) and not isinstance(key, type):
        fields = [field.name for field in dataclasses.fields(key) if field.compare]
        return type(key).__name__ + describe_key(tuple(getattr(key, f, None) for f in fields))
    if isinstance(key, type):
        return key.__qualname__
    if type(key) is int and abs(key) >= 2**63:
        return hex(key)
    if key is None or isinstance(key, (str, bytes, range)):
        return repr(key)
    dated = (datetime.date, datetime.time, datetime.timedelta)
    if isinstance(key, (numbers.Number, pathlib.PurePath, *dated)) or (
        type(key).__module__ == "torch" and type(key).__name__ in ("dtype", "device")
    ):
        return str(key)
    return type(key).__name__


def label_of(key: object, taken: Container[str], position: int) -> str:
    """A name for a key that has no spelling. It carries no meaning, but is stable and readable."""
    text = describe_key(key)
    if len(text) > _LONGEST_LABEL:
        digest = hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()
        text = f"{text[:_LONGEST_LABEL]}#{digest[:16]}"
    label = "@=" + escape(text).replace(".", "%2E")
    return f"{label}~{position}" if label in taken else label


def _are_ordinary(keys: list[Any]) -> bool:
    """Whether each key is its own name. Looking at all at once is many times faster."""
    if set(map(type, keys)) != {str} or max(map(len, keys)) * 4 > MAX_NAME_SIZE:
        return False
    joined = f"/{'/'.join(keys)}/"
    return (
        joined.count("/") == len(keys) + 1
        and joined.isprintable()
        and not any(special in joined for special in ("%", "//", "/.", "/@"))
    )


def names_of(keys: list[object]) -> list[str]:
    """The link name of each key of one mapping."""
    if _are_ordinary(keys):
        return list(map(str, keys))
    names: dict[str, None] = {}
    for position, key in enumerate(keys):
        names[name_of(key) or label_of(key, names, position)] = None
    return list(names)
