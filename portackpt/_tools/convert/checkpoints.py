"""Copies an open file into a sealed checkpoint, and deals with the edits of an unsealed one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ..._errors import EDITED_DATA, CorruptError
from ..._file import pools
from ..._file.file import File
from ..._file.node import OF_THE_FILE, Node
from ..._file.notes import Notes
from ..._file.streaming import PieceReader
from ..._file.writer import Bytes, Streamed, core_writer
from ..._printable import listed
from ..._storage.progress import Progress, tracking

_SMALLEST_BATCH = 8 << 20


def write(file: File, top: Node, destination: str, progress: Progress, label: str) -> None:
    """Another thread reads the next batch while this one writes."""
    with core_writer(destination, True) as writer, ThreadPoolExecutor(1) as pool:
        awaited = writer.add(_copy_of(file, top), True)
        pieces = (piece for node in awaited for piece in node.data.pieces())
        with tracking(progress, label, sum(node.nbytes for node in awaited)) as advance:
            coming = pools.begin(pool, _next_batch, pieces)
            while batch := coming():
                coming = pools.begin(pool, _next_batch, pieces)
                writer.write([(piece.ctypes.data, piece.size) for piece in batch], advance)


def _next_batch(pieces: Iterator[Bytes]) -> list[Bytes]:
    batch, size = [], 0
    while size < _SMALLEST_BATCH and (piece := next(pieces, None)) is not None:
        batch.append(piece)
        size += piece.size
    return batch


def _copy_of(file: File, top: Node) -> Node:
    """The same tree, of nodes that a writer can number."""
    reader = PieceReader(file)
    copies: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        if node not in copies:
            if node.children is not None:
                below = {name: copy(child) for name, child in node.children.items()}
                copies[node] = Node(node.attrs, below)
            else:
                data = node.data
                if data is None:
                    data = Streamed(functools.partial(reader.pieces, node))
                copies[node] = Node(node.attrs, None, node.dtype, node.shape, node.nbytes, data)
        return copies[node]

    root = copy(top)
    root.attrs = {name: v for name, v in root.attrs.items() if name not in OF_THE_FILE}
    return root


def check_edits(file: File, accept: bool) -> list[str]:
    """Refuse a file that an HDF5 program has written to, or `accept` it and say what changed.

    Sound tensors are no proof: only the seal vouches for small values, such as a step count.
    """
    edited, notes = file.paths_of(sorted(file.facts.edited)) if file.facts.edited else [], Notes()
    if file.facts.lost_seal and not accept:
        changed = listed(edited, 20)
        found = (
            f"the data of {changed} was edited or damaged" if edited else "its tensors are sound"
        )
        raise CorruptError(
            f"an HDF5 program has written to it, so damage looks like an edit: {found}, and its "
            "small values cannot be checked",
            "pass accept_edits=True to take it as it is now",
            code=EDITED_DATA,
        )
    if edited:
        what = "changed since it was saved, by an edit or by damage, and taken as it is now"
        notes.add(what, *edited)
    return notes.lines()
