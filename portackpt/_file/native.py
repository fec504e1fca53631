"""Opens our own checkpoints: one file, a file with a base, or a directory of shards."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .. import _core
from .._errors import CorruptError
from .._storage import streams
from . import grammar
from .collector import collector_paused
from .file import File
from .incremental import references
from .node import OBJECT, Node
from .reader import Base, Facts, Reader, ReadOptions, Request

if TYPE_CHECKING:
    from .._storage.folders import Folder


class _Sealed(Reader):
    """`core` is the core's reader, or has the same methods."""

    can_round = True

    def __init__(self, core: Any, nodes: list[Node]) -> None:
        self.core, self.nodes = core, nodes

    def read_into(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        return list(self.core.read_into(requests, *options))

    def read_as_bfloat16(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        return list(self.core.read_as_bfloat16(requests, *options))

    def read_new(
        self, nodes: Sequence[Node], mmap: bool, options: ReadOptions
    ) -> tuple[list[Any], list[int]]:
        ids, (verify, keep_cached, progress) = [node.id for node in nodes], options
        capsules, damaged = self.core.read_new(ids, verify, mmap, keep_cached, progress)
        return capsules, damaged


class _WithBase(_Sealed):
    def __init__(self, own: _Sealed, f: streams.FileLike, base: streams.FileLike | None) -> None:
        from .incremental.reader import IncrementalReader

        super().__init__(IncrementalReader(own.core, own.nodes, f, base), own.nodes)
        self.facts = Facts(base=Base(*self.core.pin), in_base=self.core.paths.keys())

    def require(self, nodes: Iterable[Node] | None = None) -> None:
        if nodes is not None:
            self.core.require(nodes)
        elif problem := self.core.open_base():
            raise CorruptError(problem)

    def culprits(self, ids: Iterable[int]) -> str:
        return str(self.core.culprits(ids))


class Sharded(_Sealed):
    """A directory of shards. It looks for them only when it is read, or on `require()`."""

    can_round = False

    def __init__(self, folder: Folder, *, verify: bool) -> None:
        from .sharded import directory, index, reader, shards

        with shards.blaming("the index", directory.INDEX), collector_paused():
            source = streams.open_source(folder.join(directory.INDEX))
            own = _Sealed(core := _core.Reader(source, index.FEATURE), core.nodes(Node))
            grammar.check(own.nodes)
        with collector_paused():
            table = index.Index(own.nodes, File(folder.name, own, verify=verify).raw)
            super().__init__(reader.ShardedReader(folder, core, table), own.nodes)
        self.facts = Facts(parts=[folder.join(name) for name in (directory.INDEX, *table.files)])

    def require(self, nodes: Iterable[Node] | None = None) -> None:
        if nodes is None:
            self.core.require_shards()

    def culprits(self, ids: Iterable[int]) -> str:
        return str(self.core.culprits(ids))


def read_file(
    f: streams.FileLike,
    source: bytes | streams.Source,
    base: streams.FileLike | None = None,
    *,
    only_lists: bool = False,
) -> Reader:
    """The sealed file whose bytes `source` has. Its base is looked for beside `f`, or at `base`.

    With `only_lists`, the nodes that serve only to rebuild objects are left out. In a model they
    are most of the nodes.
    """
    core = _core.Reader(source, references.FEATURE)
    with collector_paused():
        reader = _Sealed(core, core.nodes(Node, OBJECT if only_lists else ""))
        if references.has_base(reader.nodes[-1]):
            reader = _WithBase(reader, f, base)
            if not only_lists:  # a manager may delete the base while this file is open
                reader.core.open_base()
    grammar.check(reader.nodes)
    reader.facts = reader.facts._replace(is_sequential=streams.is_sequential(source))
    return reader


def read_directory(folder: Folder, *, verify: bool) -> Reader | None:
    """The sharded checkpoint in a folder, with all its shards, or None if there is none."""
    from .sharded import directory

    if not directory.has_index(folder):
        return None
    reader = Sharded(folder, verify=verify)
    reader.require()
    return reader


def open_sealed(f: streams.FileLike, *, only_lists: bool = False) -> File:
    """For a caller that accepts nothing but one sealed file."""
    return File(f, read_file(f, streams.open_source(f), only_lists=only_lists))
