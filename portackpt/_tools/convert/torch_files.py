"""The way to the code for torch's files, which imports torch, and what such a file cannot hold."""

from __future__ import annotations

from typing import IO

from ..._engine.trust import Trust
from ..._file import paths
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import OBJECT, PLAIN
from ..._file.notes import Notes
from ..._file.streaming import PieceReader
from . import flat


def write(top: Entry, reader: PieceReader, out: IO[bytes], notes: Notes, *, is_old: bool) -> None:
    from ..._backends.torch.files import writer

    _note_losses(top, notes)
    writer.write(top, reader, out, is_old=is_old)


def _note_losses(top: Entry, notes: Notes) -> None:
    file, trust = top.file, Trust(())
    flat.note_lost_metadata(file, notes)
    for path, node in paths.walk(top.stored, top.path):
        name = node.attrs.get("class")
        if node.type == "callable":
            name = file.text(node, path)
        if node.get(OBJECT) or node.type == "rng":
            if node is top.node or not (node.type == "module" and _is_in_module(file, path)):
                notes.add("objects became their state dicts", paths.shown(path))
        elif name and trust.find(str(name), as_value=node.type == "callable") is None:
            notes.add("classes and functions of your own became plain data", paths.shown(path))
        elif node.type == "unsupported":
            notes.add("values that were never stored became None", paths.shown(path))
        for plain in file.texts(node.get(PLAIN), path):
            notes.add(flat.NOT_STATE, paths.join(path, plain))


def _is_in_module(file: File, path: str) -> bool:
    parent = Entry.top(file).find(path.rpartition("/")[0], exact=True) if path else None
    return parent is not None and parent.type == "module"
