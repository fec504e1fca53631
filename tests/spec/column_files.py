"""spec/vectors/columns/, written from spec/columns.md. `rows.h5` is the same tree, as rows."""

import struct

from spec.spec_writer import Dataset, Group, floats, integer, text, write


def _ints(*values, shape=None, kind="int"):
    raw = struct.pack(f"<{len(values)}q", *values)
    return Dataset("int64", shape or (len(values),), raw, {"type": kind}, inline=True)


def _none(*rows):
    return Dataset("uint8", (*rows, 0), b"", {"type": "none"})


def _gather(index, sources, **others):
    raw = struct.pack(f"<{len(index)}I", *index)
    links = {name.lstrip("_"): each for name, each in others.items()}
    links |= {f".{number}": each for number, each in enumerate(sources)}
    links[".index"] = Dataset("uint32", (len(index),), raw, {"type": "index"}, inline=True)
    return Group(links, {"type": "gather"})


def _record(rows, fields, **attrs):
    return Group(fields, {**attrs, "rows": rows})


def _columns(column, sequence="list", **reserved):
    links = {".column": column, **{f".{name}": each for name, each in reserved.items()}}
    return Group(links, {"type": "columns", "sequence": sequence})


def _sequence(kind, *items, **reserved):
    links = {str(number): each for number, each in enumerate(items)}
    return Group(links | {f".{name}": each for name, each in reserved.items()}, {"type": kind})


def _shared():
    record = Group({}, {"type": "tensor_object"})
    order = Dataset("string", (), b"step/name/best", inline=True)
    return floats(6, 7), _sequence("list", text("now"), text("next")), record, order


def valid():
    last, fields, record, order = _shared()
    names = Dataset("string", (3,), b"a\0bc\0\0", {"type": "str"}, inline=True)
    log = _record(3, {"step": _ints(10, 11, 12), "name": names, "best": _none(3)})
    log.links[".order"] = order
    seen = Dataset("float32", (3, 2), struct.pack("<6f", *range(6)), {"batch": 1})
    following = _gather([1, 2, 9], [seen], _2=last, **{".tensors": Group({"2": record})})
    steps = _record(3, {"0": seen, "1": following, ".fields": fields}, type="tuple")
    pairs, empty = _ints(1, 2, 3, 4, shape=(2, 2), kind="list"), _record(1, {})
    return write(
        {
            "last": last,
            "log": _columns(log),
            "mixed": _columns(_gather([0, 2, 1, 2, 3], [pairs, empty, _none(1)]), "tuple"),
            "replay": _columns(steps, "deque", maxlen=integer(5)),
        }
    )


def rows():
    last, fields, record, order = _shared()
    log = [
        Group(
            {"step": integer(10 + n), "name": text(name, width=2), "best": _none(), ".order": order}
        )
        for n, name in enumerate(["a", "bc", ""])
    ]
    seen = [floats(0, 1), floats(2, 3), floats(4, 5), last]
    steps = [_sequence("tuple", seen[n], seen[n + 1], fields=fields) for n in range(3)]
    steps[2].links[".tensors"] = Group({"1": record})
    pairs, empty = [_ints(1, 2, kind="list"), _ints(3, 4, kind="list")], Group({})
    return write(
        {
            "last": last,
            "log": _sequence("list", *log),
            "mixed": _sequence("tuple", pairs[0], empty, pairs[1], empty, _none()),
            "replay": _sequence("deque", *steps, maxlen=integer(5)),
        }
    )


def _many_paths():
    bits = Dataset("bool", (8000,), bytes(8000), {"type": "bool"})
    node = _columns(bits)
    for _ in range(12):
        node = Group({"a": node, "b": node})
    return node


_TOO_MUCH = "stand for far more than the file holds"
_REFUSED = {
    "column-missing": ("no column", Group({}, {"type": "columns", "sequence": "list"})),
    "column-scalar": ("a dataset is no column", _columns(integer(1))),
    "column-of-references": ("a dataset is no column", _columns(_ints(1, kind="reference"))),
    "field-reserved": ("a reserved name", _columns(_record(1, {".keys": _record(1, {})}))),
    "field-short": ("a field has other rows", _columns(_record(2, {"a": _ints(1)}))),
    "index-missing": ("a gather has no index", _columns(Group({}, {"type": "gather"}))),
    "index-past-the-end": ("past the end", _columns(_gather([0, 1], [_ints(1)]))),
    "name-no-row": ("a name is no row", _columns(_gather([0], [_ints(1)], _01=integer(1)))),
    "record-of-modules": ("is no record", _columns(_record(1, {"a": _ints(1)}, type="module"))),
    "rows-missing": ("no number of rows", _columns(Group({"a": _ints(1)}))),
    "sequence-unknown": ("no kind of sequence", _columns(_ints(1), "set")),
    "too-many-cells": (_TOO_MUCH, _columns(_record(10**9, {"a": _none(10**9)}))),
    "too-many-paths": (_TOO_MUCH, _many_paths()),
}
VERDICTS = [
    (name, "limit" if words == _TOO_MUCH else "invalid", words)
    for name, (words, _) in _REFUSED.items()
]
FILES = {f"{name}.h5": write({"x": node}) for name, (_, node) in _REFUSED.items()}
FILES |= {"valid.h5": valid(), "rows.h5": rows()}
FILES["verdicts.tsv"] = "".join("\t".join(row) + "\n" for row in VERDICTS).encode()
