"""A few words for a node, a size or a count."""

from __future__ import annotations

from ..._file import dtypes
from ..._file.node import SEQUENCES, Node

ARRAYS = ("ndarray", "numpy_scalar")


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
