"""Writes a model as the folder that Transformers' `from_pretrained` reads."""

from __future__ import annotations

import contextlib
import json
import os
import re
from typing import Any, NamedTuple

from ..._backends.transformers import DESCRIPTION, has_conversions, is_published
from ..._engine import registry
from ..._engine.trust import Trusted
from ..._errors import UnsupportedError
from ..._file import paths
from ..._file.derived.arrays import Array, Stored
from ..._file.entry import Entry
from ..._file.node import OBJECT, TENSOR_GROUPS
from ..._file.notes import Notes
from ..._file.streaming import PieceReader
from ..._formats.indexes import weights_in
from ..._storage import copies, output
from ..._storage.folders import folder_at
from . import flat, safetensors_files
from .hub_folders import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, replacing_model
from .safetensors_files import INDEX_EXTENSION, StoredTensor

_METADATA = {"format": "pt"}
_DTYPE = re.compile(rb'("(?:torch_)?dtype":\s*)"b?float\w+"')  # also those of inner configs


class Options(NamedTuple):
    shard_size: int
    trusted: Trusted
    config: Any
    source_files: list[str]  # which must not be replaced
    dtype: str | None  # to which the weights have been converted


class _Contents(NamedTuple):
    stem: str  # the name that its library looks for the weights under
    tensors: dict[str, StoredTensor]
    configs: dict[str, bytes]


def write(top: Entry, reader: PieceReader, folder: str, options: Options, notes: Notes) -> None:
    notes.unsaid = flat.OF_OBJECTS  # the config brings those back
    copied = _copied(top, options.dtype, notes) if options.config is None else None
    stem, tensors, configs = copied or _published(top, reader, options, folder, notes)
    with replacing_model(folder, stem, options.source_files) as staging:
        stem = os.path.join(staging, stem)
        if len(shards := safetensors_files.split(tensors, options.shard_size)) > 1:
            safetensors_files.write_shards(reader, shards, _METADATA, {}, stem + INDEX_EXTENSION)
        else:
            with output.replacing(f"{stem}.safetensors") as out:
                safetensors_files.write_tensors(reader, tensors, _METADATA, out)
                reader.check_unread()
        for name, text in configs.items():
            with output.replacing(os.path.join(staging, name)) as out:
                out.write(text)


def _copied(top: Entry, dtype: str | None, notes: Notes) -> _Contents | None:
    """All of a model's folder keeps its names and its configs, whichever library wrote it."""
    if top.path or not top.file.facts.model_folder:
        return None
    folder, found = folder_at(top.file.facts.model_folder), dict[str, bytes]()
    for name in GENERATION_CONFIG, ADAPTER_CONFIG, CONFIG:
        with contextlib.suppress(FileNotFoundError):
            found[name] = copies.contents(folder.join(name))
    if not found.keys() - {GENERATION_CONFIG}:
        return None
    if dtype and CONFIG in found:
        found[CONFIG] = _DTYPE.sub(rb'\1"%s"' % dtype.encode(), found[CONFIG])
    stem = weights_in(folder.files()).partition(".")[0].removeprefix("pytorch_")
    tensors = safetensors_files.tensors_of(top, {}, notes)
    if not stem.startswith("adapter") and ADAPTER_CONFIG in found:
        del found[ADAPTER_CONFIG]
        notes.add("the adapter that lies beside the model is left out")
    if others := sorted(name for name in folder.files() if "token" in name or "processor" in name):
        notes.add("only the model is copied, so copy these yourself", *others)
    return _Contents(stem, tensors, found)


def _published(
    top: Entry, reader: PieceReader, options: Options, folder: str, notes: Notes
) -> _Contents:
    file, whole = top.file, Entry.top(top.file)
    described = whole.link(DESCRIPTION) if top.path in ("", "model") else None
    if described and not top.path:
        top = whole.require("model", "choose the model with `subtree`").referent()
    _check(top, is_described=described is not None or options.config is not None)
    from ..._backends.hub import publishing
    from . import models

    stored = publishing.without_wrappers(safetensors_files.arrays_of(top, notes))
    state: dict[str, Array] = {key: Stored(node) for key, node in stored.items()}
    if options.config is not None:
        saved = models.saved_generation(top, described, options.trusted, notes)
        model = models.from_config(options.config, saved, state, is_published(file), folder, notes)
    elif described:
        model = models.from_description(described)
    else:
        model = models.from_object(top, options.trusted)

    def are_equal(one: str, other: str) -> bool:
        return file.have_same_values(stored[one], stored[other])

    architecture, config, generation = model.description
    if not model.is_published:
        state = publishing.published(architecture, model.config, state, are_equal)
    nodes = {k: a.node if isinstance(a, Stored) else reader.derive(a) for k, a in state.items()}
    tensors = safetensors_files.as_tensors(nodes, notes)
    floats = [node for node in stored.values() if "float" in node.dtype]
    first = next((node for node in floats if node.attrs.get("parameter")), None)
    first = first or next((node for node in floats if len(node.shape) > 1), None)
    # `transformers_weights` would send from_pretrained to another file.
    replaced = ("architectures", "dtype", "torch_dtype", "transformers_weights")
    config = {name: value for name, value in config.items() if name not in replaced}
    config |= {"architectures": model.names} if model.names else {}
    config |= {"dtype": first.dtype} if first else {}
    made = {CONFIG: config, GENERATION_CONFIG: generation}
    texts = {
        name: json.dumps(each, indent=2, sort_keys=True) for name, each in made.items() if each
    }
    return _Contents("model", tensors, {name: f"{text}\n".encode() for name, text in texts.items()})


def _check(top: Entry, *, is_described: bool) -> None:
    found = list(paths.walk(top.stored, top.path))
    if any(node.at(f"{OBJECT}/peft_config") for _, node in found):
        raise UnsupportedError(
            "the model has peft's adapters, whose keys from_pretrained would ignore",
            "save what its merge_and_unload() returns, or restore it and call its "
            "save_pretrained()",
        )
    with_config = [p for p, node in found if node.type == "module" and node.at(f"{OBJECT}/config")]
    if not is_described and top.path not in with_config:
        remedy = "pass its config, with --config FILE (config= in Python)"
        if inner := next(iter(with_config), None):
            remedy = f"pass --subtree {inner} (subtree={inner!r} in Python)"
        raise UnsupportedError(
            f"{paths.shown(top.path)} is not a Transformers model, so it has no config",
            f"{remedy}, or convert to a file whose name ends in .safetensors",
        )
    if packed := next((p for p, n in found if n.is_subclass or n.type in TENSOR_GROUPS), None):
        raise UnsupportedError(
            f"{packed} is not a dense tensor, and only its library knows how the hub stores it",
            "restore the model, and call its save_pretrained()",
        )
    for package in "transformers", "torch":
        if registry.lacking(package):
            raise registry.not_installed("writing a folder for from_pretrained", package)
    if not has_conversions():
        raise UnsupportedError(
            "writing a folder for from_pretrained needs Transformers 5, which supplies the "
            "weights' names",
            "upgrade transformers",
        )
