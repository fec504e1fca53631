"""NumPy arrays, scalars and dtypes. Numbers are datasets; the rest are records."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._format import atoms, dtypes
from .._format.node import Node
from .kind import Kind, Record, Unstorable


def is_numeric(value: Any) -> bool:
    """Whether this is an array or a scalar that one dataset can hold."""
    return (
        (type(value) is np.ndarray or isinstance(value, np.generic))
        and value.dtype.isnative
        and dtypes.to_numpy(value.dtype.name) is not None
    )


def to_node(value: Any) -> Node:
    attrs = {"type": "ndarray" if type(value) is np.ndarray else "numpy_scalar"}
    if value.flags.f_contiguous and not value.flags.c_contiguous:
        attrs["order"] = "F"
    data = value.tobytes() if value.nbytes <= atoms.LARGEST_INLINE else value
    return Node(attrs, None, value.dtype.name, value.shape, value.nbytes, data)


def empty_for(node: Node) -> np.ndarray[Any, Any]:
    dtype = dtypes.to_numpy(node.dtype)
    if dtype is None:
        raise Unstorable(f"an array of {node.dtype}, which NumPy lacks")
    return np.empty(node.shape, dtype)


def from_node(node: Node, filled: np.ndarray[Any, Any]) -> Any:
    if node.type == "numpy_scalar":
        return filled[()]
    return np.asfortranarray(filled) if node.attrs.get("order") == "F" else filled


def _describe(dtype: np.dtype[Any]) -> Any:
    if dtype.names is not None and dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        return {
            "names": list(dtype.names),
            "formats": [_describe(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "itemsize": dtype.itemsize,
        }
    if dtype.subdtype is not None:
        return _describe(dtype.subdtype[0]), dtype.subdtype[1]
    if dtype.isnative and dtypes.to_numpy(dtype.name) is not None:
        return dtype.name
    if dtype.kind == "T":
        return "T"
    if dtype.isbuiltin == 2:
        raise Unstorable(f"of the NumPy dtype {dtype}, which the format lacks")
    return dtype.str


def _dtype(description: Any) -> np.dtype[Any]:
    if isinstance(description, dict):
        description = {**description, "formats": [_dtype(f) for f in description["formats"]]}
        structured: np.dtype[Any] = np.dtype(description)
        return structured
    if isinstance(description, tuple):
        return np.dtype((_dtype(description[0]), description[1]))
    known = dtypes.to_numpy(description)
    return np.dtype(description) if known is None else known


def _split(value: Any) -> dict[str, Any]:
    array = np.asarray(value)
    fields = {"dtype": array.dtype, "shape": array.shape, "scalar": array is not value}
    if not array.dtype.hasobject:
        return {**fields, "data": array.tobytes()}
    if array.dtype.names is not None:
        raise Unstorable("a structured array that holds objects")
    return {**fields, "data": list(array.flat)}


def _join(dtype: np.dtype[Any], shape: tuple[int, ...], scalar: bool, data: Any) -> Any:
    # Bytes must never become the pointers of an object array.
    count = math.prod(shape)
    if len(data) != (count if dtype.hasobject else count * dtype.itemsize):
        raise ValueError("its data does not fit its shape")
    if dtype.hasobject:
        if dtype.itemsize > 16:
            raise ValueError("it is a structured array that holds objects")
        array = np.empty(count, dtype)
        for index, item in enumerate(data):
            array[index] = item
    else:
        array = np.frombuffer(bytearray(data), dtype) if data else np.zeros(count, dtype)
    return array.reshape(shape)[()] if scalar else array.reshape(shape)


DTYPE = Record(
    "numpy_dtype",
    None,
    lambda d: {"description": _describe(d)},
    lambda description: _dtype(description),
)
OTHER = Record("numpy_other", None, _split, _join, keeps_identity=True)
KINDS: list[Kind] = [DTYPE, OTHER]
