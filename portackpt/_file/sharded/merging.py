"""Makes one index of the ranks' trees, in which whatever is equal on several ranks is one node."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from ..._errors import MismatchError
from .. import atoms, dtypes, paths
from ..node import RANKS, REQUIRED_FEATURES, Node
from .census import Census, Structure
from .directory import FEATURE, TABLE
from .outline import ArrayForm, Attributes, Row, key_of
from .tables import Tables, table_of
from .union import Inspector, Union


class Report(NamedTuple):
    """What a rank sends of one save. The keys are the numbers of its rows."""

    # Plain values and the digests of plain arrays, unless the first rank with its structure has
    # the same.
    values: dict[int, Any]
    parts: dict[int, int]  # the digests of its chunks of contested arrays


class Written(NamedTuple):
    shard: str | None
    base: str | None = None  # an earlier shard, which has the chunks of the paths in `unchanged`
    unchanged: Container[str] = ()
    is_compressed: bool = False  # either of the two
    sizes: Sequence[int] = ()  # of those that it has, the base first


class _Cutting(NamedTuple):
    boxes: Node
    ranks: list[int]
    arrays: list[tuple[Node, str]]


class Merge:
    def __init__(self, census: Census, reports: Sequence[Report]) -> None:
        self._census, self._tables = census, Tables()
        self._nodes: dict[Any, Node] = {}
        self._cuttings: dict[Any, _Cutting] = {}
        self._arrays: dict[tuple[int, str], Node] = {}  # by the team and the path
        self._roots: dict[int, Node] = {}
        # For each rank, the contested arrays that it writes.
        self.chosen: list[list[str]] = [[] for _ in reports]
        values = self._with_sums(reports)
        for structure in census.structures:
            self._add(structure, values)

    def _with_sums(self, reports: Sequence[Report]) -> list[dict[int, Any]]:
        """A sharded array is compared by the sum of its chunks' digests."""
        census, sums = self._census, defaultdict[tuple[int, str], int](int)
        keys: list[dict[int, tuple[int, str]]] = []
        for report, structure, cuts in zip(reports, census.structure_of, census.cuts, strict=True):
            rows = structure.rows
            keys.append({n: (cuts[rows[n][2].cut].team, rows[n][0]) for n in report.parts})
            for number, key in keys[-1].items():
                sums[key] += report.parts[number]
        return [
            report.values | {number: sums[key] for number, key in own.items()}
            for report, own in zip(reports, keys, strict=True)
        ]

    def _add(self, structure: Structure, values: list[dict[int, Any]]) -> None:
        """Only the first rank's tree is made in full. The others' share what does not differ."""
        first, *others = structure.ranks
        usual, rows = values[first], structure.rows
        unusual = {r: {n: v for n, v in values[r].items() if v != usual[n]} for r in others}
        writers = _spread(structure, unusual)
        nodes: list[Node] = []
        for number, row in enumerate(rows):
            nodes.append(self._node(row, usual.get(number), nodes, writers.get(number, first)))
        self._roots[first] = nodes[-1]
        for rank, own in unusual.items():
            changed, pending = set(own), list(own)
            while pending:
                above = set(structure.parents.get(pending.pop(), ())) - changed
                changed |= above
                pending += above
            before = {number: nodes[number] for number in changed}
            for number in sorted(changed):
                nodes[number] = self._node(rows[number], own.get(number), nodes, rank)
            self._roots[rank] = nodes[-1]
            for number, node in before.items():
                nodes[number] = node

    def _node(self, row: Row, value: Any, nodes: list[Node], rank: int) -> Node:
        """If it is an array and is new, the team of `rank` writes it."""
        path, attributes, form = row
        if type(form) is list:
            value = tuple([(name, nodes[number]) for name, number in form])
        key = (
            path,
            attributes if type(form) is list else _telling(attributes),
            form[:2] if type(form) is ArrayForm else form is None,
            value,
        )
        if (node := self._nodes.get(key)) is not None:
            return node
        if type(form) is list:
            node = Node(dict(attributes), dict(value))
        elif form is None:
            dtype, shape, raw, is_inline = value
            data = raw if is_inline else memoryview(raw)
            node = Node(dict(attributes), None, dtype, shape, len(raw), data)
        else:
            node = self._array(row, rank, is_contested=value is not None)
        self._nodes[key] = node
        return node

    def _array(self, row: Row, rank: int, *, is_contested: bool) -> Node:
        path, attributes, (dtype, shape, cut) = row
        attrs = dict(attributes)
        if "type" in attrs:
            attrs["dataset_type"] = attrs["type"]
        attrs.update(type="sharded", dtype=dtype, shape=shape, key=key_of(path))
        team = self._census.cuts[rank][cut].team
        # A team writes its chunks once, so its first rank's attributes count.
        if known := self._arrays.get((team, path)):
            if (known.attrs["dtype"], known.attrs["shape"]) != (dtype, shape):
                raise MismatchError(
                    f"the ranks that hold {paths.logical(path)} give it different dtypes or shapes",
                    "give it the same dtype and global shape on every rank",
                )
            return known
        key = team, shape, self._census.cutting(team, path)
        if (cutting := self._cuttings.get(key)) is None:
            chunks = self._census.chunks(team, path, shape)
            boxes = self._tables.boxes(paths.logical(path), shape, tuple(b for b, _ in chunks))
            cutting = self._cuttings[key] = _Cutting(boxes, [writer for _, writer in chunks], [])
        for writer in cutting.ranks if is_contested else ():
            self.chosen[writer].append(path)
        node = self._arrays[team, path] = Node(attrs, {})
        cutting.arrays.append((node, path))
        return node

    def index(self, written: Sequence[Written]) -> tuple[Node, list[str]]:
        """The root of the index, and the shards that it lists."""
        files = [name for each in written for name in (each.base, each.shard) if name]
        numbers: dict[Any, int] = {name: number for number, name in enumerate(files)}
        for boxes, ranks, arrays in self._cuttings.values():
            writers, shards = [written[rank] for rank in ranks], None
            has_base = any(each.base for each in writers)
            for node, path in arrays:
                if has_base or shards is None:
                    names = (w.base if path in w.unchanged else w.shard for w in writers)
                    shards = self._tables.shards(tuple(numbers[name] for name in names))
                node.children = {"boxes": boxes, "shards": shards}
        roots = [root for _, root in sorted(self._roots.items())]
        united = Union(_texts, Inspector()).of(roots, is_open=True)
        # Without the sizes, nothing would tell a compressed shard from one that is cut short.
        is_compressed = any(each.is_compressed for each in written)
        sizes = [size for each in written for size in each.sizes] if is_compressed else []
        links = {**(united.children or {}), TABLE: table_of({"files": files}, sizes)}
        if len(set(roots)) > 1:
            links[RANKS] = Node({}, {f".{rank}": root for rank, root in enumerate(roots)})
        features = f"ranks {FEATURE}" + " compression" * is_compressed
        return Node({**united.attrs, REQUIRED_FEATURES: features}, links), files


def _spread(structure: Structure, unusual: dict[int, dict[int, Any]]) -> dict[int, int]:
    """A writer for each contested array, so that the ranks get about as many bytes each."""
    forms = {number: structure.rows[number][2] for number in structure.contested}
    sizes = {n: dtypes.item_size(form.dtype) * math.prod(form.shape) for n, form in forms.items()}
    ranks, total, done, writers = structure.ranks, sum(sizes.values()), 0, {}
    for number, size in sizes.items():
        rank = ranks[(done + size // 2) * len(ranks) // total]
        writers[number] = ranks[0] if number in unusual.get(rank, ()) else rank
        done += size
    return writers


@functools.lru_cache(maxsize=256)
def _telling(attributes: Attributes) -> Attributes:
    """Those in which a dataset has to be like another rank's, to be stored as one with it."""
    return tuple(pair for pair in attributes if pair[0] not in ("device", "requires_grad"))


def _texts(node: Node) -> list[str]:
    if node.children is None:
        return atoms.unpack(node, bytes(node.data))
    return [atoms.read_text(each, bytes(each.data)) for _, each in node.items()]
