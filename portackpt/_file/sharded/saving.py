"""One rank's part in a collective save. The coordinator is rank 0, and sees no bulk data.

1. Unless every tree has the structure of the last save, the coordinator hears each distinct one.
2. It hears the plain values that differ, and the digests of the arrays that several ranks have.
3. Each rank writes a shard, with its boxes and its turn of the arrays that proved equal.
4. The coordinator writes the index, which commits the checkpoint.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import _core
from ..._storage.progress import Progress
from ..._storage.ranks import Ranks, first_ranks
from ..incremental.referring import Earlier
from ..node import METADATA, Node
from ..writer import write_tree
from . import directory, reusing
from .census import Census, Structure
from .destination import Destination
from .merging import Merge, Report, Written
from .outline import Cut, Outline, Row, key_of

_PLAIN: dict[str, Any] = {}  # a chunk's attributes are in the index
_LONGEST_REPEATED = 64  # in bytes; ranks compare a longer value by its digest


class _Agreed(NamedTuple):
    """What a rank keeps for the next save. Only the coordinator has the `census`."""

    rows: list[Row]
    cuts: list[Cut]
    contested: list[int]
    is_first: bool  # of the ranks that have these rows
    census: Census | None
    told: list[list[str] | None]  # the coordinator's: what each rank was last told to write
    chosen: set[str]  # the contested arrays that this rank writes


def write_shards(
    root: Node,
    ranks: Ranks,
    destination: Destination,
    fsync: bool,
    progress: Progress,
    earlier: Earlier | None,
    then: Callable[[], None] | None = None,
    compress: bool = False,
) -> None:
    """The caller is in a `call` of these ranks. `then` runs on rank 0, after the commit."""
    outline = Outline(root, ranks.rank)
    agreed = _agree(outline, ranks)
    census: Any = agreed.census
    merge: Any = None

    def assign(reports: list[Report]) -> list[Any]:
        nonlocal merge
        merge = Merge(census, reports)
        bases = reusing.bases_in(earlier, ranks.count)
        place, told = destination.prepare(), agreed.told
        news = [None if new == old else new for new, old in zip(merge.chosen, told, strict=True)]
        told[:] = merge.chosen
        return [(place, base, new) for base, new in zip(bases, news, strict=True)]

    place, base, chosen = ranks.exchange(_report(outline, agreed, ranks), assign)
    if chosen is not None:
        agreed.chosen.clear()
        agreed.chosen.update(chosen)
    for row in agreed.contested:
        if outline.rows[row][0] not in agreed.chosen:
            outline.chunks.pop(row, None)
    folder = destination.folder(place)
    folder.create()  # a network disk may not show the coordinator's yet
    names, chunks = {}, {}
    for row, (start, node) in outline.chunks.items():
        name = _core.chunk_name(key_of(path := outline.rows[row][0]), start)
        names[name] = path
        chunks[name] = Node(_PLAIN, None, node.dtype, node.shape, node.nbytes, node.data)
    name = directory.new_shard_name(ranks.rank)
    shard, reused = Node({"shard": name}, chunks), None
    with contextlib.ExitStack() as stack:
        if earlier and base:
            reused = reusing.reuse(shard, earlier, base, folder, stack)
        if chunks:
            write_tree(shard, folder.join(name), fsync, progress, compress=compress)

    def commit(written: list[Written]) -> None:
        index, files = merge.index(written)
        if metadata := root.get(METADATA):
            index.children[METADATA] = metadata
        destination.commit(index, files, fsync)
        if then:
            then()

    unchanged = {path for each, path in names.items() if each not in chunks}
    is_compressed = bool(compress or (reused and reused.file.features))
    own = Written(name if chunks else None, base if reused else None, unchanged, is_compressed)
    listed = (folder.look_at(n) for n in (own.base, own.shard) if n and (compress or earlier))
    ranks.agree(own._replace(sizes=[each.size if each else 0 for each in listed]), commit)


def _agree(outline: Outline, ranks: Ranks) -> _Agreed:
    last: _Agreed | None = ranks.last_plan
    is_same = last is not None and (last.rows, last.cuts) == (outline.rows, outline.cuts)
    if ranks.agree(is_same, all) and last:
        return last
    digests: list[bytes] = []
    census = None

    def ask(found: list[bytes]) -> list[bool]:
        digests.extend(found)
        first = first_ranks(found)
        return [first[digest] == rank for rank, digest in enumerate(found)]

    def count(found: list[tuple[Any, list[Cut]]]) -> list[Any]:
        nonlocal census
        known = {d: Structure(rows) for d, (rows, _) in zip(digests, found, strict=True) if rows}
        census = Census([known[digest] for digest in digests], [cuts for _, cuts in found])
        return [each.contested for each in census.structure_of]

    is_first = ranks.exchange(_digest(outline.rows), ask)
    contested = ranks.exchange((outline.rows if is_first else None, outline.cuts), count)
    agreed = _Agreed(
        outline.rows, outline.cuts, contested, is_first, census, [None] * ranks.count, set()
    )
    ranks.last_plan = agreed
    return agreed


def _report(outline: Outline, agreed: _Agreed, ranks: Ranks) -> Report:
    values: dict[int, Any] = dict(outline.values)
    parts: dict[int, int] = {}
    for row in agreed.contested:
        (parts if outline.rows[row][2].cut else values)[row] = outline.digest(row)
    marks = [_mark(each) for each in values.values()]

    def hand_on(found: list[Any]) -> list[Any]:
        census: Any = agreed.census
        return [
            None if n == s.ranks[0] else found[s.ranks[0]]
            for n, s in enumerate(census.structure_of)
        ]

    usual = ranks.exchange(marks if agreed.is_first else None, hand_on)
    if not agreed.is_first:
        compared = zip(values.items(), marks, usual, strict=True)
        values = {row: value for (row, value), own, other in compared if own != other}
    return Report(values, parts)


def _mark(value: Any) -> Any:
    is_long = type(value) is tuple and len(value[2]) > _LONGEST_REPEATED
    return (*value[:2], hashlib.sha256(value[2]).digest()) if is_long else value


def _digest(rows: list[Row]) -> bytes:
    pickler = pickle.Pickler(pickled := io.BytesIO())
    pickler.fast = True  # or the bytes would depend on which equal values are one object
    pickler.dump(rows)
    return hashlib.sha256(pickled.getbuffer()).digest()
