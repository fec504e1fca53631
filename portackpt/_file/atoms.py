"""Plain values that are one dataset each: scalars, text, bytes and long lists of like scalars."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .node import Node

# Larger values go with the tensors, so that opening a file does not read them.
LARGEST_INLINE = 4096
SHORTEST_PACKED = 16

_INT64 = range(-(2**63), 2**63)
_CODES = {"bool": "?", "int64": "q", "float64": "d"}
_SCALAR_DTYPES: dict[type, str] = {bool: "bool", int: "int64", float: "float64"}
_COLUMNS = {(cls.__name__, dtype) for cls, dtype in _SCALAR_DTYPES.items()}
_COLUMNS |= {("complex", "complex128"), ("str", "string")}


def dataset(kind: str, dtype: str, shape: tuple[int, ...], raw: bytes) -> Node:
    data = raw if len(raw) <= LARGEST_INLINE else memoryview(raw)
    return Node({"type": kind}, None, dtype, shape, len(raw), data)


def text(kind: str, value: str) -> Node:
    try:
        raw = value.encode()
        if b"\0" not in raw and len(raw) < 2**31:
            return dataset(kind, "string", (), raw or b"\0")
    except UnicodeEncodeError:
        raw = value.encode("utf-8", "surrogatepass")
    return dataset(kind, "uint8", (len(raw),), raw)


def read_text(node: Node, raw: bytes) -> str:
    return (raw.rstrip(b"\0") if node.dtype == "string" else raw).decode("utf-8", "surrogatepass")


def _integer(value: int) -> Node:
    if value in _INT64:
        return dataset("int", "int64", (), struct.pack("<q", value))
    return text("int", hex(value))


def _read_number(node: Node, raw: bytes) -> Any:
    return struct.unpack("<" + _CODES[node.dtype], raw)[0]


ENCODERS: dict[type, Callable[[Any], Node]] = {
    type(None): lambda _: dataset("none", "uint8", (0,), b""),
    type(...): lambda _: dataset("ellipsis", "uint8", (0,), b""),
    bool: lambda value: dataset("bool", "bool", (), bytes([value])),
    int: _integer,
    float: lambda value: dataset("float", "float64", (), struct.pack("<d", value)),
    complex: lambda z: dataset("complex", "complex128", (), struct.pack("<dd", z.real, z.imag)),
    str: lambda value: text("str", value),
    bytes: lambda value: dataset("bytes", "uint8", (len(value),), value),
}

DECODERS: dict[str, Callable[[Node, bytes], Any]] = {
    "none": lambda node, raw: None,
    "ellipsis": lambda node, raw: ...,
    "bool": lambda node, raw: bool(_read_number(node, raw)),
    "int": lambda node, raw: (
        int(read_text(node, raw), 16) if node.dtype == "string" else int(_read_number(node, raw))
    ),
    "float": lambda node, raw: float(_read_number(node, raw)),
    "complex": lambda node, raw: complex(*struct.unpack("<dd", raw)),
    "str": read_text,
    "bytes": lambda node, raw: raw,
}


def list_of(items: Iterable[Node]) -> Node:
    return Node({"type": "list"}, {str(number): item for number, item in enumerate(items)})


def list_of_atoms(items: Sequence[Any]) -> Node:
    """A list of plain values as `save` stores it, which packs only a long one."""
    packed = pack("list", items) if len(items) >= SHORTEST_PACKED else None
    return packed or list_of(ENCODERS[type(each)](each) for each in items)


def pack(kind: str, items: Sequence[Any]) -> Node | None:
    """One 1-D dataset for `items`, if they are all of one scalar type that allows it."""
    types = set(map(type, items))
    if len(types) != 1:
        return None
    [item_type] = types
    if item_type is str:
        return _pack_text(kind, items)
    if item_type is complex:
        halves = [half for z in items for half in (z.real, z.imag)]
        return dataset(kind, "complex128", (len(items),), struct.pack(f"<{len(halves)}d", *halves))
    if item_type not in _SCALAR_DTYPES:
        return None
    dtype = _SCALAR_DTYPES[item_type]
    try:
        raw = struct.pack(f"<{len(items)}{_CODES[dtype]}", *items)
    except struct.error:  # an int beyond 64 bits
        return None
    return dataset(kind, dtype, (len(items),), raw)


def _pack_text(kind: str, items: Sequence[str]) -> Node | None:
    try:
        encoded = list(map(str.encode, items))
    except UnicodeEncodeError:
        return None
    width, joined = max(1, *map(len, encoded)), b"".join(encoded)
    if (width > 64 and width * len(items) > 8 * len(joined)) or b"\0" in joined:
        return None
    raw = b"".join([item.ljust(width, b"\0") for item in encoded])
    return dataset(kind, "string", (len(items),), raw)


def is_column(node: Node) -> bool:
    """Whether it is a column of scalars that `unpack` reads, or of None."""
    return node.type == "none" or ((node.type, node.dtype) in _COLUMNS and len(node.shape) == 1)


def unpack(node: Node, raw: bytes) -> list[Any]:
    count = math.prod(node.shape)
    if node.dtype == "string":
        width = len(raw) // max(count, 1)
        texts = [raw[i * width : (i + 1) * width] for i in range(count)]
        return [each.rstrip(b"\0").decode("utf-8", "surrogatepass") for each in texts]
    if node.dtype == "complex128":
        return [complex(*pair) for pair in struct.iter_unpack("<dd", raw)]
    return list(struct.unpack(f"<{count}{_CODES[node.dtype]}", raw))
