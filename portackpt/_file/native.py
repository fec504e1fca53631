"""Opens our own checkpoints. The core resolves a base or shards, in the storage that it gets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .. import _core
from .._errors import CorruptError
from .._storage import streams
from . import grammar
from .collector import collector_paused
from .file import File
from .node import OBJECT, Node
from .reader import Base, Facts, Reader, ReadOptions, Request
from .share import Point

if TYPE_CHECKING:
    from .._storage.folders import Folder


class NativeReader(Reader):
    """One file, a file with a base, or a directory of shards."""

    def __init__(self, core: _core.Reader, facts: Facts, without: str = "") -> None:
        is_compressed = not core.features.isdisjoint({"compression", "deltas"})
        self.core, self.facts = core, facts._replace(is_compressed=is_compressed)
        self.can_round = not facts.parts and not any(facts.in_base.values())
        with collector_paused():
            self.nodes = core.nodes(Node, without)
        grammar.check(self.nodes)

    def read_into(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        return self.core.read_into(requests, *options)

    def add_box(self, dataset: int | None, start: Point, size: Point) -> int | None:
        return self.core.add_box(dataset, start, size)

    def read_as_bfloat16(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        return self.core.read_as_bfloat16(requests, *options)

    def read_new(
        self, nodes: Sequence[Node], mmap: bool, options: ReadOptions
    ) -> tuple[list[Any], list[int]]:
        return self.core.read_new([node.id for node in nodes], mmap, *options)

    def require(self, nodes: Iterable[Node] | None = None) -> None:
        in_base = self.facts.in_base
        if nodes is None or (in_base and any(node.id in in_base for node in nodes)):
            self.core.require_files()

    def stored_sizes(self, nodes: Sequence[Node]) -> list[int]:
        return self.core.stored_sizes([node.id for node in nodes])

    def culprits(self, ids: Iterable[int]) -> str:
        return self.core.culprits(ids)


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
    file, facts = _core.SealedFile(source), Facts(is_sequential=streams.is_sequential(source))
    if "base" not in file.features:
        return NativeReader(_core.Reader(file), facts, OBJECT if only_lists else "")
    from .storage import storage_of_base

    core = _core.Reader(file, storage_of_base(f, base))
    name, digest, in_base = core.base()
    if not only_lists:  # a manager may delete the base while this file is open
        with contextlib.suppress(CorruptError):  # the file's own data can still be read
            core.require_files()
    facts = facts._replace(base=Base(name, digest), in_base=in_base)
    return NativeReader(core, facts, OBJECT if only_lists else "")


def read_index(folder: Folder) -> NativeReader | None:
    """The sharded checkpoint in a folder, if there is one. Its shards are not looked for yet."""
    from .storage import ShardStorage

    if (core := _core.open_directory(ShardStorage(folder))) is None:
        return None
    reader = NativeReader(core, Facts(parts=[folder.join(name) for name in core.file_names()]))
    reader.facts = reader.facts._replace(
        save_id=str(reader.nodes[core.table()].attrs.get("save_id"))
    )
    return reader


def read_directory(folder: Folder) -> Reader | None:
    """The sharded checkpoint in a folder, with all its shards, or None if there is none."""
    if reader := read_index(folder):
        reader.require()
    return reader


def open_sealed(f: streams.FileLike, *, only_lists: bool = False) -> File:
    """For a caller that accepts nothing but one sealed file."""
    return File(f, read_file(f, streams.open_source(f), only_lists=only_lists))
