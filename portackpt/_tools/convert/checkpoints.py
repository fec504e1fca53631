"""Copies an open file into a sealed checkpoint, and deals with the edits of an unsealed one."""

from __future__ import annotations

from ..._errors import EDITED_DATA, CorruptError
from ..._file import pools, streaming
from ..._file.collector import collector_paused
from ..._file.columns.rows import Cell
from ..._file.file import File
from ..._file.node import OF_THE_FILE, Node, as_stored, datasets_under
from ..._file.notes import Notes
from ..._file.writer import core_writer, passes
from ..._printable import listed
from ..._storage.progress import Progress, tracking


@collector_paused()
def write(
    file: File, top: Node, destination: str, progress: Progress, label: str, compress: bool
) -> None:
    """Another thread reads the next batch while this one writes."""
    file.require(node for node in datasets_under(file.root) if node.data is None)
    with core_writer(destination, True, compress) as writer, pools.joined(1) as pool:
        awaited = [copy.data for copy in writer.add(_copy_of(top, top is file.nodes[-1]), True)]
        with tracking(progress, label, sum(node.nbytes for node in awaited)) as advance:
            for each in passes(writer, advance):
                batches = streaming.batches(file, awaited)
                coming = pools.begin(pool, next, batches, None)
                while (batch := coming()) is not None:
                    coming = pools.begin(pool, next, batches, None)
                    writer.write([(batch.ctypes.data, batch.size)], each)


def _copy_of(top: Node, is_whole: bool) -> Node:
    """The same tree, of nodes that a writer can number. Unless inline, `data` is the original.

    A column may also hold rows of other sequences, so only a whole file keeps its columns.
    """
    copies: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        if node not in copies:
            group = as_stored(node) if is_whole else node
            if group.children is not None:
                below = {name: copy(child) for name, child in group.children.items()}
                copies[node] = Node(group.attrs, below)
            else:
                is_inline = node.data is not None and not (type(node) is Cell and node.is_dense)
                data = node.data if is_inline else node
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
            f"the data of {changed} was edited or damaged"
            if edited
            else "its tensors match their checksums"
        )
        raise CorruptError(
            "another HDF5 program has written to this file, so damage cannot be told from an "
            f"edit: {found}, and small values such as step counts cannot be checked",
            "pass accept_edits=True to convert the file as it is now",
            code=EDITED_DATA,
        )
    if edited:
        what = "changed since it was saved, by an edit or by damage, and taken as it is now"
        notes.add(what, *edited)
    return notes.lines()
