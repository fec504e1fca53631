"""Writes a model as the folder that Transformers' `from_pretrained` reads."""

from __future__ import annotations

import contextlib
import errno
import os
from typing import Any

from ..._api.load import load_entry
from ..._engine import registry
from ..._engine.trust import Trusted, as_list
from ..._errors import UnsupportedError
from ..._file import paths
from ..._file.entry import Entry
from ..._file.node import OBJECT
from ..._file.notes import Notes
from ..._file.streaming import PieceReader
from ..._formats.indexes import weights_in
from ..._storage import copies, output
from ..._storage.folders import folder_at
from . import flat, safetensors_files
from .safetensors_files import INDEX_EXTENSION, StoredTensor

_CONFIG, _GENERATION = "config", "generation_config"
_ADAPTER_CONFIG = "adapter_config.json"
_METADATA = {"format": "pt"}


def write(
    top: Entry, reader: PieceReader, folder: str, shard_size: int, notes: Notes, trusted: Trusted
) -> None:
    """The configs come last, so that they mark a whole folder."""
    notes.unsaid = flat.OF_OBJECTS  # the config brings those back
    tensors = safetensors_files.tensors_of(top, _ties(top), notes)
    stem, configs = _copied(top, notes) or ("model", _configs(top, tensors, trusted))
    there = os.listdir(folder) if os.path.isdir(folder) else []
    if taken := weights_in(there) or next((name for name in configs if name in there), ""):
        raise FileExistsError(
            errno.EEXIST,
            "a model's files cannot be replaced all at once; remove them, or use another folder",
            os.path.join(folder, taken),
        )
    os.makedirs(folder, exist_ok=True)
    stem = os.path.join(folder, stem)
    if len(shards := safetensors_files.split(tensors, shard_size)) > 1:
        safetensors_files.write_shards(reader, shards, _METADATA, {}, stem + INDEX_EXTENSION)
    else:
        with output.replacing(f"{stem}.safetensors") as out:
            safetensors_files.write_tensors(reader, tensors, _METADATA, out)
            reader.check_unread()
    for name, text in configs.items():
        with output.replacing(os.path.join(folder, name)) as out:
            out.write(text)


def _copied(top: Entry, notes: Notes) -> tuple[str, dict[str, bytes]] | None:
    """If `top` is all of a model's folder: its library's name for the weights, and its configs."""
    if top.path or not top.file.facts.model_folder:
        return None
    folder, found = folder_at(top.file.facts.model_folder), dict[str, bytes]()
    for name in f"{_GENERATION}.json", _ADAPTER_CONFIG, f"{_CONFIG}.json":
        with contextlib.suppress(FileNotFoundError):
            found[name] = copies.contents(folder.join(name))
    if not found.keys() - {f"{_GENERATION}.json"}:
        return None
    stem = weights_in(folder.files()).partition(".")[0].removeprefix("pytorch_")
    if not stem.startswith("adapter") and _ADAPTER_CONFIG in found:
        del found[_ADAPTER_CONFIG]
        notes.add("the adapter that lies beside the model is left out")
    return stem, found


def _attribute(model: Entry, name: str) -> Entry | None:
    return model.find(f"{OBJECT}/{name}", exact=True) if model.type == "module" else None


def _configs(top: Entry, tensors: dict[str, StoredTensor], trusted: Trusted) -> dict[str, bytes]:
    def load(name: str) -> Any:
        entry = _attribute(top, name)
        return entry and load_entry(entry, "cpu", ["transformers", *as_list(trusted)], rebuild=True)

    if any(node.at(f"{OBJECT}/peft_config") for _, node in paths.walk(top.stored)):
        raise UnsupportedError(
            "the model has peft's adapters, whose keys from_pretrained would pass over",
            "save what its merge_and_unload() returns, or restore it and call its "
            "save_pretrained()",
        )
    if _attribute(top, _CONFIG) and registry.lacking("transformers"):
        raise registry.not_installed("writing a model's config", "transformers")
    config = load(_CONFIG)
    if not hasattr(config, "to_json_string"):
        found = (
            p for p, node in paths.walk(top.stored, top.path) if node.at(f"{OBJECT}/{_CONFIG}")
        )
        inner = next((path for path in found if path != top.path), None)
        remedy = "give portackpt.save the model, not its state dict, or name a whole hub folder"
        remedy = f"pass --subtree {inner} (subtree={inner!r} in Python)" if inner else remedy
        raise UnsupportedError(
            f"{paths.shown(top.path)} is not a Transformers model, so it has no config",
            f"{remedy}, or convert to a file whose name ends in .safetensors",
        )
    config.architectures = [str(top.class_name).rpartition(".")[2]]
    floats = (each.node for each in tensors.values() if "float" in each.node.dtype)
    config.dtype = next((node.dtype for node in floats if node.attrs.get("parameter")), None)
    made = {_GENERATION: load(_GENERATION), _CONFIG: config}
    return {f"{name}.json": each.to_json_string().encode() for name, each in made.items() if each}


def _ties(model: Entry) -> dict[str, str]:
    """Those that `from_pretrained` makes by itself."""
    listed = _attribute(model, "all_tied_weights_keys")
    return dict(load_entry(listed)) if listed else {}
