"""One safetensors file, in and out. The library validates; it cannot write a piece at a time."""

from __future__ import annotations

import functools
import itertools
import json
import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from ..._errors import CorruptError, LimitError, UnsupportedError
from ..._file import dtypes
from ..._file.entry import Entry
from ..._file.node import Node
from ..._file.notes import Notes
from ..._file.streaming import PieceReader, read_pieces
from . import flat
from .contents import Contents, streamed_tensor

_LENGTH = struct.Struct("<Q")
_LARGEST_HEADER = 100_000_000
_METADATA = "__metadata__"
_PAIRS = "float4_e2m1fn_x2"  # safetensors counts these numbers, and torch their pairs
_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    _PAIRS: "F4",
}
_DTYPES = {code: name for name, code in _CODES.items()}


def read(path: str) -> Contents:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise CorruptError(
            f"the safetensors file is damaged or cut short ({error}); finish the copy or download, "
            "or upgrade safetensors if the file is newer than it"
        ) from error
    with open(path, "rb") as file:
        header = json.loads(file.read(*_LENGTH.unpack(file.read(_LENGTH.size))))
        start = file.tell()
    metadata = header.pop(_METADATA, None) or {}
    tree = {key: _node(path, start, key, entry) for key, entry in header.items()}
    dropped = {key: tree[kept] for key, kept in _ties(metadata).items() if kept in tree}
    return Contents({**tree, **{k: n for k, n in dropped.items() if k not in tree}}, metadata)


def _ties(metadata: dict[str, str]) -> dict[str, str]:
    """`save_model` drops all names of a tied tensor but one, and lists them in the metadata."""
    return {dropped: kept for dropped, kept in metadata.items() if "." in dropped}


def _node(path: str, start: int, key: str, entry: dict[str, Any]) -> Node:
    dtype, shape = _DTYPES.get(entry["dtype"]), tuple(entry["shape"])
    if dtype is None or (dtype == _PAIRS and (not shape or shape[-1] % 2)):
        raise UnsupportedError(
            f"{key} is {dtypes.describe(entry['dtype'], shape)}, which torch cannot hold; save it "
            "in another dtype"
        )
    if dtype == _PAIRS:
        shape = (*shape[:-1], shape[-1] // 2)
    begin, end = entry["data_offsets"]
    pieces = functools.partial(_pieces, path, start + begin, end - begin)
    return streamed_tensor(dtype, shape, end - begin, pieces)


def _pieces(path: str, start: int, size: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(start)
        yield from read_pieces(file, size)


class StoredTensor(NamedTuple):
    """A dataset, with the dtype and shape that the header gives it."""

    node: Node
    code: str
    shape: tuple[int, ...]


def tensors_of(top: Entry, metadata: dict[str, str], notes: Notes) -> dict[str, StoredTensor]:
    nodes = flat.flatten(top, notes)
    if _METADATA in nodes:
        raise UnsupportedError(
            f"safetensors reserves the name {_METADATA}; rename that entry, or convert to .pt"
        )
    for dropped, kept in _ties(metadata).items():
        if dropped != kept and kept in nodes and nodes.get(dropped) is nodes[kept]:
            del nodes[dropped]
    tensors = {}
    for key, node in nodes.items():
        if not flat.is_array(node):
            notes.add("left out, as it is not a tensor", key)
            continue
        if node.type != "tensor":
            notes.add("NumPy values became tensors", key)
        dtype, shape = flat.same_bits(key, node, _CODES, notes)
        if dtype == _PAIRS:
            shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
        tensors[key] = StoredTensor(node, _CODES[dtype], shape)
    flat.note_ties({key: tensor.node for key, tensor in tensors.items()}, notes)
    return tensors


def as_text(metadata: dict[Any, Any], notes: Notes) -> dict[str, str]:
    texts = {"format": "pt"} if "format" not in metadata else {}  # Transformers looks for it
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            notes.add("metadata became text", str(key))
        if not isinstance(value, str):
            try:
                value = json.dumps(value, default=str)
            except (TypeError, ValueError):  # keys that JSON lacks, or a cycle
                value = str(value)
        texts[str(key)] = value
    return texts


def write(top: Entry, reader: PieceReader, out: IO[bytes], notes: Notes) -> None:
    metadata = as_text(flat.metadata_of(top.file), notes)
    write_tensors(reader, tensors_of(top, metadata, notes), metadata, out)


def write_tensors(
    reader: PieceReader, tensors: dict[str, StoredTensor], metadata: dict[str, str], out: IO[bytes]
) -> None:
    """The header keeps the order. So does the data, unless that would misalign a tensor."""
    order = list(tensors)
    widths = {key: dtypes.item_size(_DTYPES[tensor.code]) for key, tensor in tensors.items()}
    starts = _starts(tensors, order)
    if any(starts[key] % widths[key] for key in order):
        order.sort(key=widths.__getitem__, reverse=True)
        starts = _starts(tensors, order)
    header: dict[str, Any] = {_METADATA: metadata}
    for key, (node, code, shape) in tensors.items():
        offsets = starts[key], starts[key] + node.nbytes
        header[key] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise LimitError(
            f"the names and metadata take {len(text):,} bytes, where safetensors allows "
            f"{_LARGEST_HEADER:,}; write shards, or convert to .pt"
        )
    out.write(_LENGTH.pack(len(text)) + text)
    for key in order:
        for piece in reader.pieces(tensors[key].node):
            out.write(piece.data)


def _starts(tensors: dict[str, StoredTensor], order: list[str]) -> dict[str, int]:
    sizes = (tensors[key].node.nbytes for key in order)
    return dict(zip(order, itertools.accumulate(sizes, initial=0), strict=False))
