"""One rank's tree, taken apart into what the coordinator needs and what this rank may write.

The structure is kept apart from the values, since it seldom changes from one save to the next, and
most ranks have the same.
"""

from __future__ import annotations

import hashlib
import zlib
from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

from .. import comparing
from ..incremental.base import is_plain_array
from ..node import METADATA, Node
from ..share import LocalPart, Point, Share
from .tables import Box

LARGEST_SENT = 64  # in bytes; an array up to this size goes into the index, like a plain value
_HASHED_BLOCK = 64 << 10
_LONGEST_PATH = 300  # in characters, so that a chunk's name is within the limit
WHOLE: Box = ((), ())

Attributes: TypeAlias = tuple[tuple[str, Any], ...]
# A node's first path, its attributes and its form. A group's form is a list of its links, each a
# name and a row. An array has an `ArrayForm`, and a value None.
Row: TypeAlias = tuple[str, Attributes, Any]
Value: TypeAlias = tuple[str, Point, bytes, bool]  # a dtype, a shape, bytes, and whether inline


class ArrayForm(NamedTuple):
    dtype: str
    shape: Point
    cut: int  # its place in `cuts`


class Cut(NamedTuple):
    """What this rank writes of each array that is sharded in one way, if its team is chosen."""

    team: int
    box: Box | None


class Outline:
    """`rows` has each node after its children, so the root is last."""

    def __init__(self, root: Node, rank: int) -> None:
        self.rows: list[Row] = []
        self.cuts = [Cut(-1 - rank, WHOLE)]  # an array that is not sharded has a team of one
        self.values: dict[int, Value] = {}
        self.chunks: dict[int, tuple[Point, Node]] = {}  # the start and the data, by row
        self._numbers: dict[Node, int] = {}
        self._cuts: dict[tuple[int, int], int] = {}
        self._attributes: dict[int, Attributes] = {}  # by the id of their dict
        self._arrays: list[int] = []
        links = {name: each for name, each in (root.children or {}).items() if name != METADATA}
        self._add(Node(root.attrs, links), "")
        self._make_alike()

    def _add(self, node: Node, path: str) -> int:
        rows, data = self.rows, node.data
        form: Any = None
        if node.children is not None:
            prefix, numbers = f"{path}/" if path else "", self._numbers
            form = [
                (name, numbers[each] if each in numbers else self._add(each, prefix + name))
                for name, each in node.children.items()
            ]
        elif type(data) is LocalPart and node.nbytes:
            form = ArrayForm(node.dtype, node.shape, self._cut(data, path))
        elif node.nbytes > LARGEST_SENT and type(data) is not bytes and is_plain_array(node):
            form = ArrayForm(node.dtype, node.shape, 0)
            self.chunks[len(rows)] = (0,) * len(node.shape), node
        else:
            raw, is_inline = comparing.contents(node), type(data) is bytes
            self.values[len(rows)] = node.dtype, node.shape, raw, is_inline
        if (attributes := self._attributes.get(id(node.attrs))) is None:
            attributes = self._attributes[id(node.attrs)] = tuple(node.attrs.items())
        self._numbers[node] = len(rows)
        rows.append((path, attributes, form))
        return len(rows) - 1

    def _cut(self, part: LocalPart, path: str) -> int:
        """Replicas take turns by the array's path, on which they need not agree first."""
        share: Share = part.share
        turn = zlib.crc32(path.encode()) % share.replicas if share.replicas > 1 else 0
        if (number := self._cuts.get((id(share), turn))) is None:
            number = self._cuts[id(share), turn] = len(self.cuts)
            writes = turn == share.replica and part.node.nbytes
            self.cuts.append(Cut(share.team, (share.start, share.size) if writes else None))
        if self.cuts[number].box:
            self.chunks[len(self.rows)] = share.start, part.node
        return number

    def _make_alike(self) -> None:
        """Takes out of the attributes what has a meaning only within one process.

        A rank's only accelerator loses its index. Each group of overlapping tensors is numbered by
        its paths, so that another rank's group has that number only if it is the same group.
        """
        distinct = [dict(each) for each in set(self._attributes.values())]
        devices = {each["device"] for each in distinct if ":" in each.get("device", "")}
        if len(devices) != 1 and not any("storage" in each for each in distinct):
            return
        members: defaultdict[int, list[str]] = defaultdict(list)
        for path, attributes, _ in self.rows:
            members[dict(attributes).get("storage", -1)].append(path)
        changes = {
            ("storage", n): _number(repr(found).encode()) >> 65 for n, found in members.items()
        }
        changes |= {
            ("device", name): name.partition(":")[0] for name in devices if len(devices) == 1
        }
        changed = {
            old: tuple((pair[0], changes.get(pair, pair[1])) for pair in old)
            for old in self._attributes.values()
        }
        self.rows = [(path, changed[attributes], form) for path, attributes, form in self.rows]

    def digest(self, row: int) -> int:
        """Of this rank's chunk, or 0. The sum over a team stands for the whole array."""
        if row not in self.chunks:
            return 0
        start, node = self.chunks[row]
        is_small = node.nbytes <= _HASHED_BLOCK
        summed = comparing.contents(node) if is_small else comparing.checksums(node, _HASHED_BLOCK)
        return _number(repr(start).encode() + summed)


def _number(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:16], "little")


def key_of(path: str) -> str:
    """What the chunks of the array with this first path are named after."""
    if len(path) > _LONGEST_PATH:
        return hashlib.sha256(path.encode()).hexdigest()
    return "|" + path.replace("%", "%25").replace("|", "%7C").replace("/", "|")
