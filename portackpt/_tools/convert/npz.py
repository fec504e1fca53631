"""Writes NumPy's .npz. Nothing is ever pickled."""

from __future__ import annotations

import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..._api.load import load_entry
from ..._file import dtypes
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import Node
from ..._file.notes import Notes
from ..._file.streaming import PieceReader
from ..._formats.npz import EXTENSION, SHORT_FLOATS, can_hold
from ..._storage import archives
from . import flat

_SCALARS = ("bool", "int", "float", "complex", "str")
_PACKED = ("list", "tuple")


def write(top: Entry, reader: PieceReader, out: IO[bytes], notes: Notes) -> None:
    entries = flat.flatten(top, notes)
    flat.note_ties(entries, notes)
    flat.note_lost_metadata(top.file, notes)
    with zipfile.ZipFile(out, "w") as archive:
        for key, node in entries.items():
            if flat.is_array(node):
                with archives.add_member(archive, key + EXTENSION) as member:
                    _write_numbers(reader, key, node, member, notes)
            elif (array := _as_array(top.file, key, node, notes)) is not None:
                with archives.add_member(archive, key + EXTENSION) as member:
                    npy.write_array(member, array, allow_pickle=False)
            else:
                notes.add("left out, as it is not an array", key)


def _write_numbers(reader: PieceReader, key: str, node: Node, out: IO[bytes], notes: Notes) -> None:
    short = dtypes.to_numpy(node.dtype) if node.dtype.startswith(SHORT_FLOATS) else None
    if short is not None:
        notes.add(f"{node.dtype} became float32 with the same values", key)
        dtype, shape = "float32", node.shape
    elif can_hold(node.dtype):
        dtype, shape = node.dtype, node.shape
    else:
        dtype, shape = flat.same_bits(key, node, (), notes)
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(out, header)
    for piece in reader.pieces([node]):
        out.write((piece if short is None else piece.view(short).astype(dtype).view(np.uint8)).data)


def _as_array(file: File, key: str, node: Node, notes: Notes) -> Any:
    if node.type not in ("numpy_other", *_SCALARS, *_PACKED):
        return None
    array = np.asarray(load_entry(Entry(file, node, key)))
    if array.dtype.hasobject:
        return None
    if node.type != "numpy_other":
        notes.add("plain values became arrays", key)
    return array
