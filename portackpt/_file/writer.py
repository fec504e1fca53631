"""Writes a tree of nodes, and gives the core the bytes of each dataset from wherever they are.

A dataset's `data` is bytes if it is inline; otherwise a memoryview or one of the classes here.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .. import _core
from .._errors import UnsupportedError
from .._storage import bases, streams
from .._storage.folders import places_of
from .._storage.progress import Advance, Progress, tracking
from .node import Node

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


class InMemory:
    """Data that lies in C order at an address. `memory` keeps that valid if `owner` may not."""

    __slots__ = ("address", "memory", "owner")

    def __init__(self, address: int, owner: Any, memory: Any = None) -> None:
        self.address, self.owner, self.memory = address, owner, memory


class Streamed(NamedTuple):
    """Data that comes as buffers which hold its bytes in order."""

    pieces: Callable[[], Iterator[Any]]


class Staged(NamedTuple):
    """An array that its own library has to copy out, such as one on a GPU."""

    owner: Any
    stager: Stager


class Stager(Protocol):
    def write(self, writer: _core.Writer, nodes: Sequence[Node], advance: Advance) -> None:
        """Write nodes that are staged or in memory."""

    def pin(self, buffer: Bytes, arrays: Sequence[Any]) -> None:
        """Make the buffer one that the arrays are quickly copied to, for as long as it lives."""

    def copy(self, pairs: Sequence[tuple[Bytes, Any]]) -> None:
        """Copy each array into its room, in C order."""


def padded(size: int) -> int:
    """The room that this many bytes take in a buffer, where each piece starts aligned."""
    return -(-size // 64) * 64


def stager_of(nodes: Sequence[Node]) -> Stager | None:
    return next((node.data.stager for node in nodes if type(node.data) is Staged), None)


def write_data(writer: _core.Writer, nodes: Sequence[Node], advance: Advance) -> None:
    """Write the data of `nodes`, which the writer awaits in this order."""
    if {type(node.data) for node in nodes} == {InMemory}:
        writer.write([(node.data.address, node.nbytes) for node in nodes], advance)
        return
    for node in nodes:
        if type(node.data) is memoryview:
            node.data = InMemory(np.frombuffer(node.data, np.uint8).ctypes.data, node.data)
    for is_streamed, group in itertools.groupby(nodes, lambda node: type(node.data) is Streamed):
        run = list(group)
        if is_streamed:
            for piece in (piece for node in run for piece in node.data.pieces()):
                array = np.frombuffer(piece, np.uint8)
                writer.write([(array.ctypes.data, array.nbytes)], advance)
        elif stager := stager_of(run):
            stager.write(writer, run, advance)
        else:
            writer.write([(node.data.address, node.nbytes) for node in run], advance)


@contextlib.contextmanager
def core_writer(f: streams.FileLike, fsync: bool, compress: bool = False) -> Iterator[_core.Writer]:
    """Commits if the block ends well."""
    with bases.replacement(places_of(f)) as spare_bases, streams.open_sink(f, fsync) as sink:
        writer = _core.Writer(sink, fsync, _core.BLOCK_SIZE, bool(compress))
        try:
            yield writer
            spare_bases()
            writer.commit()
        finally:
            writer.close()


def passes(writer: _core.Writer, advance: Advance) -> Iterator[Advance]:
    """One item for each time that the writer needs all the data of a tree that has its root.

    A file starts with its size. Where the writer cannot go back, it compresses once to learn that.
    """
    if writer.begin_rehearsal():
        yield None
        writer.end_rehearsal()
    yield advance


def write_tree(
    root: Node,
    f: streams.FileLike,
    fsync: bool,
    progress: Progress,
    before_commit: Callable[[], object] | None = None,
    *,
    compress: bool = False,
) -> None:
    name = streams.name_of(f)
    with core_writer(f, fsync, compress) as writer:
        awaited = writer.add(root, True)
        total = sum(node.nbytes for node in awaited) if progress else 0
        with tracking(progress, f"Saving {name}", total) as advance:
            for each in passes(writer, advance):
                write_data(writer, awaited, each)
        if before_commit:
            before_commit()


def check_suffix(name: str) -> None:
    """Allows .pt and .ckpt, which scripts and frameworks keep whatever writes them."""
    if name.lower().endswith((".safetensors", ".npz")):
        raise UnsupportedError(
            "portackpt saves HDF5, so a program that goes by this file's extension could not open "
            "it",
            "save to a name that ends in .h5, and make the other format from that with "
            "`portackpt convert`",
            file=name,
        )
