"""Copies the data of a tree of nodes into one buffer, so that the originals may change."""

from __future__ import annotations

import itertools
import mmap
import sys

import numpy as np

from .. import _core
from .._storage.buffers import IdleBuffers
from .node import Node, datasets_under
from .share import LocalPart
from .writer import Bytes, InMemory, Staged, padded, stager_of

_WIPE_ON_FORK = 18  # Linux's MADV_WIPEONFORK, which `mmap` has no name for


def _allocate(size: int) -> Bytes:
    """Memory that a fork does not copy, as it would private pages that are pinned.

    The child gets blank pages in its place. With MADV_DONTFORK it would get a hole, and freeing the
    buffer there would unmap whatever had come to lie in that hole.
    """
    if sys.platform != "linux" or not size:
        return np.empty(size, np.uint8)
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        try:
            memory.madvise(_WIPE_ON_FORK)
        except OSError:  # shared pages are not copied either, but are seldom huge ones
            memory.close()
            memory = mmap.mmap(-1, size, mmap.MAP_SHARED)
    except OSError as error:
        raise MemoryError(
            f"there is not enough memory to copy {size:,} bytes for a background save"
        ) from error
    buffer = np.frombuffer(memory, np.uint8)
    _core.prefer_huge_pages([(buffer.ctypes.data, size)])
    return buffer


def take_snapshot(root: Node, idle: IdleBuffers) -> Bytes:
    """Point every node at a copy of its data, and return the buffer, which may be an idle one."""
    # Inline bytes and views of bytes cannot change.
    held = (n.data.node if type(n.data) is LocalPart else n for n in datasets_under(root))
    nodes = [n for n in held if n.nbytes and not isinstance(n.data, (bytes, memoryview))]
    *offsets, size = itertools.accumulate(map(padded, [node.nbytes for node in nodes]), initial=0)
    buffer: Bytes | None = idle.take(size)
    if buffer is None:
        buffer = _allocate(size)
    if stager := stager_of(nodes):
        stager.pin(buffer, [node.data.owner for node in nodes if type(node.data) is Staged])
    base, copies, staged = buffer.ctypes.data, [], []
    for node, offset in zip(nodes, offsets, strict=True):
        source = node.data
        if type(source) is InMemory:
            copies.append((base + offset, source.address, node.nbytes))
        elif type(source) is Staged:
            staged.append((buffer[offset : offset + node.nbytes], source.owner))
        else:
            at = offset
            for piece in (np.frombuffer(each, np.uint8) for each in source.pieces()):
                buffer[at : at + len(piece)] = piece
                at += len(piece)
    _core.copy(copies)
    if stager:
        stager.copy(staged)
    for node, offset in zip(nodes, offsets, strict=True):
        node.data = InMemory(base + offset, buffer)
    return buffer
