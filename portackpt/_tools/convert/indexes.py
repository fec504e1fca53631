"""Shards with a JSON index, as the Hugging Face hub stores large models."""

from __future__ import annotations

import contextlib
import errno
import json
import os
from collections import OrderedDict
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

from ..._errors import CorruptError, FormatError, naming
from ..._file.entry import Entry
from ..._file.notes import Notes
from ..._file.streaming import PieceReader
from ..._storage import output
from . import flat, safetensors_files
from .contents import Contents
from .safetensors_files import StoredTensor

EXTENSION = ".safetensors.index.json"
SHARD_SIZE = 5_000_000_000

_TOTAL = "total_size"  # follows from the tensors, so it is not metadata of theirs


def read(path: str, read_shard: Callable[[str], Contents], notes: Notes) -> Contents:
    """Tensors come in the index's order, followed by any that only a shard lists."""
    homes, metadata = _parse(path)
    tree: dict[str, Any] = dict.fromkeys(homes)
    versions: OrderedDict[str, Any] = OrderedDict()
    metadata.pop(_TOTAL, None)
    shards = {}
    for name in dict.fromkeys(homes.values()):
        with naming(name):
            shard = shards[name] = read_shard(_shard_path(path, name))
            if not isinstance(shard.tree, dict):
                raise FormatError("expected a state dict in this shard; check the index")
        versions.update(getattr(shard.tree, "_metadata", {}))
        for key, value in shard.tree.items():
            if homes.get(key) == name or key not in tree:
                tree[key] = value
            else:
                notes.add("left out, as another shard has the same name", f"{key} in {name}")
        for key, value in shard.metadata.items():
            if metadata.setdefault(key, value) != value:
                notes.add("metadata differs between shards, and the first is kept", key)
    for key, name in homes.items():
        if key not in shards[name].tree:
            raise CorruptError(
                f"the index puts {key} in {name}, which lacks it; get the index and the shards "
                "from one version of the model"
            )
    if versions:
        tree = OrderedDict(tree)
        vars(tree)["_metadata"] = versions
    return Contents(tree, metadata)


def _parse(path: str) -> tuple[dict[str, str], dict[str, Any]]:
    try:
        with open(path, "rb") as file:
            index = json.load(file)
    except ValueError as error:
        raise CorruptError(
            f"the JSON is damaged or cut short ({error}); use another copy"
        ) from error
    homes, metadata = index.get("weight_map"), index.get("metadata") or {}
    is_index = isinstance(homes, dict) and isinstance(metadata, dict)
    if not (is_index and all(isinstance(name, str) for name in homes.values())):
        raise FormatError(
            "expected an index of shards but found JSON without a weight_map of file names, "
            "perhaps a download's error message; download it again, or name a file such as "
            f"model{EXTENSION}"
        )
    return homes, metadata


def _shard_path(index: str, name: str) -> str:
    """Links are followed, since the hub's cache is made of them."""
    steps = PureWindowsPath(name)  # which knows every system's separators and roots
    if steps.anchor or ".." in steps.parts or "\0" in name:
        raise FormatError(
            "this shard's name leads outside the index's folder; put the shard beside the index, "
            "and correct the name"
        )
    path = os.path.join(os.path.dirname(index), name)
    if not os.path.isfile(path):
        raise FileNotFoundError(
            errno.ENOENT, f"{index} lists a shard that is not there; download it too", path
        )
    return path


def write(top: Entry, reader: PieceReader, path: str, shard_size: int, notes: Notes) -> None:
    """The index comes last, so there is never an index without all its shards."""
    metadata = flat.metadata_of(top.file)
    numbers = {k: v for k, v in metadata.items() if type(k) is str and type(v) is int}
    texts = safetensors_files.as_text({k: metadata[k] for k in metadata if k not in numbers}, notes)
    tensors = safetensors_files.tensors_of(top, texts, notes)
    shards = _split(tensors, shard_size)
    stem = path[: -len(EXTENSION)]
    files = [f"{stem}-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    if taken := next(filter(os.path.lexists, [path, *files]), None):
        raise FileExistsError(
            errno.EEXIST,
            "shards cannot be replaced all at once; remove the old ones, or use another folder",
            taken,
        )
    homes = {k: os.path.basename(f) for f, shard in zip(files, shards, strict=True) for k in shard}
    total = sum(tensor.node.nbytes for tensor in tensors.values())
    index = {"metadata": {**numbers, _TOTAL: total}, "weight_map": homes}
    with contextlib.ExitStack() as undo:
        for file, shard in zip(files, shards, strict=True):
            with output.replacing(file) as out:
                safetensors_files.write_tensors(reader, shard, texts, out)
            undo.callback(os.remove, file)
        reader.check_unread()
        with output.replacing(path) as out:
            out.write(json.dumps(index, indent=2).encode() + b"\n")
        undo.pop_all()


def _split(tensors: dict[str, StoredTensor], shard_size: int) -> list[dict[str, StoredTensor]]:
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
