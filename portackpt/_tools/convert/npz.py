"""NumPy's .npz, in and out. Nothing is ever pickled or unpickled."""

from __future__ import annotations

import functools
import math
import tokenize
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..._core import DTYPES
from ..._errors import CorruptError, UnsupportedError
from ..._file import dtypes
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import Node
from ..._file.notes import Notes
from ..._file.streaming import PieceReader, read_pieces
from ..._storage import archives
from . import flat
from .contents import Contents, streamed_tensor

EXTENSION = ".npy"

_SHORT_FLOATS = ("bfloat", "float8")
_OWN_DTYPES = [
    name for name in DTYPES if not name.startswith(_SHORT_FLOATS) and dtypes.to_numpy(name)
]
_SCALARS = ("bool", "int", "float", "complex", "str")
_PACKED = ("list", "tuple")


def read(archive: zipfile.ZipFile) -> Contents:
    """Numbers become tensors. Other arrays, such as those of text, stay arrays."""
    tree = {}
    for member in archive.infolist():
        key = member.filename.removesuffix(EXTENSION)
        if key in tree:
            raise CorruptError(f"{key} is in the archive twice; use another copy")
        try:
            with archives.reading(), archive.open(member) as file:
                tree[key] = _entry(archive, member, file)
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
            raise CorruptError(f"{key} is not a valid array ({error}); use another copy") from error
    return Contents(tree, {})


def _entry(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: IO[bytes]) -> Any:
    # The third version is the second in UTF-8, which matters only to the names of fields.
    is_first = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise UnsupportedError(
            f"{member.filename} holds pickled objects, which could run code; if you trust the "
            "file, read it with numpy.load(f, allow_pickle=True) and pass what you need to "
            "portackpt.save"
        )
    start, nbytes = file.tell(), math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or start + nbytes != member.file_size:
        raise ValueError("its size does not fit its shape")
    is_numeric = dtype.name in _OWN_DTYPES
    if is_numeric and nbytes and not is_fortran:
        pieces = functools.partial(_pieces, archive, member, start, dtype)
        return streamed_tensor(dtype.name, shape, nbytes, pieces)
    file.seek(0)
    array = npy.read_array(file, allow_pickle=False)
    return _tensor(array.astype(dtype.name, copy=False)) if is_numeric else array


def _tensor(array: np.ndarray[Any, Any]) -> Node:
    """For an array that is empty or in Fortran order, whose strides the tensor keeps."""
    node = streamed_tensor(
        array.dtype.name, array.shape, array.nbytes, lambda: iter([array.tobytes()])
    )
    strides = tuple(stride // array.itemsize for stride in array.strides)
    if array.size and strides != tuple(math.prod(array.shape[i + 1 :]) for i in range(array.ndim)):
        node.attrs = {**node.attrs, "strides": strides}
    return node


def _pieces(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, start: int, dtype: np.dtype[Any]
) -> Iterator[Any]:
    with archives.reading(), archive.open(member) as file:
        file.read(start)  # seeking would switch off the member's CRC
        for piece in read_pieces(file, member.file_size - start):
            yield piece if dtype.isnative else np.frombuffer(piece, dtype).byteswap()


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
    short = dtypes.to_numpy(node.dtype) if node.dtype.startswith(_SHORT_FLOATS) else None
    if short is not None:
        notes.add(f"{node.dtype} became float32 with the same values", key)
        dtype, shape = "float32", node.shape
    else:
        dtype, shape = flat.same_bits(key, node, _OWN_DTYPES, notes)
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(out, header)
    for piece in reader.pieces(node):
        out.write((piece if short is None else piece.view(short).astype(dtype).view(np.uint8)).data)


def _as_array(file: File, key: str, node: Node, notes: Notes) -> Any:
    if node.type not in ("numpy_other", *_SCALARS, *_PACKED):
        return None
    array = np.asarray(flat.value_of(file, node, key))
    if array.dtype.hasobject:
        return None
    if node.type != "numpy_other":
        notes.add("plain values became arrays", key)
    return array
