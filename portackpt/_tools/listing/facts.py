"""What the tools say of a node, a size or a count."""

from __future__ import annotations

from typing import Any

from ..._errors import CorruptError
from ..._file import dtypes, paths
from ..._file.file import File
from ..._file.node import SEQUENCES, Node, nodes_under

ARRAYS = ("ndarray", "numpy_scalar")


def size_of(node: Node) -> int:
    """The bytes from `node` down, counting tied ones once."""
    return node.nbytes if node.children is None else sum(n.nbytes for n in paths.datasets(node))


def describe(node: Node) -> dict[str, Any]:
    """What `Checkpoint.info` and `inspect --json` both tell of a node."""
    attrs, is_tensor = node.attrs, node.is_tensor
    has_shape = is_tensor or node.type in ARRAYS
    return {
        "type": node.type,
        "dtype": str(attrs.get("dtype", node.dtype)) if has_shape else None,
        "shape": node.tensor_shape if has_shape else None,
        "device": node.device if is_tensor else None,
        "class_name": str(attrs["class"]) if "class" in attrs else None,
    }


def base_problem(file: File) -> str | None:
    """Why the file's base cannot be read, if anything."""
    try:
        file.require()
    except CorruptError as error:
        return str(error)
    return None


def hide_lost_rows(file: File) -> None:
    """A sequence whose columns are in a lost base has no rows to list, and is shown without any."""
    for node, rows in file.columns.rows.items() if file.columns and base_problem(file) else ():
        if any(each.id in file.facts.in_base for each in nodes_under(node)):
            node.attrs, node.children = rows.stored.attrs, rows.reserved


def kind_of(node: Node) -> str:
    """Such as float32[8, 8], ndarray int64[3], list[100], int or torch.nn.Linear."""
    if node.is_dense:
        return dtypes.describe(node.dtype, node.shape)
    kind = node.type
    if node.is_tensor or kind in ARRAYS:
        return f"{kind} {dtypes.describe(node.attrs.get('dtype', node.dtype), node.tensor_shape)}"
    if kind in SEQUENCES and "class" not in node.attrs:
        shape = node.shape if node.children is None else (sum(n[0] != "." for n in node.children),)
        return dtypes.describe(kind, shape)
    return str(node.attrs.get("class", kind))


def size_text(nbytes: float) -> str:
    if nbytes < 1000:
        return f"{nbytes} B"
    for unit in ("kB", "MB", "GB"):
        nbytes /= 1000
        if nbytes < 999.95:
            return f"{nbytes:.1f} {unit}"
    return f"{nbytes / 1000:.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
