"""The vectors with deltas or a compressed base or shard, made from the specification alone."""

import dataclasses
import struct

from spec.compressed_files import FEATURE, fitting
from spec.incremental_files import in_base, referring
from spec.sharded_files import NAMES, ROWS, chunk, files_of, index, sharded
from spec.spec_base import digest_of
from spec.spec_writer import Dataset, Group, compressed, floats, write

ALL = "base compression deltas"


def run(passed, count):
    return struct.pack("<B2H", 255, passed, count - 1)


def table(*rows, **options):
    numbers = [number for row in rows for number in row]
    data = struct.pack(f"<{len(numbers)}Q", *numbers)
    return Dataset("uint64", (len(rows), len(rows[0]) if rows else 3), data, **options)


def delta(path, shape, tokens, values, rows=None, **attrs):
    """Without `rows`, all of its changes are in the first segment."""
    rows = [(0, len(tokens), len(values.data))] if rows is None else rows
    links = {
        ".segments": table(*rows, inline=True),
        ".positions": Dataset("uint8", (len(tokens),), bytes(tokens)),
        ".values": values,
    }
    own = {"type": "delta", "dtype": values.dtype, "shape": shape, "path": path}
    return Group(links, own | attrs)


BASE = write(
    {
        "layer": Group({"w": compressed(floats(*range(600)), (300,), fitting)}),
        "rows": chunk((4, 3), (0, 0), (4, 3)),
        "zeros": compressed(Dataset("uint8", (200_000,), bytes(200_000)), (50_000,), fitting),
    },
    FEATURE,
    block=1 << 16,
)


def _against_base(links, features="base deltas"):
    return referring(links, BASE, base_name="compressed-base.h5", required_features=features)


def _valid():
    """Each tensor counts up from 0, but the elements that have changed are negated."""
    tokens = [1, 0, 253, 254, 2, *run(10, 6), 69]
    changed = [1, 2, 256, 513, *range(524, 530), 599]
    appended = compressed(floats(-4, *range(-12, -18, -1)), (7,), fitting)
    links = {
        "added": delta("rows", (6, 3), [4, *run(7, 6)], appended),
        "removed": delta("rows", (3, 3), [8], floats(-8, inline=True), dataset_type="ndarray"),
        "same": in_base(shape=(600,)),
        "shortened": delta("layer/w", (310,), [], floats(), rows=[]),
        "tokens": delta("layer/w", (600,), tokens, floats(*(-n for n in changed)), parameter=1),
    }
    return _against_base(links, ALL)


def _segments():
    """Its second segment has no changes."""
    tokens = [*run(65535, 1), 0, 9, *run(3391, 1)]
    rows = [(0, 5, 1), (2, 7, 3), (3, 12, 4)]
    values = Dataset("uint8", (4,), b"\1\2\3\4")
    return _against_base({"w": delta("zeros", (200_000,), tokens, values, rows)})


def _holding(tokens=(1,), values=(-1,), shape=(4, 3), rows=None, links=(), **options):
    node = delta("rows", shape, tokens, floats(*values), rows)
    node.links = {name: each for name, each in (node.links | dict(links)).items() if each}
    return _against_base({"w": node}, **options)


def _refused():
    shared, sound = floats(-1), _holding()
    two = {name: delta("rows", (4, 3), [1], shared) for name in "vw"}
    many = {str(n): in_base("rows", (4, 3)) for n in range(16)} | {"16": two["w"]}
    root = delta("rows", (4, 3), [1], shared)
    pin = {"required_features": "base deltas", "base_name": "compressed-base.h5"}
    integers = dataclasses.replace(shared, dtype="int32")
    invalid = {
        "child-missing": ("group of three", _holding(links={".positions": None})),
        "other-dtype": ("lacks a table", _holding(links={".values": integers})),
        "other-rows": ("no float32[3, 4] at", _holding(shape=(3, 4))),
        "root": ("root is a delta", referring(root.links, BASE, **pin, **root.attrs)),
        "rows-unfilled": ("no float32[1099511627776, 3] at", _holding(shape=(2**40, 3))),
        "segment-outside": ("out of order or too large", _holding(rows=[(1, 1, 4)])),
        "segment-repeated": ("out of order", _holding((1, 1), (1, 2), rows=[(0, 1, 4), (0, 2, 8)])),
        "segment-too-large": ("or too large", _holding(rows=[(0, 5 * 65536 + 1, 4)])),
        "table-in-data": ("table of another form", _holding(links={".segments": table((0, 1, 4))})),
        "table-short": ("does not cover", _holding(values=(1, 2), rows=[(0, 1, 4)])),
        "values-shared": ("of its own", _against_base(two)),
        "without-base": ("deltas without base", _holding(features="deltas")),
    }
    damaged = {
        "flipped": sound[:128] + b"!" + sound[129:],
        "run-cut": _holding(run(0, 1)[:-1]),
        "run-outside": _holding(run(11, 2), (1, 2)),
        "token-outside": _holding([12]),
        "values-left": _holding(values=(1, 2)),
        "values-missing": _holding([1, 1]),
    }
    rows = {name: ("invalid", *row) for name, row in invalid.items()}
    rows |= {name: ("damaged", "w fails", file) for name, file in damaged.items()}
    rows["too-many"] = "limit", "more than 16", _against_base(many)
    return {f"delta-{name}": row for name, row in rows.items()}


REFUSED = _refused()
FILES = {
    "compressed-base.h5": BASE,
    "deltas.h5": _valid(),
    "deltas-in-segments.h5": _segments(),
    **{f"{name}.h5": contents for name, (*_, contents) in REFUSED.items()},
    "deltas-verdicts.tsv": "".join(
        f"{name}\t{row[0]}\t{row[1]}\n" for name, row in REFUSED.items()
    ).encode(),
}

# The first shard has `same`, the first rows of `w`, and outdated last ones, which the second mends.
_OLD = write(
    {
        "same@0": compressed(floats(*range(20)), (10,), fitting),
        "w@0,0": chunk((4, 3), *ROWS[0]),
        "w@2,0": Dataset("float32", (2, 3), struct.pack("<6f", 6, -1, 8, 9, 10, -1)),
    },
    {"shard": NAMES[0], **FEATURE},
)


def _directory(features="compression shards", size=20, **attrs):
    pin = {
        "required_features": "base deltas",
        "base_name": NAMES[0],
        "base_sha256": digest_of(_OLD),
    }
    changes = {"w@2,0": delta("w@2,0", (2, 3), [1, 3], floats(7, 11))}
    links = {"same": sharded((size,), [((0,), (size,))]), "w": sharded((4, 3), ROWS)}
    return {
        NAMES[0]: _OLD,
        NAMES[1]: write(changes, {"shard": NAMES[1], **pin, **attrs}),
        "index.h5": index(links, list(links), features),
    }


_UNLISTED = f"shard-0-{9:032x}.h5"
_REFUSED_DIRECTORIES = {
    "compressed-base-replaced": ("damaged", "is not the base", _directory(base_sha256="0" * 64)),
    "compressed-base-unlisted": (
        "invalid",
        "does not list the base",
        _directory(base_name=_UNLISTED) | {_UNLISTED: _OLD},
    ),
    "compressed-too-small": ("damaged", "than fits", _directory(size=2**20)),
    "compressed-undeclared": ("unsupported", "base deltas", _directory("shards")),
}
DIRECTORIES = files_of("compressed", _directory(), _REFUSED_DIRECTORIES, "compressed-verdicts.tsv")
