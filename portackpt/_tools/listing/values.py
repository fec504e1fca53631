"""Plain values in a form that both `repr` and JSON show well. No class is ever looked up."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Iterator
from typing import Any

from ..._errors import LimitError
from ..._file import atoms, paths
from ..._file.file import File
from ..._file.node import KEYS, SEQUENCES, VALUE, Node, malformed
from .facts import ARRAYS, kind_of

# Groups of fields that read better as the one text that Python prints for them.
SPELLED = frozenset(
    {"posix_path", "pure_posix_path", "windows_path", "pure_windows_path"}
    | {"date", "time", "datetime", "timedelta", "timezone"}
    | {"decimal", "fraction", "uuid", "range", "slice"}
)
WRAPPERS = ("scalar_subclass", "enum")

_NAMED = ("device", "torch_constant", "callable", "reference", "unsupported")
_LONGEST_PREVIEW = 60
_MOST_REPEATED = 16 << 20
# Importing NumPy would take a third of the time that `inspect` has.
_CODES = {
    **{f"int{8 << i}": code for i, code in enumerate("bhiq")},
    **{f"uint{8 << i}": code for i, code in enumerate("BHIQ")},
    **{f"float{16 << i}": code for i, code in enumerate("efd")},
    "bool": "?",
}


class _Bare(str):
    """What JSON has no type for. It is shown without quotes."""

    __repr__ = str.__str__


@contextlib.contextmanager
def decoding(node: Node, path: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, struct.error):
        raise malformed(path, f"its data does not fit its type, {node.type}") from None


def is_small_value(node: Node) -> bool:
    """Whether this is a dataset, neither a tensor nor an array, that came with the file's index."""
    is_at_hand = node.children is None and (node.data is not None or not node.nbytes)
    return is_at_hand and node.attrs.get("type", "ndarray") != "ndarray"


def is_text(node: Node) -> bool:
    """Or bytes, or a packed list of strings."""
    return node.dtype == "string" or node.type in ("str", "bytes")


def value_of(file: File, node: Node, path: str) -> Any:
    """None, a bool, a finite number, a string, or lists and dicts of these."""
    if node.children is not None:
        _refuse_blow_up(node, path)
    return _value(file, node, path)


def _refuse_blow_up(top: Node, path: str) -> None:
    """What is shared is written out for each of its paths, and a tiny file can have a million."""
    seen: set[Node] = set()
    repeated = 0
    for below, node in paths.walk(top):
        if node in seen:
            repeated += len(below) + (0 if node.is_dense else node.nbytes)
        if repeated > _MOST_REPEATED:
            raise LimitError(
                f"{paths.shown(path)} repeats more than {_MOST_REPEATED >> 20} MiB of shared "
                "values, which is too much to write out",
                "read it with portackpt.open",
            )
        seen.add(node)


def _value(file: File, node: Node, path: str) -> Any:
    if node.children is None:
        with decoding(node, path):
            return _dataset(file, node)
    if node.is_tensor:
        return _Bare(kind_of(node))
    items = {name: _value(file, child, paths.join(path, name)) for name, child in node.items()}
    if node.type in SEQUENCES:
        return list(items.values())
    if node.type in WRAPPERS and "value" in items:
        return items["value"]
    if node.type in SPELLED and (text := _spelled(file, node)) is not None:
        return _Bare(text)
    if VALUE in items:
        return items[VALUE]
    return {_key(file, node, name, path): value for name, value in items.items()}


def preview(file: File, node: Node, path: str, *, whole: bool = False) -> str:
    text = repr(value_of(file, node, path))
    return text if whole or len(text) <= _LONGEST_PREVIEW else text[: _LONGEST_PREVIEW - 3] + "..."


def _key(file: File, group: Node, name: str, path: str) -> str:
    """A string is itself, unless it could be taken for the name of another kind of key."""
    stored = (group.get(KEYS) or group).get(name) if name.startswith("@=") else None
    if stored is not None and stored.children is None and stored.type == "str":
        return file.text(stored, path)
    if "%" not in name or name.startswith(("@", "%40")):
        return name
    from ..._file.names import unescape  # slow to import, and seldom needed

    return unescape(name)


def _scalar(value: Any) -> Any:
    if type(value) is int:
        return value if value.bit_length() <= 64 else _Bare(hex(value))
    if value is None or type(value) in (bool, str):
        return value
    return value if type(value) is float and math.isfinite(value) else _Bare(repr(value))


def _dataset(file: File, node: Node) -> Any:
    kind = node.type
    if kind in atoms.DECODERS:
        return _scalar(atoms.DECODERS[kind](node, file.raw(node)))
    if kind in _NAMED:
        return _Bare(atoms.read_text(node, file.raw(node)))
    if kind in SEQUENCES:
        return list(map(_scalar, atoms.unpack(node, file.raw(node))))
    is_small = 0 < node.nbytes <= atoms.LARGEST_INLINE
    if is_small and (node.is_dense or kind in ARRAYS) and (numbers := _numbers(file, node)):
        nested = list(map(_scalar, numbers))
        for length in reversed(node.shape):
            nested = [nested[start : start + length] for start in range(0, len(nested), length)]
        return nested[0]
    return _Bare(kind_of(node))


def _numbers(file: File, node: Node) -> list[Any] | None:
    dtype, raw = node.dtype, file.raw(node)
    if dtype == "bfloat16":  # the upper half of a float32
        dtype, raw = "float32", b"".join(b"\0\0" + raw[i : i + 2] for i in range(0, len(raw), 2))
    if dtype in ("complex64", "complex128"):
        pairs = struct.iter_unpack("<ff" if dtype == "complex64" else "<dd", raw)
        return [complex(*pair) for pair in pairs]
    if dtype in _CODES:
        return [number for (number,) in struct.iter_unpack("<" + _CODES[dtype], raw)]
    return None


def _spelled(file: File, node: Node) -> str | None:
    """None for a value that has to be shown by its fields."""
    from ..._backends.python.values import KINDS
    from ..._engine.kind import Parts

    kinds = {kind.name: kind for kind in KINDS if kind.name in SPELLED or kind.name == "zoneinfo"}

    def build(node: Node) -> Any:
        if node.children is None:
            return atoms.DECODERS[node.type](node, file.raw(node))
        fields = {name: build(child) for name, child in node.items()}
        return kinds[node.type].build(None, None, Parts(fields, {}))

    try:
        return str(build(node))
    except Exception:  # each constructor refuses in its own way
        return None
