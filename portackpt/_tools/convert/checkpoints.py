"""A checkpoint as the source: sealed, edited, foreign or sharded."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import OF_THE_FILE, Node, datasets_under
from ..._file.writer import Streamed
from .notes import Notes
from .sealing import PIECE_SIZE


class Original:
    """Hands out verified bytes, and knows which datasets nobody has asked for.

    `top` is what is to be exported.
    """

    def __init__(self, file: File, subtree: str) -> None:
        self.file = file
        self.top = (
            Entry.top(file).require(subtree, "`portackpt inspect` lists what there is").referent()
        )
        self._unread = {node: None for node in datasets_under(file.root) if node.data is None}
        self.nbytes = sum(node.nbytes for node in self._unread)

    def pieces(self, node: Node) -> Iterator[np.ndarray[Any, Any]]:
        self._unread.pop(node, None)
        for start in range(0, node.nbytes, PIECE_SIZE):
            piece = np.empty(min(PIECE_SIZE, node.nbytes - start), np.uint8)
            self.file.read_into([(node.id, start, piece.size, piece.ctypes.data)])
            yield piece

    def check_unread(self) -> None:
        """A damaged source is an error, even where the target has no room for the damaged part."""
        self.file.check(self._unread)

    def copy(self) -> Node:
        """The same tree, of nodes that a writer can number."""
        copies: dict[Node, Node] = {}

        def copy(node: Node) -> Node:
            if node not in copies:
                if node.children is not None:
                    below = {name: copy(child) for name, child in node.children.items()}
                    copies[node] = Node(node.attrs, below)
                else:
                    data = node.data
                    if data is None:
                        data = Streamed(functools.partial(self.pieces, node))
                    copies[node] = Node(node.attrs, None, node.dtype, node.shape, node.nbytes, data)
            return copies[node]

        root = copy(self.file.root)
        root.attrs = {name: v for name, v in root.attrs.items() if name not in OF_THE_FILE}
        return root


def accept_edits(file: File, notes: Notes) -> None:
    """In a file that an HDF5 program has written to, a stale checksum is most likely an edit."""
    if file.edited:
        file.verifies = False
        what = "changed since it was saved, by an edit or by damage, and taken as it is now"
        notes.add(what, *file.paths_of(sorted(file.edited)))


def note_foreign_losses(file: File, notes: Notes) -> None:
    if file.is_foreign and "torch_version" not in file.root.attrs:
        notes.add("HDF5 attributes that another program set, if any, are not kept")
    if file.dropped:
        notes.add("not kept, as a checkpoint cannot hold its kind", *file.dropped)
