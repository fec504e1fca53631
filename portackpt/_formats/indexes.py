"""Shards with a JSON index, and the folders in which the Hugging Face hub keeps a model."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Container
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from .._errors import CorruptError, FormatError, UnsupportedError, naming
from .._file.notes import Notes
from .._storage import streams
from .._storage.folders import folder_at
from .blobs import Part
from .described import Contents

TOTAL = "total_size"  # follows from the tensors, so it is not metadata of theirs

# Of Transformers, Diffusers and peft, in the order in which they look for them.
_WEIGHTS = [
    f"{stem}.{ending}"
    for stem in ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
    for ending in ("safetensors", "safetensors.index.json", "bin", "bin.index.json")
]


def weights_in(files: Container[str]) -> str:
    return next((name for name in _WEIGHTS if name in files), "")


def read(
    f: streams.FileLike, index: Part, read_shard: Callable[[str, str], Contents], notes: Notes
) -> Contents:
    """Tensors come in the index's order, followed by any that only a shard lists."""
    with naming(index.name) if index.name else contextlib.nullcontext():
        homes, metadata = _parse(index)
    tree: dict[str, Any] = dict.fromkeys(homes)
    versions: list[Any] = []
    metadata.pop(TOTAL, None)
    shards = {name: _shard(f, name, read_shard) for name in dict.fromkeys(homes.values())}
    for name, shard in shards.items():
        versions += filter(None, [getattr(shard.tree, "_metadata", None)])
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
                f"the index puts {key} in {name}, which lacks it",
                "get the index and the shards from one version of the model",
            )
    if versions:
        tree = OrderedDict(tree)
        vars(tree)["_metadata"] = OrderedDict(item for each in versions for item in each.items())
    return Contents(tree, metadata)


def _parse(part: Part) -> tuple[dict[str, str], dict[str, Any]]:
    try:
        index = json.load(part.stream)
    except UnicodeDecodeError as error:
        raise FormatError("the JSON is not in UTF-8", "save it in that encoding") from error
    except ValueError as error:
        raise CorruptError(
            f"the JSON is not valid, or is cut short ({error})", "correct it, or use another copy"
        ) from error
    fields: Any = index if isinstance(index, dict) else {}
    homes, metadata = fields.get("weight_map"), fields.get("metadata") or {}
    is_index = isinstance(homes, dict) and isinstance(metadata, dict)
    if not (is_index and all(isinstance(name, str) for name in homes.values())):
        raise FormatError(
            "expected an index of shards but found JSON without a weight_map of file names, "
            "perhaps a download's error message",
            f"download it again, or pass a file such as {_WEIGHTS[1]}",
        )
    # One spelling for each file, or it could be read any number of times.
    spelled = {name: str(PurePosixPath(name)) for name in set(homes.values())}
    return {key: spelled[name] for key, name in homes.items()}, metadata


def _shard(
    index: streams.FileLike, name: str, read_shard: Callable[[str, str], Contents]
) -> Contents:
    """Links are followed, since the hub's cache is made of them."""
    if not isinstance(index, (str, bytes, os.PathLike)):
        raise UnsupportedError(
            "an index of shards cannot be read from a file object, since the shards lie beside it",
            "pass the path or the URL of the index",
        )
    steps = PureWindowsPath(name)  # which knows every system's separators and roots
    # In a URL, "::" would start another one, and a server may take "%2e%2e" for "..".
    if steps.anchor or ".." in steps.parts or re.search(r"[\0:%]", name):
        raise FormatError(
            "this shard's name leads outside the index's folder",
            "put the shard beside the index, and correct the name",
            file=name,
        )
    above = streams.with_options(os.path.dirname(os.fsdecode(index)), streams.options_of(index))
    location = folder_at(above).join(name)
    try:
        if not streams.is_url(location) and not os.path.isfile(location):  # a pipe would block
            raise FileNotFoundError
        shard = read_shard(location, name)
    except FileNotFoundError:
        reason = f"{streams.name_of(index)} lists a shard that is not there; download it too"
        raise FileNotFoundError(errno.ENOENT, reason, streams.name_of(location)) from None
    if not isinstance(shard.tree, dict):
        raise FormatError("expected a state dict in this shard", "check the index", file=name)
    return shard
