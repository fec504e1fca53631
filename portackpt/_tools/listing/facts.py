from __future__ import annotations

from typing import NamedTuple

from ..._errors import CorruptError
from ..._file import paths
from ..._file.file import File
from ..._file.node import Node
from .labels import ARRAYS


class Description(NamedTuple):
    """What `Checkpoint.info` and `inspect --json` both tell of a node."""

    type: str
    dtype: str | None
    shape: tuple[int, ...] | None
    device: str | None
    class_name: str | None


def size_of(node: Node) -> int:
    """The bytes from `node` down, counting tied ones once."""
    return node.nbytes if node.children is None else sum(n.nbytes for n in paths.datasets(node))


def describe(node: Node) -> Description:
    attrs, is_tensor = node.attrs, node.is_tensor
    has_shape = is_tensor or node.type in ARRAYS
    return Description(
        node.type,
        str(attrs.get("dtype", node.dtype)) if has_shape else None,
        node.tensor_shape if has_shape else None,
        node.device if is_tensor else None,
        str(attrs["class"]) if "class" in attrs else None,
    )


def base_problem(file: File) -> str | None:
    """Why the file's base cannot be read, if anything."""
    try:
        file.require()
    except CorruptError as error:
        return str(error)
    return None
