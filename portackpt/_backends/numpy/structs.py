"""NumPy's dtypes, and the arrays that no dataset can hold, as groups of fields."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._core import DTYPES, MAX_RANK
from ..._engine.findings import TAKE_SHAPE, mismatch
from ..._engine.kind import Parts, Unstorable
from ..._engine.planner import Matches, Planner
from ..._engine.site import Site
from ..._file import dtypes
from ..python.values import Struct

_PLAIN_DTYPE = re.compile(r"[<>|]?[A-Za-z]\w*(\[\w+\])?", re.ASCII)
_FORM = "dtype", "shape"
_MOST_FIELDS = 1 << 14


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
        raise Unstorable(
            f"of the NumPy dtype {dtype}, which portackpt cannot store", "convert it with astype"
        )
    return dtype.str


def _integers(values: Any) -> Any:
    if type(values) not in (list, tuple) or not all(type(each) is int for each in values):
        raise TypeError("its sizes are not integers")
    return values


def dtype_of(description: Any, fields: Iterator[int]) -> np.dtype[Any]:
    """`fields` counts them, since descriptions that are shared can stand for any number."""
    if next(fields) > _MOST_FIELDS:
        raise Unstorable(f"a NumPy dtype of more than {_MOST_FIELDS:,} fields")
    if type(description) is dict:
        names, formats = description["names"], description["formats"]
        if not (type(names) is type(formats) is list and len(names) == len(formats)):
            raise TypeError("it does not have a name for each field")
        offsets, [size] = _integers(description["offsets"]), _integers([description["itemsize"]])
        if len(offsets) != len(names) or not all(type(name) is str for name in names):
            raise TypeError("it does not have a name and an offset for each field")
        formats = [dtype_of(each, fields) for each in formats]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if type(description) is tuple:
        return np.dtype((dtype_of(description[0], fields), _integers(description[1])))
    if not _PLAIN_DTYPE.fullmatch(description):  # NumPy has a whole language for other strings
        raise ValueError("its description is not a dtype")
    known = dtypes.to_numpy(description) if description in DTYPES else None
    return np.dtype(description) if known is None else known


def _description(dtype: np.dtype[Any]) -> dict[str, Any]:
    description = _describe(dtype)
    if dtype.kind == "V":
        dtype_of(description, itertools.count())  # raises if `load` would
    return {"description": description}


def _can_be_missing(value: Any) -> bool:
    """NumPy compares and prints a `na_object`, so it cannot be just anything that a file holds."""
    return type(value) in (type(None), float, str) or type(value).__name__ == "NAType"


def _strings(**options: Any) -> np.dtype[Any]:
    if not _can_be_missing(missing := options.get("na_object")):
        raise Unstorable(
            f"a StringDType whose na_object is a {type(missing).__name__}",
            "use None, NaN, a string or pandas.NA",
        )
    made: np.dtype[Any] = np.dtypes.StringDType(**options)
    return made


class _Dtype(Struct):
    """The options of a StringDType lie under reserved names, which older readers ignore."""

    def split(self, obj: Any) -> Parts:
        options = {} if getattr(obj, "coerce", True) else {"coerce": False}
        if hasattr(obj, "na_object"):
            options["na_object"] = _strings(na_object=obj.na_object).na_object  # type: ignore[attr-defined]
        return Parts(_description(obj), options)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        dtype = super().build(cls, blank, parts)
        options = {k: v for k, v in parts.extras.items() if k in ("coerce", "na_object")}
        return _strings(**options) if dtype.kind == "T" else dtype


def _split(value: Any) -> dict[str, Any]:
    array = np.asarray(value)
    fields = {"dtype": array.dtype, "shape": array.shape, "scalar": array is not value}
    if not array.dtype.hasobject:
        return {**fields, "data": array.tobytes()}
    if array.dtype.names is not None:
        raise Unstorable("a structured array that holds objects", "store its fields in a dict")
    return {**fields, "data": list(array.flat)}


def join(dtype: np.dtype[Any], shape: tuple[int, ...], scalar: bool, data: Any) -> Any:
    # Bytes must never become the pointers of an object array.
    if len(shape) > MAX_RANK or min(_integers(shape), default=0) < 0:
        raise ValueError("its shape is not valid")
    count = math.prod(shape)
    if len(data) != (count if dtype.hasobject else count * dtype.itemsize):
        raise ValueError("its data does not fit its shape")
    if dtype.hasobject:
        if dtype.kind == "V":
            raise ValueError("it is a structured array that holds objects")
        if dtype.kind == "T" and (missing := [item for item in data if type(item) is not str]):
            # The first releases did not store the missing value.
            if not hasattr(dtype, "na_object") and _can_be_missing(missing[0]):
                dtype = _strings(na_object=missing[0])
            marker = getattr(dtype, "na_object", "")
            if not all(item is marker or type(item) is type(marker) is float for item in missing):
                raise ValueError("its items are not strings")
        array = np.empty(count, dtype)
        for index, item in enumerate(data):
            array[index] = item
    else:
        array = np.ndarray((count,), dtype, bytearray(b"" + data))
    return array.reshape(shape)[()] if scalar else array.reshape(shape)


def may_be_replaced(planner: Planner, site: Site) -> bool:
    """For an array that the caller gave, and that cannot hold the saved values."""
    return site.is_item or not site.obj.size or planner.request.takes_attributes


class _Other(Struct, Matches):
    def match(self, planner: Planner, site: Site) -> None:
        """As for any array, except that strings are replaced by longer ones."""
        entry, array = site.entry, site.obj
        is_given = site.is_given and isinstance(array, np.ndarray) and array.flags.writeable
        if not (is_given and entry and entry.type == self.name):
            planner.replace(site)
            return
        dtype, shape = (planner.read(e) if (e := entry.link(n)) else None for n in _FORM)
        if (dtype, shape) == (array.dtype, array.shape):
            planner.assign(self, site)
        elif array.dtype.kind in "SU" or may_be_replaced(planner, site):
            planner.replace(site)
        else:
            saved, own = f"{dtype}{shape}", f"{array.dtype}{array.shape}"
            planner.report(mismatch(site, saved, own, TAKE_SHAPE))

    def assign(self, obj: Any, saved: Any) -> None:
        obj[...] = saved


DTYPE = _Dtype(
    "numpy_dtype", None, _description, lambda description: dtype_of(description, itertools.count())
)
OTHER = _Other(
    "numpy_other",
    None,
    _split,
    join,
    {"dtype": np.dtype, "shape": tuple, "scalar": bool, "data": (bytes, list)},
    is_shared=True,
)
