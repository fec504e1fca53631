"""The vectors of spec/sharded.md in spec/vectors/directories/, made from that page alone."""

import math
import struct

from spec.spec_writer import Dataset, Group, integer, text, write

NAMES = [f"shard-{rank}-{rank + 1:032x}.h5" for rank in range(2)]
# No straight cut separates these five boxes of a tensor of 6 by 7.
PINWHEEL = [
    ((0, 0), (2, 5)),
    ((0, 5), (4, 2)),
    ((4, 2), (2, 5)),
    ((2, 0), (4, 2)),
    ((2, 2), (2, 3)),
]
ROWS = [((0, 0), (2, 3)), ((2, 0), (2, 3))]


def chunk(shape, start, size):
    """Of a float32 tensor whose elements count up from 0 in C order."""
    numbers = [0]
    for whole, first, count in zip(shape, start, size, strict=True):
        numbers = [each * whole + first + n for each in numbers for n in range(count)]
    return Dataset("float32", size, struct.pack(f"<{len(numbers)}f", *numbers))


def sharded(shape, boxes, numbers=None, **attrs):
    """Its chunks go to the two shards in turn, unless `numbers` places them."""
    numbers = [n % 2 for n in range(len(boxes))] if numbers is None else numbers
    corners = [value for start, size in boxes for value in (*start, *size)]
    table = (len(boxes), 2, len(shape))
    links = {
        "boxes": Dataset("int64", table, struct.pack(f"<{math.prod(table)}q", *corners)),
        "shards": Dataset("uint32", (len(numbers),), struct.pack(f"<{len(numbers)}I", *numbers)),
    }
    return Group(links, {"type": "sharded", "dtype": "float32", "shape": shape, **attrs})


def shards(tensors):
    """`tensors` has the shape and the boxes of each key."""
    links = [{}, {}]
    for key, (shape, boxes) in tensors.items():
        for n, (start, size) in enumerate(boxes):
            links[n % 2][f"{key}@{','.join(map(str, start))}"] = chunk(shape, start, size)
    return {
        name: write(sorted(each.items()), {"shard": name})
        for name, each in zip(NAMES, links, strict=True)
    }


def index(links, paths, features="shards", **columns):
    lines = {"files": NAMES, "keys": [p.replace("/", ".") for p in paths], "paths": paths} | columns
    table = Group({name: text("\n".join(each)) for name, each in lines.items()}, {"save_id": "1"})
    return write({**links, ".shards": table}, {"required_features": features})


def valid():
    cuts = {
        "empty": ((0, 3), []),
        "model.pinwheel": ((6, 7), PINWHEEL),
        "model.rows": ((4, 3), ROWS),
        "model.whole": ((20,), [((0,), (20,))]),
        "scalar": ((), [((), ())]),
    }
    model = {key[6:]: sharded(*cut) for key, cut in cuts.items() if key.startswith("model.")}
    links = {
        "empty": sharded(*cuts["empty"]),
        "model": Group(model),
        "scalar": sharded(*cuts["scalar"]),
        "step": integer(3),
    }
    paths = [*(key.replace(".", "/") for key in cuts), "step"]
    return {**shards(cuts), "index.h5": index(links, paths, " shards  shards")}


SHARDS = shards({"w": ((4, 3), ROWS)})


def with_index(shape=(4, 3), boxes=ROWS, numbers=None, dtype="float32", paths=("w",), **options):
    links = {"step": integer(3), "w": sharded(shape, boxes, numbers, dtype=dtype)}
    return {**SHARDS, "index.h5": index(links, paths, **options)}


def with_shard(contents):
    """In place of the second one. None leaves it out."""
    files = {**with_index(), NAMES[1]: contents}
    return {name: each for name, each in files.items() if each is not None}


def rows(*cuts):
    return [((start, 0), (count, 3)) for start, count in cuts]


_SECOND, _LAST = SHARDS[NAMES[1]], chunk((4, 3), *ROWS[1])
# Each has its verdict and words of portackpt's message.
REFUSED = {
    "chunk-empty": ("invalid", "a chunk is empty", with_index(boxes=rows((0, 4), (4, 0)))),
    "chunk-missing": ("invalid", "lacks the float32[2, 3] 'w@0,0'", with_index(numbers=[1, 0])),
    "chunk-other-dtype": ("invalid", "lacks the int32[2, 3]", with_index(dtype="int32")),
    "chunk-outside": ("invalid", "outside", with_index(boxes=rows((0, 2), (2**63 - 1, 2)))),
    "chunks-overlap": ("invalid", "overlap or leave a gap", with_index(boxes=rows((0, 2), (1, 2)))),
    "chunks-share": (
        "invalid",
        "one dataset for two chunks",
        with_shard(write({"v@2,0": _LAST, "w@2,0": _LAST}, {"shard": NAMES[1]})),
    ),
    "index-missing": ("damaged", "the save did not finish", SHARDS),
    "name-with-slash": (
        "invalid",
        "not a shard's name",
        with_index(files=[f"../valid/{name}" for name in NAMES]),
    ),
    "path-missing": ("invalid", "has no node", with_index(paths=["v", "w"])),
    "shard-flipped": (
        "damaged",
        f"w in the shard {NAMES[1]} fails its checksum",
        with_shard(_SECOND[:64] + b"!" + _SECOND[65:]),
    ),
    "shard-missing": ("damaged", f"lacks the shard {NAMES[1]}", with_shard(None)),
    "shard-stale": ("damaged", "is stale", with_shard(SHARDS[NAMES[0]])),
    "shard-too-small": (
        "damaged",
        "than fits",
        with_index((2**40, 3), rows((0, 2), (2, 2**40 - 2))),
    ),
    "shard-unlisted": ("invalid", "not listed", with_index(numbers=[0, 2])),
    "tensor-unlisted": ("invalid", "leaves out a sharded tensor", with_index(paths=["step"])),
    "too-large": ("limit", "larger than", with_index((2**60, 3))),
    "with-base": ("unsupported", "base and shards together", with_index(features="base shards")),
}


def files_of(folder, sound, refused, verdicts):
    """Each refused directory has its verdict, words of portackpt's message, and its files."""
    table = "".join(f"{name}\t{row[0]}\t{row[1]}\n" for name, row in refused.items())
    folders = {folder: sound} | {name: row[-1] for name, row in refused.items()}
    found = {f"{at}/{name}": each for at, files in folders.items() for name, each in files.items()}
    return found | {verdicts: table.encode()}


FILES = files_of("valid", valid(), REFUSED, "verdicts.tsv")
