"""Copies the data of a tree of nodes into one buffer, so that the originals may change."""

from __future__ import annotations

import itertools

import numpy as np

from .. import _core
from .node import Node, datasets_under
from .share import LocalPart
from .writer import Bytes, InMemory, Staged, padded, stager_of


def take_snapshot(root: Node, idle: list[Bytes]) -> Bytes:
    """Point every node at a copy of its data, and return the buffer.

    `idle` may hold an earlier buffer, which is taken out, and used again or freed before a new one.
    """
    # Inline bytes and views of bytes cannot change.
    held = (n.data.node if type(n.data) is LocalPart else n for n in datasets_under(root))
    nodes = [n for n in held if n.nbytes and not isinstance(n.data, (bytes, memoryview))]
    *offsets, size = itertools.accumulate(map(padded, [node.nbytes for node in nodes]), initial=0)
    if idle and not size <= len(idle[0]) <= 2 * size:
        idle.clear()
    if stager := stager_of(nodes):
        buffer = stager.buffer([n.data.owner for n in nodes if type(n.data) is Staged], size, idle)
    else:
        buffer = idle.pop() if idle else np.empty(size, np.uint8)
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
