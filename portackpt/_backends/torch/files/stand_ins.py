"""The plain values that torch's weights-only unpickler refuses, made safe for it.

It fills only dicts and lists, and NumPy's own unpickling takes a file's word for whether bytes are
pointers. So such values are first stand-ins, which are replaced once the whole pickle is read.
"""

from __future__ import annotations

import argparse
import collections
import datetime
import math
import os
import pathlib
import types
from typing import Any

import numpy as np

from ...._engine.walk import arrays_in, substitute

_HARMLESS = (
    argparse.Namespace,
    types.SimpleNamespace,
    datetime.date,
    datetime.time,
    datetime.datetime,
    datetime.timedelta,
    datetime.timezone,
    frozenset,
    range,
    slice,
    # As the factories of defaultdicts.
    dict,
    list,
    int,
    float,
)
_PATHS = {
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
    "PosixPath": pathlib.PurePosixPath if os.name == "nt" else pathlib.PosixPath,
    "WindowsPath": pathlib.WindowsPath if os.name == "nt" else pathlib.PureWindowsPath,
}
_DICT_SUBCLASSES = (
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)


def _bytes(raw: bytes | str) -> bytes:
    return raw.encode() if isinstance(raw, str) else raw  # Python 2's strings arrive decoded


class StandIns:
    """For one pickle: pass `allowed` to `safe_globals`, then the result to `resolve`."""

    def __init__(self) -> None:
        self.plain_dicts: list[str] = []  # the classes whose instances became dicts
        dtypes: list[Any] = []
        arrays: list[Any] = []
        self._dtypes, self._arrays = dtypes, arrays
        self._containers: list[tuple[Any, Any]] = []  # what is filled, and what it stands for

        class Dtype:
            def __init__(self, code: str, *flags: bool) -> None:
                self.value = np.dtype(str(code))
                dtypes.append(self)

            def __setstate__(self, state: tuple[Any, ...]) -> None:
                self.value = _dtype(self.value, state)

        class Array:
            def __init__(self, *blank: object) -> None:
                arrays.append(self)

            def __setstate__(self, state: tuple[Any, ...]) -> None:
                self.state = state

        by_name: dict[str, Any] = {
            **{f"{cls.__module__}.{cls.__name__}": cls for cls in _HARMLESS},
            **{f"pathlib.{name}": cls for name, cls in _PATHS.items()},
            **{f"pathlib._local.{name}": cls for name, cls in _PATHS.items()},
            **{name: self._plain_dict(name) for name in _DICT_SUBCLASSES},
            "builtins.bytes": lambda: b"",
            "collections.defaultdict": lambda *how: self._fill({}, collections.defaultdict(*how)),
            "collections.deque": self._deque,
            "numpy.dtype": Dtype,
            "numpy.ndarray": Array,
        }
        for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            by_name[f"{module}._reconstruct"] = Array
            by_name[f"{module}.scalar"] = lambda dtype, raw: _array(dtype.value, (), raw)[()]
        self.allowed: list[Any] = [(value, name) for name, value in by_name.items()]

    def _plain_dict(self, name: str) -> type:
        def new(cls: type) -> dict[Any, Any]:
            self.plain_dicts.append(name)
            return {}

        return type("PlainDict", (), {"__new__": new})

    def _deque(self, items: Any = (), maxlen: int | None = None) -> Any:
        return self._fill(list(items), collections.deque(maxlen=maxlen))

    def _fill(self, filled: Any, real: Any) -> Any:
        self._containers.append((filled, real))
        return filled

    def resolve(self, tree: Any) -> Any:
        real = {id(each): each.value for each in self._dtypes}
        real.update({id(filled): container for filled, container in self._containers})
        unfilled = [(filled.copy(), container) for filled, container in self._containers]
        for array in self._arrays:
            *_, shape, dtype, is_fortran, data = array.state
            if dtype.value != np.dtype(object):
                real[id(array)] = _array(dtype.value, shape, data, "F" if is_fortran else "C")
            elif type(data) is list and len(data) == math.prod(shape):
                real[id(array)] = np.empty(shape, object)
                unfilled.append((data, real[id(array)]))
            else:
                raise ValueError("an array's items do not fit its shape")
        if not real:
            return tree
        attributes = [vars(tensor) for _, tensor in arrays_in(tree)]
        tree, *_ = substitute([tree, attributes, [items for items, _ in unfilled]], real)
        for items, container in unfilled:
            if isinstance(container, np.ndarray):
                for index, item in enumerate(items):
                    container.reshape(-1)[index] = item
            else:
                (container.update if isinstance(container, dict) else container.extend)(items)
        return tree


def _dtype(blank: np.dtype[Any], state: tuple[Any, ...]) -> np.dtype[Any]:
    """From NumPy's checked constructors alone, so the file's flags are never used."""
    _, order, subarray, names, fields, size = state[:6]
    if subarray is not None:
        return np.dtype((subarray[0].value, subarray[1]))
    if names is not None:
        formats, offsets = [fields[n][0].value for n in names], [fields[n][1] for n in names]
        layout: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
        structured: np.dtype[Any] = np.dtype(layout)
        return structured
    if blank.kind in "mM":
        unit, count = state[8][1][:2]
        blank = np.dtype(f"{blank.kind}8[{count}{_bytes(unit).decode()}]")
    return blank.newbyteorder(order) if order == ">" else blank


def _array(dtype: np.dtype[Any], shape: Any, raw: Any, order: Any = "C") -> np.ndarray[Any, Any]:
    if not dtype.itemsize:
        return np.zeros(shape, dtype)
    # frombuffer refuses any dtype that holds objects.
    return np.frombuffer(_bytes(raw), dtype).reshape(shape, order=order).copy(order)
