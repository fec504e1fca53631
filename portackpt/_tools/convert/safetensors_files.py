"""Writes safetensors a piece at a time, which its own library cannot: one file, or shards with a
JSON index, as the Hugging Face hub stores large models.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from ..._api.no_match import WRAPPED_BY_NUMPY
from ..._errors import LimitError, UnsupportedError
from ..._file import dtypes, pools
from ..._file.entry import Entry
from ..._file.node import Node
from ..._file.notes import Notes
from ..._file.streaming import PieceReader
from ..._formats.indexes import TOTAL
from ..._formats.safetensors_files import (
    CODES,
    DTYPES,
    LARGEST_HEADER,
    LENGTH,
    METADATA,
    PAIRS,
    ties,
)
from ..._printable import listed
from ..._storage import output
from ..checkpoint import metadata_of
from . import flat

INDEX_EXTENSION = ".safetensors.index.json"
SHARD_SIZE = 5_000_000_000


class StoredTensor(NamedTuple):
    """A dataset, with the dtype and shape that the header gives it."""

    node: Node
    code: str
    shape: tuple[int, ...]


def tensors_of(top: Entry, metadata: dict[str, str], notes: Notes) -> dict[str, StoredTensor]:
    nodes = arrays_of(top, notes)
    for dropped, kept in ties(metadata).items():
        if dropped != kept and kept in nodes and nodes.get(dropped) is nodes[kept]:
            del nodes[dropped]
    return as_tensors(nodes, notes)


def arrays_of(top: Entry, notes: Notes) -> dict[str, Node]:
    nodes = flat.flatten(top, notes)
    if METADATA in nodes:
        raise UnsupportedError(
            f"safetensors reserves the name {METADATA}", "rename that entry, or convert to .pt"
        )
    others = [key for key, node in nodes.items() if not flat.is_array(node)]
    if others and len(others) == len(nodes):
        is_wrapped = any(node.type == "numpy_other" for node in nodes.values())
        raise UnsupportedError(
            f"safetensors holds only tensors, but this has only other values ({listed(others, 3)})",
            WRAPPED_BY_NUMPY if is_wrapped else "convert to .h5 or .pt",
        )
    for key in others:
        notes.add("left out, as it is not a tensor", key)
        del nodes[key]
    return nodes


def as_tensors(nodes: dict[str, Node], notes: Notes) -> dict[str, StoredTensor]:
    tensors = {}
    for key, node in nodes.items():
        if node.type != "tensor":
            notes.add("NumPy values became tensors", key)
        dtype, shape = flat.same_bits(key, node, CODES, notes)
        if dtype == PAIRS:
            shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
        tensors[key] = StoredTensor(node, CODES[dtype], shape)
    flat.note_ties(nodes, notes)
    return tensors


def _as_text(metadata: dict[Any, Any], notes: Notes) -> dict[str, str]:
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
    metadata = _as_text(metadata_of(top.file), notes)
    write_tensors(reader, tensors_of(top, metadata, notes), metadata, out)


def write_tensors(
    reader: PieceReader, tensors: dict[str, StoredTensor], metadata: dict[str, str], out: IO[bytes]
) -> None:
    """The header keeps the order. So does the data, unless that would misalign a tensor."""
    order = list(tensors)
    widths = {key: dtypes.item_size(DTYPES[tensor.code]) for key, tensor in tensors.items()}
    starts = _starts(tensors, order)
    if any(starts[key] % widths[key] for key in order):
        order.sort(key=widths.__getitem__, reverse=True)
        starts = _starts(tensors, order)
    header: dict[str, Any] = {METADATA: metadata}
    for key, (node, code, shape) in tensors.items():
        offsets = starts[key], starts[key] + node.nbytes
        header[key] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
    text += b" " * (-len(text) % 8)
    if len(text) > LARGEST_HEADER:
        raise LimitError(
            f"the names and metadata take {len(text):,} bytes, where safetensors allows "
            f"{LARGEST_HEADER:,}",
            "write shards, or convert to .pt",
        )
    out.write(LENGTH.pack(len(text)) + text)
    with pools.joined(1) as pool:  # it writes one piece while the next is read
        written: Callable[[], int] = int
        for piece in reader.pieces([tensors[key].node for key in order]):
            written()
            written = pools.begin(pool, out.write, piece.data)
        written()


def _starts(tensors: dict[str, StoredTensor], order: list[str]) -> dict[str, int]:
    sizes = (tensors[key].node.nbytes for key in order)
    return dict(zip(order, itertools.accumulate(sizes, initial=0), strict=False))


def write_index(top: Entry, reader: PieceReader, path: str, shard_size: int, notes: Notes) -> None:
    metadata = metadata_of(top.file)
    numbers = {k: v for k, v in metadata.items() if type(k) is str and type(v) is int}
    texts = _as_text({k: metadata[k] for k in metadata if k not in numbers}, notes)
    tensors = tensors_of(top, texts, notes)
    write_shards(reader, split(tensors, shard_size), texts, numbers, path)


def write_shards(
    reader: PieceReader,
    shards: list[dict[str, StoredTensor]],
    texts: dict[str, str],
    numbers: dict[str, int],
    path: str,
) -> None:
    """The index comes last, so there is never an index without all its shards."""
    stem = path[: -len(INDEX_EXTENSION)]
    files = [f"{stem}-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    if taken := next(filter(os.path.lexists, [path, *files]), None):
        raise FileExistsError(
            errno.EEXIST,
            "existing shards are not overwritten, since that cannot be done atomically; remove "
            "the old ones, or use another folder",
            taken,
        )
    homes = {k: os.path.basename(f) for f, shard in zip(files, shards, strict=True) for k in shard}
    total = sum(tensor.node.nbytes for shard in shards for tensor in shard.values())
    index = {"metadata": {**numbers, TOTAL: total}, "weight_map": homes}
    with contextlib.ExitStack() as undo:
        for file, shard in zip(files, shards, strict=True):
            with output.replacing(file) as out:
                write_tensors(reader, shard, texts, out)
            undo.callback(os.remove, file)
        reader.check_unread()
        with output.replacing(path) as out:
            out.write(json.dumps(index, indent=2).encode() + b"\n")
        undo.pop_all()


def split(tensors: dict[str, StoredTensor], shard_size: int) -> list[dict[str, StoredTensor]]:
    """In order. A tensor larger than a shard gets one to itself."""
    shards: list[dict[str, StoredTensor]] = [{}]
    used = 0
    for key, tensor in tensors.items():
        if shards[-1] and used + tensor.node.nbytes > shard_size:
            shards.append({})
            used = 0
        shards[-1][key] = tensor
        used += tensor.node.nbytes
    return shards
