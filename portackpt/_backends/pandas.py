"""pandas' frames, series, indexes and scalars, as groups of plain columns."""

from __future__ import annotations

import datetime as dt
import re
import zoneinfo
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from .._engine import registry
from .._engine.capabilities import Assigns, CopiesItself, HasPlainForm, ReadsOtherTypes
from .._engine.encode import Encoder, Encodes
from .._engine.findings import TAKE_SHAPE, MaybeLost
from .._engine.kind import Indivisible, Kind, Parts, Role, Unstorable
from .._engine.planner import Child, Matches, Planner
from .._engine.site import Site
from .._engine.survey import Survey, Surveys
from .._file.entry import Entry
from .._file.limits import MOST_VALUES, KeyLimits
from .._file.node import Node, malformed
from .python.objects import OBJECT

Fields = dict[str, Any]

# A dtype's name from a file only ever chooses among these. pandas would look any other up among
# the extension types of every imported package, or take it for the name of a file of time zones.
_TIME = re.compile(r"(datetime|timedelta)64\[(s|ms|us|ns)\]")
_FREQUENCY = re.compile(r"-?\d{0,12}[A-Za-z]{1,8}(-[A-Z0-9]{1,12})*")
_MASKED = {
    "b": pd.arrays.BooleanArray,
    "i": pd.arrays.IntegerArray,
    "u": pd.arrays.IntegerArray,
    "f": pd.arrays.FloatingArray,
}
_CONSTANTS = {"NA": pd.NA, "NaT": pd.NaT}
_SCALARS = (pd.Timestamp, pd.Timedelta, pd.Period, pd.Interval, type(pd.NA), type(pd.NaT))
_USERS_OWN = ("name", "names", "attrs")  # fields that hold any value, and are not copied


def _of(base: type, value: Any) -> Any:
    """A constructor would take a range of 10**12 for a list."""
    if type(value) is not base:
        raise TypeError(f"a {type(value).__name__} stands where it needs a {base.__name__}")
    return value


def _vector(value: Any, kinds: str) -> Any:
    if _of(np.ndarray, value).ndim != 1 or value.dtype.kind not in kinds:
        raise TypeError("an array in it has the wrong dtype or rank")
    return value


def _zone(dtype: Any) -> Any:
    """The standard library's counterpart of a zone of pytz or dateutil."""
    zone = dtype.tz
    if type(zone) in (dt.timezone, zoneinfo.ZoneInfo):
        return zone
    offset, key = zone.utcoffset(None), getattr(zone, "zone", None)
    others: list[dt.tzinfo] = [zoneinfo.ZoneInfo(key)] if key else []
    others += [] if offset is None else [dt.timezone(offset)]
    for other in others:
        if pd.DatetimeTZDtype(dtype.unit, other) == dtype:
            return other
    raise Unstorable(
        f"a pandas object in the time zone {zone!r}", "give it a ZoneInfo with tz_convert"
    )


def _frequency(text: Any) -> Any:
    if not _FREQUENCY.fullmatch(text):
        raise ValueError("its frequency is not valid")
    return text


def _split_column(column: Any, what: str) -> Any:
    """`column` is a Series or an Index. Each array is a new object, so none becomes a tie."""
    dtype, array = column.dtype, column.array
    if isinstance(dtype, np.dtype) and dtype.kind in "biufc" and dtype.char not in "gG":
        return column.to_numpy().view()
    if isinstance(array, (pd.arrays.DatetimeArray, pd.arrays.TimedeltaArray)):
        zone = {"zone": _zone(dtype)} if isinstance(dtype, pd.DatetimeTZDtype) else {}
        return {"dtype": dtype.base.name, "values": array.asi8.view(), **zone}
    if isinstance(dtype, pd.CategoricalDtype):
        categories = _split_index(dtype.categories, what, may_be_range=False)
        fields = {"codes": array.codes.view(), "categories": categories}
        return {"dtype": "category", **fields, "ordered": bool(dtype.ordered)}
    if isinstance(dtype, pd.PeriodDtype):
        return {"dtype": "period", "values": array.asi8.view(), "frequency": array.freqstr}
    if isinstance(dtype, pd.IntervalDtype):
        ends = {end: _split_column(getattr(array, end), what) for end in ("left", "right")}
        return {"dtype": "interval", **ends, "closed": array.closed}
    if type(array) in _MASKED.values():
        values = array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0)).view()
        return {"dtype": "nullable", "values": values, "mask": array.isna().view()}
    if isinstance(dtype, pd.StringDtype):
        name = "string" if dtype.na_value is pd.NA else "str"
        storage = dtype.storage.partition("_")[0]  # pandas 2 also has "pyarrow_numpy"
        return {"dtype": name, **_split_texts(array.tolist()), "storage": storage}
    if isinstance(dtype, np.dtype) and dtype.kind == "O":
        cells = column.to_numpy().tolist()
        others = [cell for cell in cells if type(cell) is not str]
        # Texts alone are one dataset, where a mixed list is one for each cell.
        is_gap = others and (others[0] is None or others[0] is np.nan or others[0] is pd.NA)
        if is_gap and all(cell is others[0] for cell in others):
            return {"dtype": "object", **_split_texts(cells), "missing": others[0]}
        return {"dtype": "object", "values": cells}
    raise Unstorable(
        f"a pandas object whose {what} has the dtype {dtype}, which portackpt cannot store",
        "convert it with astype, for example to object",
    )


def _split_texts(cells: list[Any]) -> Fields:
    mask = np.array([not isinstance(cell, str) for cell in cells], bool)
    values = [str(cell) if isinstance(cell, str) else "" for cell in cells]
    return {"values": values, "mask": mask} if mask.any() else {"values": values}


def _string_dtype(name: str, storage: str) -> Any:
    """The nearest that this pandas has, with or without pyarrow."""
    missing = {"na_value": np.nan} if name == "str" else {}
    for each in ("pyarrow", "python") if storage == "pyarrow" else ("python",):
        try:
            return pd.StringDtype(each, **missing)
        except (ImportError, TypeError):  # `na_value` came with pandas 2.3
            continue
    return None


def _join_column(fields: Any) -> Any:
    """An array of NumPy's or of pandas'."""
    if type(fields) is not dict:
        return _vector(fields, "biufc")
    name = _of(str, fields["dtype"])
    values: Any = fields.get("values")
    if _TIME.fullmatch(name):
        times = pd.Index(_of_int64(values).view(name))
        if "zone" in fields:
            if not isinstance(fields["zone"], (dt.timezone, zoneinfo.ZoneInfo)):
                raise TypeError("its zone is not a time zone")
            times = times.tz_localize(dt.timezone.utc).tz_convert(fields["zone"])
        return times.array
    if name == "category":
        categories = _join_index(fields["categories"], is_table=True)
        codes, ordered = _vector(fields["codes"], "i"), _of(bool, fields["ordered"])
        return pd.Categorical.from_codes(codes, categories, ordered)
    if name == "period":
        dtype = pd.PeriodDtype(_frequency(fields["frequency"]))
        return pd.arrays.PeriodArray(_of_int64(values), dtype=dtype)
    if name == "interval":
        if any(type(fields[end]) is dict and "left" in fields[end] for end in ("left", "right")):
            raise TypeError("its ends are intervals")
        left, right = (_labels(fields[end]) for end in ("left", "right"))
        return pd.arrays.IntervalArray.from_arrays(left, right, _of(str, fields["closed"]))
    if name == "nullable":
        return _MASKED[_vector(values, "biuf").dtype.kind](values, _vector(fields["mask"], "b"))
    if name not in ("object", "str", "string"):
        raise Unstorable(f"of the unknown pandas dtype {name[:40]!r}", at_load="upgrade portackpt")
    if name != "object" and not all(type(cell) is str for cell in _of(list, values)):
        raise TypeError("its strings are not strings")
    cells = np.fromiter(_of(list, values), "O", len(values))
    if "mask" in fields:
        gap = np.fromiter([fields.get("missing", np.nan)], "O", 1)
        cells[_vector(fields["mask"], "b")] = gap
    dtype = None if name == "object" else _string_dtype(name, _of(str, fields["storage"]))
    return cells if dtype is None else pd.array(cells, dtype)


def _of_int64(values: Any) -> Any:
    return _vector(values, "i").astype(np.int64, copy=False)


def _check_hashing(labels: Iterable[Any], *, together: bool = False) -> None:
    """pandas hashes labels and names. Only `together` are equal hashes a sign of bad intent."""
    limits, others = KeyLimits(), [each for each in labels if type(each) is not str]
    for keys in [others] if together else ([each] for each in others):
        limits.check(keys, "an index")


def _labels(column: Any, *, is_table: bool = False) -> Any:
    array = _join_column(column)
    if array.dtype == object:
        _check_hashing(array, together=is_table)
    return pd.Index(array, dtype=array.dtype, tupleize_cols=False)


def _split_index(index: Any, what: str = "index", *, may_be_range: bool = True) -> Fields:
    if isinstance(index, pd.MultiIndex):
        levels = [_split_index(level, what, may_be_range=False) for level in index.levels]
        codes = [np.asarray(each).view() for each in index.codes]
        return {"levels": levels, "codes": codes, "names": list(index.names)}
    if may_be_range and isinstance(index, pd.RangeIndex):
        return {"range": range(index.start, index.stop, index.step), "name": index.name}
    fields = {"labels": _split_column(index, what), "name": index.name}
    if isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) and index.freq is not None:
        text = index.freqstr
        if not _FREQUENCY.fullmatch(text) or pd.tseries.frequencies.to_offset(text) != index.freq:
            raise Unstorable(
                f"a pandas object whose {what} has the frequency {index.freq!r}, which has no name",
                "set the index's freq to None",
            )
        fields["frequency"] = text
    return fields


def _join_index(fields: Any, *, is_table: bool = False) -> Any:
    """A table, such as a level or the categories, is gone through, so it is never a range."""
    if "levels" in _of(dict, fields):
        _check_hashing(_of(list, fields["names"]))
        levels = [_join_index(each, is_table=True) for each in _of(list, fields["levels"])]
        codes = [_vector(each, "i") for each in _of(list, fields["codes"])]
        return pd.MultiIndex(levels, codes, names=fields["names"])
    _check_hashing([fields["name"]])
    if "range" in fields and not is_table:
        return pd.RangeIndex.from_range(_of(range, fields["range"]), name=fields["name"])
    index = _labels(fields["labels"], is_table=is_table)
    if "frequency" in fields:
        if not isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)):
            raise TypeError("only times have a frequency")
        index = type(index)(index, freq=_frequency(fields["frequency"]))
    index.name = fields["name"]
    return index


def _checked_attrs(attrs: dict[Any, Any]) -> dict[Any, Any]:
    """pandas deep-copies them in most operations, and goes through a tuple each time it recurs."""
    seen: dict[int, Any] = {}
    pending, repeated = [attrs], 0
    while pending:
        obj = pending.pop()
        if id(obj) in seen:
            if not isinstance(obj, tuple):
                continue
            if (repeated := repeated + len(obj)) > MOST_VALUES:
                raise Unstorable(
                    f"a pandas object whose attrs repeat over {MOST_VALUES:,} items of tuples",
                    "use lists in place of those tuples",
                )
        seen[id(obj)], kind = obj, registry.kind_of(obj)
        pending += () if kind.opaque else (child for _, child in kind.children(obj))
    return attrs


def _split_labelled(obj: Any) -> Fields:
    """What a frame and a series have in common."""
    fields: Fields = {"index": _split_index(obj.index)}
    if obj.attrs:
        fields["attrs"] = _checked_attrs(dict(obj.attrs))
    if not obj.flags.allows_duplicate_labels:
        fields["unique_labels"] = True
    return fields


def _finish(obj: Any, fields: Fields, index: Any) -> Any:
    obj.index = index
    obj.attrs = _checked_attrs(_of(dict, fields.get("attrs", {})))
    if fields.get("unique_labels") is True:
        obj.flags.allows_duplicate_labels = False
    return obj


def _unlabelled(column: Any, rows: int) -> Any:
    array = _join_column(column)
    if len(array) != rows:
        raise ValueError("a column is not as long as its index")
    return pd.Series(array, dtype=array.dtype, copy=False)


def _split_series(series: Any) -> Fields:
    return {"data": _split_column(series, "data"), "name": series.name, **_split_labelled(series)}


def _join_series(fields: Fields) -> Any:
    index = _join_index(fields["index"])
    series = _unlabelled(fields["data"], len(index))
    _check_hashing([fields["name"]])
    series.name = fields["name"]
    return _finish(series, fields, index)


def _has_named_columns(frame: Any) -> bool:
    return all(type(label) is str for label in frame.columns) and bool(frame.columns.is_unique)


def _split_frame(frame: Any) -> Fields:
    data: Any = [_split_column(column, f"column {label!r}") for label, column in frame.items()]
    if _has_named_columns(frame):
        data = dict(zip(frame.columns, data, strict=True))
    columns = _split_index(frame.columns, "columns")
    return {"data": data, "columns": columns, **_split_labelled(frame)}


def _join_frame(fields: Fields) -> Any:
    index, columns, data = (*map(_join_index, (fields["index"], fields["columns"])), fields["data"])
    if type(data) is dict:
        if isinstance(columns, pd.RangeIndex) and len(columns):
            raise TypeError("its columns are not labelled by strings")
        if len(data) > len(columns) or not columns.is_unique:
            raise ValueError("it does not have a label for each column")
        columns = columns[columns.isin(list(data))] if len(data) < len(columns) else columns
        data = [data[label] for label in columns]  # `exclude` may have left some out
    if len(_of(list, data)) != len(columns):
        raise ValueError("it does not have a label for each column")
    rows = len(index)
    made = {count: _unlabelled(column, rows) for count, column in enumerate(data)}
    frame = pd.DataFrame(made, index=pd.RangeIndex(rows))
    frame.columns = columns
    return _finish(frame, fields, index)


def _split_scalar(value: Any) -> Fields:
    for name, constant in _CONSTANTS.items():
        if value is constant:
            return {"constant": name}
    return {"data": _split_column(pd.Index([value]), "value")}


def _join_scalar(fields: Fields) -> Any:
    if "constant" in fields:
        return _CONSTANTS[_of(str, fields["constant"])]
    [value] = _join_column(fields["data"])
    return value


def _has_objects(column: Entry) -> bool:
    dtype = column.stored.get("dtype")
    return bool(dtype and dtype.type == "str" and dtype.data == b"object")


class Table(
    Encodes, Surveys, Matches, Assigns, Indivisible, HasPlainForm, ReadsOtherTypes, CopiesItself
):
    """It is rebuilt whole. A table in the tree then takes the new one's contents."""

    mutable = False
    names_class = False

    def __init__(
        self, name: str, split: Callable[[Any], Fields], join: Callable[[Fields], Any]
    ) -> None:
        self.name, self._split, self._join = name, split, join
        self.opaque = name == "pandas_scalar"
        self.is_shared = not self.opaque

    def split(self, obj: Any) -> Parts:
        return Parts(self._split(obj), {})

    def builder_for(self, node: Node) -> Kind | None:
        return OBJECT if node.type == "object" else None

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return self._join(parts.items)

    def plain_form(self, parts: Parts) -> Any:
        """Its fields, if a name or a category was an object and has become a dict."""
        try:
            self._join(parts.items)
        except TypeError as error:
            if "hashable" in str(error):
                return parts.items
        return None

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        return ()

    def may_lack(self, obj: Any, below: str) -> bool:
        field, *rest = below.split("/")
        is_column = self is _FRAME and field == "data" and len(rest) == 1
        return field == "attrs" or (is_column and _has_named_columns(obj))

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        node = encoder.parts(self, obj, path)
        if not self.opaque:
            node.attrs = {**node.attrs, "shape": obj.shape}
        return node

    def survey(self, survey: Survey, node: Node, path: str) -> Role:
        """Columns are copied, so one that many links lead to counts as often."""
        seen, pending = {node}, [(Entry(survey.file, node, path), False)]
        while pending:
            group, has_columns = pending.pop()
            for name in group.stored.children or ():
                link: Any = group.link(name)
                entry = link.referent()
                if name in _USERS_OWN and not has_columns:
                    continue
                survey.budget.copy(entry.stored, path)
                is_cells = name == "values" and entry.type == "list" and _has_objects(group)
                if entry.stored.children and not is_cells:
                    if entry.stored in seen:
                        raise malformed(path, "it has the same dict or list twice")
                    seen.add(entry.stored)
                    pending.append((entry, name == "data" and group.stored is node))
        return Role.HOST

    def match(self, planner: Planner, site: Site) -> None:
        planner.assign(self, site)

    def can_assign(self, obj: Any, entry: Entry) -> bool:
        return self in (_FRAME, _SERIES) and entry.type == self.name

    def shows_children(self, obj: Any) -> bool:
        return False

    def assign(self, obj: Any, saved: Any) -> None:
        obj.__setstate__(saved.__getstate__())

    def pair_children(self, planner: Planner, site: Site) -> Iterator[Child]:
        """As an attribute it is like an array: restored if it has the saved shape, or is empty."""
        entry: Any = site.entry
        if entry.type == self.name and entry.is_whole:
            fits = site.obj.empty or entry.stored.tensor_shape == site.obj.shape
            if fits or planner.request.takes_attributes:
                planner.replace(site)
            else:
                planner.report(MaybeLost(site, TAKE_SHAPE))
        return iter(())


_FRAME = Table("data_frame", _split_frame, _join_frame)
_SERIES = Table("series", _split_series, _join_series)
_INDEX = Table("pandas_index", _split_index, _join_index)
_SCALAR = Table("pandas_scalar", _split_scalar, _join_scalar)
_KINDS = {pd.DataFrame: _FRAME, pd.Series: _SERIES, **dict.fromkeys(_SCALARS, _SCALAR)}


def _choose(cls: type, kind: Kind) -> Kind:
    """A rule rather than a `base`, so that `register` takes these classes and outranks it."""
    is_index = issubclass(cls, pd.Index) and cls.__module__.partition(".")[0] == "pandas"
    return kind if kind is not OBJECT else _INDEX if is_index else _KINDS.get(cls, kind)


registry.add([_FRAME, _SERIES, _INDEX, _SCALAR], _choose)
