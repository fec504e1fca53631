"""The vectors of spec/ranks.md, made from that page alone."""

import math
import struct

from spec.sharded_files import ROWS, chunk, files_of, sharded
from spec.spec_writer import Dataset, Group, floats, integer, text, write

# Rank 0's shard of an earlier save, its new one, and rank 1's.
NAMES = [f"shard-{rank}-{number:032x}.h5" for rank, number in ((0, 32), (0, 33), (1, 34))]
REUSED, FIRST, SECOND = range(3)
PARAMETER = {"parameter": 1, "requires_grad": 1}
WHOLE = [((0,), (20,))]


def counting(shape, start):
    return Dataset("float32", shape, floats(*range(start, start + math.prod(shape))).data)


def whole(key, shape, boxes, numbers, start=0, **attrs):
    """What a merged file has in place of a `sharded`."""
    node = counting(shape, start)
    node.attrs = {"type" if name == "dataset_type" else name: v for name, v in attrs.items()}
    return node


def in_shards(key, shape, boxes, numbers, start=0, **attrs):
    return sharded(shape, boxes, numbers, key=key, **attrs)


def tree(array):
    """The root's links. Each rank has a parameter that the other lacks, and half of a third."""
    spread = {"placements": "S(0)"}
    rows = array("|model|rows", (4, 3), ROWS, [REUSED, SECOND], **PARAMETER, **spread)
    weights = {
        "bottom": array("|model|bottom", (20,), WHOLE, [REUSED], **PARAMETER),
        "top": floats(0, 1, attrs=PARAMETER),
        "rows": rows,
    }
    moments = {
        "bottom": array("a", (20,), WHOLE, [FIRST]),
        "top": floats(0, 1),
        "rows": array("b", (4, 3), ROWS, [FIRST, SECOND], **spread),
    }
    states = {name: Group({"momentum_buffer": each}) for name, each in moments.items()}
    options = {
        name: Dataset("float64", (), struct.pack("<d", value), {"type": "float"}, inline=True)
        for name, value in {"dampening": 0, "lr": 0.5, "momentum": 0.9, "weight_decay": 0}.items()
    }
    alike = {
        "array": array("|array", (20,), WHOLE, [SECOND], dataset_type="ndarray"),
        "step": integer(3),
    }
    own = [
        {
            "own": array("|own", (20,), WHOLE, [number], 100 * rank, device="cuda"),
            "position": integer(10 + rank),
        }
        for rank, number in enumerate((FIRST, SECOND))
    ]

    def root(rank, *names):
        members = Group({str(n): text(f"model/{x}") for n, x in enumerate(names)}, {"type": "list"})
        group = Group(sorted({**options, "params": members}.items()))
        optimizer = {
            "param_groups": Group({"0": group}, {"type": "list"}),
            "state": Group({"model": Group({name: states[name] for name in names})}),
        }
        model = dict(sorted([("tied", rows), *((name, weights[name]) for name in names)]))
        links = {
            "model": Group(model, {"type": "module"}),
            "optimizer": Group(optimizer, {"type": "optimizer"}),
        }
        return dict(sorted({**alike, **own[rank], **links}.items()))

    ranks = {".0": Group(root(0, "bottom", "rows")), ".1": Group(root(1, "rows", "top"))}
    extra = {".ranks": Group(ranks), ".metadata": Group({"run": integer(1)})}
    return {**root(0, "bottom", "rows", "top"), **extra}


def merged():
    return write(tree(whole))


def distinct():
    """A generator of NumPy's that rank 0 saved, and whose stream differed from the others'."""
    items = {
        "bit_generator": text("PCG64"),
        "has_uint32": integer(0),
        "state": Group({"inc": integer(3), "state": integer(5)}),
        "uinteger": integer(0),
        ".distinct": text("numpy_generator"),
    }
    return write({"generator": Group(items, {"type": "numpy_generator"})})


def directory(links, chunks, features="ranks shards", **attrs):
    """`chunks` has the links of each shard. None leaves a link of the index out."""
    shards = {name: write(each, {"shard": name}) for name, each in zip(NAMES, chunks, strict=False)}
    links = {".shards": Group({"files": text("\n".join(shards))}, {"save_id": "1"}), **links}
    links = {name: each for name, each in links.items() if each is not None}
    return {**shards, "index.h5": write(links, {"required_features": features, **attrs})}


def valid():
    def rows(number):
        return chunk((4, 3), *ROWS[number])

    def line(start=0):
        return counting((20,), start)

    chunks = [
        # `own` has changed since, so the index takes it from the next shard.
        {"|model|bottom@0": line(), "|model|rows@0,0": rows(0), "|own@0": line(-100)},
        {"a@0": line(), "b@0,0": rows(0), "|own@0": line()},
        {"b@2,0": rows(1), "|array@0": line(), "|model|rows@2,0": rows(1), "|own@0": line(100)},
    ]
    return directory(tree(in_shards), chunks)


def refused(links, **options):
    return directory(links, [{"a@0": counting((20,), 0)}], **options)


def _tensor(**attrs):
    return sharded((20,), WHOLE, [0], **attrs)


def _with_ranks(ranks):
    return refused({"step": integer(3), ".ranks": ranks})


_NOT_RANKS = "is not a group of groups"
REFUSED = {
    "ranks-alone": ("invalid", "ranks without shards", refused({}, features="ranks")),
    "ranks-dataset-type": (
        "invalid",
        "does not stand for a tensor or an array",
        refused({"w": _tensor(key="a", dataset_type="bytes")}),
    ),
    "ranks-empty": ("invalid", _NOT_RANKS, _with_ranks(Group())),
    "ranks-key-missing": ("invalid", "has no key", refused({"w": _tensor()})),
    "ranks-key-not-text": ("invalid", "has no key", refused({"w": _tensor(key=1)})),
    "ranks-key-repeated": (
        "invalid",
        "two tensors have the key 'a' in one shard",
        refused({"v": _tensor(key="a"), "w": _tensor(key="a")}),
    ),
    "ranks-key-unknown": (
        "invalid",
        "lacks the float32[20] 'c@0'",
        refused({"w": _tensor(key="c")}),
    ),
    "ranks-misnamed": ("invalid", _NOT_RANKS, _with_ranks(Group({".0": Group(), ".2": Group()}))),
    "ranks-not-a-group": ("invalid", _NOT_RANKS, _with_ranks(integer(2))),
    "ranks-own-chunks-overlap": (
        "invalid",
        "overlap or leave a gap",
        _with_ranks(Group({".0": Group({"w": sharded((20,), 2 * WHOLE, [0, 0], key="a")})})),
    ),
    "ranks-own-root-sharded": ("invalid", _NOT_RANKS, _with_ranks(Group({".0": _tensor(key="a")}))),
    "ranks-root-sharded": (
        "invalid",
        "its root is a sharded tensor",
        refused(_tensor().links, **_tensor(key="a").attrs),
    ),
    "ranks-table-missing": ("invalid", "a table .shards", refused({".shards": None})),
    "ranks-with-base": (
        "unsupported",
        "base and shards together",
        refused({}, features="base ranks shards"),
    ),
}
FILES = files_of("ranks", valid(), REFUSED, "ranks-verdicts.tsv")
