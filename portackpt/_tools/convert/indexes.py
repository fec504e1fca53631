"""Writes shards with a JSON index, as the Hugging Face hub stores large models."""

from __future__ import annotations

import contextlib
import errno
import json
import os

from ..._file.entry import Entry
from ..._file.notes import Notes
from ..._file.streaming import PieceReader
from ..._formats.indexes import TOTAL
from ..._storage import output
from ..checkpoint import metadata_of
from . import safetensors_files
from .safetensors_files import StoredTensor

EXTENSION = ".safetensors.index.json"
SHARD_SIZE = 5_000_000_000


def write(top: Entry, reader: PieceReader, path: str, shard_size: int, notes: Notes) -> None:
    metadata = metadata_of(top.file)
    numbers = {k: v for k, v in metadata.items() if type(k) is str and type(v) is int}
    texts = safetensors_files.as_text({k: metadata[k] for k in metadata if k not in numbers}, notes)
    tensors = safetensors_files.tensors_of(top, texts, notes)
    write_shards(reader, split(tensors, shard_size), texts, numbers, path)


def write_shards(
    reader: PieceReader,
    shards: list[dict[str, StoredTensor]],
    texts: dict[str, str],
    numbers: dict[str, int],
    path: str,
) -> None:
    """The index comes last, so there is never an index without all its shards."""
    stem = path[: -len(EXTENSION)]
    files = [f"{stem}-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    if taken := next(filter(os.path.lexists, [path, *files]), None):
        raise FileExistsError(
            errno.EEXIST,
            "shards cannot be replaced all at once; remove the old ones, or use another folder",
            taken,
        )
    homes = {k: os.path.basename(f) for f, shard in zip(files, shards, strict=True) for k in shard}
    total = sum(tensor.node.nbytes for shard in shards for tensor in shard.values())
    index = {"metadata": {**numbers, TOTAL: total}, "weight_map": homes}
    with contextlib.ExitStack() as undo:
        for file, shard in zip(files, shards, strict=True):
            with output.replacing(file) as out:
                safetensors_files.write_tensors(reader, shard, texts, out)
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
