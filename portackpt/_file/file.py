"""An open checkpoint: its nodes, and verified reads of their bytes."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .. import _core
from .._errors import (
    DAMAGED_DATA,
    EDITED_DATA,
    UNSEALED,
    CorruptError,
    FormatError,
)
from .._printable import listed
from .._storage import streams
from .._storage.progress import Advance
from . import atoms, grammar, paths
from .collector import collector_paused
from .incremental import references
from .node import OBJECT, Node, malformed

if TYPE_CHECKING:
    from .._formats.reader import FormatReader
    from .._storage.folders import Folder
    from .foreign.reader import ForeignReader
    from .incremental.reader import IncrementalReader
    from .sharded.reader import ShardedReader

Request = tuple[int | None, int, int, int]  # a node's id, then start, size and address
# Given a file and its bytes, or a folder and None.
Opener = Callable[[streams.FileLike, "bytes | streams.Source | None"], "FormatReader | None"]

_COMPARED_AT_ONCE = 8 << 20


class File:
    def __init__(
        self,
        f: streams.FileLike,
        *,
        verify: bool = True,
        foreign: bool = False,
        requires_shards: bool = True,
        only_lists: bool = False,
        cache: bool | None = False,
        base: streams.FileLike | None = None,
        otherwise: Opener = lambda f, source: None,
    ) -> None:
        """`f` may be the directory of a sharded checkpoint, which then reads as one file.

        With `only_lists`, nodes that serve only to rebuild objects may be left out. In a model they
        are most of the nodes. `cache` and `base` are as in `load`. `otherwise` is asked about
        whatever is no checkpoint.
        """
        self.name = streams.name_of(f)
        self.verifies, self._cache = verify, cache
        self.advance: Advance = None
        self.is_foreign = False
        self.lost_seal = False  # it is foreign, and was a checkpoint
        self.is_sequential = False  # reading it out of order is slow
        # Datasets of a foreign file, by id. Its reader refuses them for as long as they are here.
        self.edited: set[int] = set()
        self.fit_bfloat16: set[int | None] = set()  # the ids of those rounded without overflow
        self.dropped: Sequence[str] = ()  # what a foreign file has and its nodes lack
        self.sharded: ShardedReader | None = None
        self.incremental: IncrementalReader | None = None
        self.other: FormatReader | None = None
        self._places = f, base
        self._reader: (
            _core.Reader | ForeignReader | ShardedReader | IncrementalReader | FormatReader
        )
        try:
            self._open_file(streams.open_source(f), foreign, only_lists, otherwise)
            return
        except IsADirectoryError:
            from .._storage.folders import folder_at
            from .sharded import directory

            if not isinstance(f, (str, bytes, os.PathLike)):
                raise
        if directory.has_index(folder := folder_at(os.fsdecode(f))):
            self._open_sharded(folder, requires_shards)
        elif not self._open_other(otherwise(f, None)):
            raise IsADirectoryError(errno.EISDIR, _advice_on(folder), self.name)

    def _open_file(
        self, source: bytes | streams.Source, foreign: bool, only_lists: bool, otherwise: Opener
    ) -> None:
        self.is_sequential = getattr(source, "parallelism", 0) == 1
        try:
            self._use(_core.Reader(source, references.FEATURE), OBJECT if only_lists else "")
            return
        except FormatError as error:
            refusal = error
        if foreign and refusal.code == UNSEALED:
            from .foreign.reader import read_foreign

            self.is_foreign = True
            self._use(copy := read_foreign(source))
            self.edited, self.dropped, self.lost_seal = copy.edited, copy.dropped, copy.lost_seal
        elif not self._open_other(otherwise(self._places[0], source)):
            raise refusal

    def _open_other(self, reader: FormatReader | None) -> bool:
        if reader is not None:
            self.other, self.is_sequential = reader, reader.is_sequential
            self._use(reader)
        return reader is not None

    def _open_sharded(self, folder: Folder, requires_shards: bool) -> None:
        from .sharded import directory, index, reader, shards

        with shards.blaming("the index", directory.INDEX):
            source = streams.open_source(folder.join(directory.INDEX))
            self._use(file := _core.Reader(source, index.FEATURE))
        with collector_paused():
            sharded = reader.ShardedReader(folder, file, index.Index(self.nodes, self.raw))
        self._reader = self.sharded = sharded
        if requires_shards:
            sharded.require_shards()

    def _use(self, reader: Any, without: str = "") -> None:
        self._reader = reader
        with collector_paused():
            self.nodes: list[Node] = reader.nodes(Node, without)
            self.root: Node = self.nodes[-1]
            if references.has_base(self.root):
                from .incremental.reader import IncrementalReader

                self._reader = IncrementalReader(reader, self.nodes, *self._places)
                self.incremental = self._reader
                if not without:  # a manager may delete the base while this file is open
                    self.incremental.open_base()
        grammar.check(self.nodes, lambda node: self.paths_of([node.id or 0])[0])

    def __enter__(self) -> File:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        vars(self).pop("_reader", None)
        self.sharded = self.incremental = self.other = None

    def require(self, nodes: Iterable[Node]) -> None:
        """Comes before room is set aside for them, since only a base can vouch for its sizes."""
        if self.incremental:
            self.incremental.require(nodes)

    def read_into(self, requests: Sequence[Request], *, keep_cached: bool = False) -> None:
        cache = keep_cached or self._cache
        self._refuse(self._reader.read_into(requests, self.verifies, cache, self.advance))

    @property
    def can_round(self) -> bool:
        return hasattr(self._reader, "read_as_bfloat16") and not self.is_foreign

    def read_as_bfloat16(self, requests: Sequence[Request]) -> None:
        """Whole datasets of float32, if it `can_round`."""
        reader: Any = self._reader
        found = set(reader.read_as_bfloat16(requests, self.verifies, self._cache, self.advance))
        # Each of those is damaged, or has a value that is too large.
        self.read_quietly([(node, 0, size, 0) for node, _, size, _ in requests if node in found])
        self.fit_bfloat16.update(node for node, *_ in requests if node not in found)

    def read_quietly(self, requests: Sequence[Request]) -> None:
        """For another thread: progress is reported only on the caller's."""
        self._refuse(self._reader.read_into(requests, self.verifies, self._cache, None))

    def read_new(self, nodes: Iterable[Node], mmap: bool) -> list[Any]:
        """A DLPack capsule for each node."""
        ids = [node.id for node in nodes]
        capsules, damaged = self._reader.read_new(
            ids, self.verifies, mmap, self._cache, self.advance
        )
        self._refuse(damaged)
        return capsules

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
            return [self.text(child, path) for _, child in node.items()]
        try:
            if node.dtype == "string":
                return atoms.unpack(node, self.raw(node))
        except UnicodeDecodeError:
            pass
        raise malformed(path, "it is not a list of UTF-8 strings")

    def paths_of(self, ids: Iterable[int]) -> list[str]:
        """One path for each node, through reserved names only where there is no other."""
        found: dict[Node, str] = {}
        for path, node in paths.walk(self.root):
            found.setdefault(node, path)
        found.setdefault(self.root, "")
        for parent in reversed(self.nodes):
            for name, child in (parent.children or {}).items():
                if parent in found and child not in found:
                    found[child] = paths.join(found[parent], name)
        by_id = {node.id: path for node, path in found.items()}
        return [paths.shown(paths.logical(by_id.get(i, ""))) for i in ids]

    def _refuse(self, damaged: list[int]) -> None:
        if not damaged:
            return
        names = self.paths_of(dict.fromkeys(damaged))
        which = listed(names, 20)
        which += self.incremental.culprits(damaged) if self.incremental else ""
        if self.edited.issuperset(damaged):
            raise CorruptError(
                f"the data of {which} does not match the checksum that it was saved with, so it "
                "was edited or damaged",
                "pass verify=False to accept an edit",
                code=EDITED_DATA,
            )
        which += self.sharded.culprits(damaged) if self.sharded else ""
        which += self.other.culprits(damaged) if self.other else ""
        raise CorruptError(
            f"the data of {which} fails its checksum",
            "use another copy of the file, or read the rest with `select`, or pass verify=False "
            "to take the damaged bytes",
            code=DAMAGED_DATA,
        )


def _advice_on(folder: Folder) -> str:
    """A manager's names sort by step, so the last is its latest."""
    last = max((name for name in folder.files() if name.endswith(".h5")), default=None)
    if last is None:
        return "this is a folder, with no sharded checkpoint or model in it; name a file in it"
    return f"this is a folder; name a file in it, such as {last}"
