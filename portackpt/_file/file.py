"""An open checkpoint: its nodes, and verified reads of their bytes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .._errors import DAMAGED_DATA, EDITED_DATA, CorruptError
from .._printable import listed
from .._storage import streams
from .._storage.progress import Advance
from . import atoms, dtypes, paths
from .columns.rows import Cell, Columns, sequences_in
from .node import RANKS, Node, as_stored, malformed
from .reader import Reader, ReadOptions, Request, room_for
from .share import Part, Point, Share, runs

if TYPE_CHECKING:
    from .derived.arrays import Array

_COMPARED_AT_ONCE = 8 << 20
_FIRST_CELL = 1 << 40


class File:
    """What everything reads through. It turns the damage that its reader reports into errors."""

    def __init__(
        self,
        f: streams.FileLike,
        reader: Reader,
        *,
        verify: bool = True,
        cache: bool | None = False,
    ) -> None:
        """`f` gives it its name. `verify` and `cache` are as in `load`."""
        self.name, self._reader = streams.name_of(f), reader
        self.nodes, self.root, self.facts = reader.nodes, reader.nodes[-1], reader.facts
        # Each rank's own tree, if they differed. `root` has the paths of all.
        self.ranks: list[Node] = []
        if self.root.children and (ranks := self.root.get(RANKS)):
            roots = ranks.children or {}  # an HDF5 library lists .10 before .2
            self.ranks = [roots[f".{rank}"] for rank in range(len(roots))]
            links = {name: each for name, each in self.root.children.items() if name != RANKS}
            self.root = Node(self.root.attrs, links)
            self.root.id = self.nodes[-1].id
        self.united = self.root  # a restore puts one rank's view in `root`
        self._parts: dict[tuple[Node, Point, Point], Node] = {}
        self._boxes: dict[int | None, tuple[Node, Share]] = {}  # those that the reader lacks
        self.permuted, self.can_round = reader.permuted, reader.can_round
        self.verifies, self._cache = verify, cache
        self.advance: Advance = None
        # The id of each dataset that was converted without overflow, with its new dtype.
        self.fitting: set[tuple[int | None, str]] = set()
        self._cells: dict[int | None, Cell] = {}
        self.columns = self._unfold(sequences_in(self.nodes))

    def _unfold(self, sequences: list[Node]) -> Columns | None:
        if not sequences:
            return None
        own = weakref.proxy(self)  # the nodes must not keep the file open
        found = Columns(lambda *a: own.raw(*a), lambda *a: own._number(*a))
        for node in sequences:
            found.add(node, lambda node=node: self.paths_of([node.id])[0])  # type: ignore[misc]
        found.check_limits(self.nodes)
        found.unfold()
        return found

    def _number(self, cell: Cell, row: int) -> None:
        """An array gets an id that the reader knows too, so that others can be derived from it."""
        if cell.is_dense_array and cell.nbytes:
            start = row, *[0] * len(cell.shape)
            cell.id = self._reader.add_box(cell.column.id, start, (1, *cell.shape))
        if cell.id is None:
            cell.id = ~(_FIRST_CELL + len(self._cells))
        self._cells[cell.id] = cell

    def __enter__(self) -> File:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        vars(self).pop("_reader", None)

    def require(self, nodes: Iterable[Node] | None = None) -> None:
        """Call this before making room for the nodes, since only a base can vouch for its sizes."""
        self._reader.require(nodes)

    def derive(self, array: Array) -> Node:
        """A dataset that has no path, and is put together from stored ones as it is read."""
        from .derived.reader import DerivingReader  # NumPy is slow to import

        if not isinstance(self._reader, DerivingReader):
            self._reader, self.can_round = DerivingReader(self._reader), False
        first = next(array.sources(), None)
        attrs = {"device": first.device} if first and "device" in first.attrs else {}
        return self._reader.add(array, attrs)

    def origin(self, node: Node | None) -> tuple[int | None, ...]:
        """The same on all ranks for the same bytes, which a derived dataset's own id is not."""
        node = node.column if isinstance(node, Cell) else node
        return tuple(self._reader.sources([node.id])) if node else ()

    def part(self, node: Node, share: Share | None) -> Node:
        """A dataset that is one box of another. Only `read_into` and its like can read it."""
        if share is None or share.size == node.shape:
            return node
        if (part := self._parts.get(key := (node, share.start, share.size))) is None:
            nbytes = math.prod(share.size) * dtypes.item_size(node.dtype)
            part = self._parts[key] = Part({}, None, node.dtype, share.size, nbytes)
            if nbytes and node.id not in self._cells:
                part.id = self._reader.add_box(node.id, share.start, share.size)
            if part.id is None:
                part.id = ~(len(self.nodes) + len(self._parts))  # which no `Permuted` has
                self._boxes[part.id] = node, share
        return part

    def _read(self, requests: Sequence[Request], options: ReadOptions) -> None:
        if self._boxes:
            requests = [each for request in requests for each in self._in_dataset(request)]
        if self._cells:
            requests = [each for each in requests if not self._copy_cell(*each)]
        self._refuse(self._reader.read_into(requests, options))

    def _copy_cell(self, number: int | None, start: int, size: int, address: int) -> bool:
        """False unless it is a cell. Those were verified when they were made."""
        import ctypes  # slow to import

        if (cell := self._cells.get(number)) and address:
            ctypes.memmove(address, raw := cell.data[start : start + size], len(raw))
        return cell is not None

    def _in_dataset(self, request: Request) -> Iterator[Request]:
        number, start, size, address = request
        if number not in self._boxes:
            yield request
            return
        node, share = self._boxes[number]
        for at, count in runs(node, share, start, size) if size else ():
            yield node.id, at, count, address
            address += count if address else 0

    def read_into(self, requests: Sequence[Request], *, keep_cached: bool = False) -> None:
        """A request is a dataset's id, a start and a size in bytes, and the address to fill."""
        self._read(requests, ReadOptions(self.verifies, keep_cached or self._cache, self.advance))

    def read_as_bfloat16(self, requests: Sequence[Request]) -> None:
        """Round whole datasets of float32 as they are read, if the file `can_round`."""
        options = ReadOptions(self.verifies, self._cache, self.advance)
        found = set(self._reader.read_as_bfloat16(requests, options))
        # Each of those is damaged, or has a value that is too large.
        self.read_quietly([(node, 0, size, 0) for node, _, size, _ in requests if node in found])
        self.fitting.update((node, "bfloat16") for node, *_ in requests if node not in found)

    def read_quietly(self, requests: Sequence[Request]) -> None:
        """Read on another thread than the caller's, which alone may report progress."""
        self._read(requests, ReadOptions(self.verifies, self._cache, None))

    def read_new(self, nodes: Sequence[Node], mmap: bool) -> list[Any]:
        """A DLPack capsule for each node."""
        options = ReadOptions(self.verifies, self._cache, self.advance)
        if cells := [node for node in nodes if node.id in self._cells] if self._cells else []:
            others = [node for node in nodes if node.id not in self._cells]
            made = dict(zip(others, self.read_new(others, mmap), strict=True))
            capsules, requests = room_for(cells)
            self._read(requests, options)
            made.update(zip(cells, capsules, strict=True))
            return [made[node] for node in nodes]
        capsules, damaged = self._reader.read_new(nodes, mmap, options)
        self._refuse(damaged)
        return capsules

    def stored_size(self, nodes: Iterable[Node]) -> int:
        nodes = list(nodes)
        of_cells = sum(node.nbytes for node in nodes if node.id in self._cells)
        return of_cells + sum(
            self._reader.stored_sizes([n for n in nodes if n.id not in self._cells])
        )

    def verify_all(self) -> None:
        self.check(node for node in self.nodes if node.children is None)
        self._reader.verify_rest()
        if self.columns:
            self.columns.check_indexes()

    def check(self, nodes: Iterable[Node], *, keep_cached: bool = False) -> None:
        self.read_into([(node.id, 0, node.nbytes, 0) for node in nodes], keep_cached=keep_cached)

    def raw(self, node: Node, start: int = 0, size: int | None = None) -> bytes:
        size = node.nbytes - start if size is None else size
        if node.data is not None:
            return bytes(node.data[start : start + size])
        return self.read_bytes([(node, start, size)])[0]

    def read_bytes(self, ranges: Sequence[tuple[Node, int, int]]) -> list[bytes]:
        """Each (node, start, size), in one call."""
        import ctypes  # slow to import, and `inspect` seldom gets here

        buffers = [ctypes.create_string_buffer(size) for _, _, size in ranges]
        self.read_into(
            [
                (node.id, start, size, ctypes.addressof(buffer))
                for (node, start, size), buffer in zip(ranges, buffers, strict=True)
            ]
        )
        return [buffer.raw for buffer in buffers]

    def have_same_values(self, one: Node, other: Node) -> bool:
        if one is other:
            return True
        if one.children is not None or other.children is not None:
            parts, others = dict(one.items()), dict(other.items())
            is_alike = one.type == other.type and parts.keys() == others.keys()
            return is_alike and all(self.have_same_values(parts[n], others[n]) for n in parts)
        return (one.dtype, one.shape) == (other.dtype, other.shape) and all(
            self.raw(one, start, size) == self.raw(other, start, size)
            for start in range(0, one.nbytes, _COMPARED_AT_ONCE)
            for size in [min(_COMPARED_AT_ONCE, one.nbytes - start)]
        )

    def text(self, node: Node, path: str) -> str:
        if node.children is not None:
            raise malformed(path, "it has a group in place of a text")
        try:
            return atoms.read_text(node, self.raw(node))
        except UnicodeDecodeError:
            raise malformed(path, "its text is not UTF-8") from None

    def texts(self, node: Node | None, path: str) -> list[str]:
        """A list of strings, packed or not. No node is an empty list."""
        if node is None:
            return []
        if node.children is not None and all(child.children is None for _, child in node.items()):
            items = [child for _, child in node.items()]
            if len(set(items)) < len(items):  # a long one would be read once for each name
                raise malformed(path, "it has one text under several names")
            return [self.text(child, path) for child in items]
        try:
            if node.dtype == "string":
                return atoms.unpack(node, self.raw(node))
        except UnicodeDecodeError:
            pass
        raise malformed(path, "it is not a list of UTF-8 strings")

    def paths_of(self, ids: Iterable[int | None]) -> list[str]:
        """What a message calls each of these nodes."""
        ids = [self._cells[each].column.id if each in self._cells else each for each in ids]
        found = {node.id: path for node, path in paths.first_paths(self.united).items()}
        # A rank's own tree has the same paths. What ranks share is entered once.
        roots = {} if found.keys() >= set(ids) else dict.fromkeys(self.ranks)
        pending, seen = [("", root) for root in roots], set(roots)
        for path, node in pending:  # it grows on the way
            found.setdefault(node.id, path)
            for name, child in (as_stored(node).children or {}).items():
                if child not in seen:
                    seen.add(child)
                    pending.append((paths.join(path, name), child))
        return [paths.shown(paths.logical(found.get(each, ""))) for each in ids]

    def _refuse(self, damaged: list[int]) -> None:
        if not damaged:
            return
        which = listed(self.paths_of(dict.fromkeys(damaged)), 20) + self._reader.culprits(damaged)
        if self.facts.edited.issuperset(damaged):
            raise CorruptError(
                f"the data of {which} does not match the checksum that it was saved with, so it "
                "was edited or damaged",
                "pass verify=False to accept an edit",
                code=EDITED_DATA,
            )
        remedy = "use another copy of the file, or read the rest with `select`"
        # One wrong bit would garble a whole chunk, so those are verified in any case.
        if self.verifies and not self.facts.is_compressed:
            remedy += ", or pass verify=False to take the damaged bytes"
            remedy += " unless they are compressed" if self.facts.base else ""
        raise CorruptError(f"the data of {which} fails its checksum", remedy, code=DAMAGED_DATA)
