"""What a message calls a saved node."""

from __future__ import annotations

from typing import Any

from . import dtypes
from .node import Node

_NAMES = {"none": "None", "stateful": "an object with a state dict", "numpy_other": "a NumPy array"}


def with_article(noun: str) -> str:
    return f"{'an' if noun[:1].lower() in 'aeio' else 'a'} {noun}"


def describe_node(node: Node | None) -> str:
    if node is not None and node.is_subclass:
        name = str(node.attrs.get("class")).rpartition(".")[2]
        inner = {key: describe_node(each) for key, each in node.items() if each.is_array}
        return describe_subclass(name, node.attrs.get("dtype"), node.tensor_shape, inner)
    if node is None or not (node.is_tensor or node.type == "ndarray"):
        kind = node.type if node else "dict"
        return _NAMES.get(kind) or with_article(kind.replace("_", " "))
    if node.type == "uninitialized" and not node.is_meta:
        return "uninitialised"
    prefix = "" if node.is_dense else "meta " if node.is_meta else f"{node.type} "
    prefix += f"{node.attrs['key_impl']} keys in " if "key_impl" in node.attrs else ""
    return prefix + dtypes.describe(node.attrs.get("dtype", node.dtype), node.tensor_shape)


def describe_subclass(name: str, dtype: Any, shape: Any, inner: dict[str, str]) -> str:
    parts = ", ".join(f"{key} {text}" for key, text in inner.items())
    return f"{name} {dtypes.describe(dtype, shape)}" + (f" ({parts})" if parts else "")
