"""Finds out which Transformers model a source holds: it was saved as an object, or a description
lies beside its state dict, or the caller passes its config.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import types
from typing import Any, NamedTuple

import transformers

from ..._api.load import load_entry
from ..._backends.hub import configs, publishing
from ..._backends.hub.architecture import SIGNED, Architecture, signatures
from ..._backends.hub.publishing import Description, Settings
from ..._engine.trust import Trusted, as_list
from ..._errors import Error, FormatError, UnsupportedError
from ..._file import names, paths
from ..._file.derived.arrays import Array
from ..._file.entry import Entry
from ..._file.node import OBJECT
from ..._file.notes import Notes
from ..._printable import listed


class Model(NamedTuple):
    description: Description
    config: Any  # as an object
    names: list[str] | None  # the config's `architectures`
    is_published: bool = False  # the source has the hub's names already


def from_description(entry: Entry) -> Model:
    found = Description.from_json(entry.file.text(entry.stored, entry.path))
    return Model(found, configs.config_from(found.config), [found.architecture.name])


def from_object(top: Entry, trusted: Trusted) -> Model:
    """No model is built, so its class need not be trusted or installed."""
    load = functools.partial(_attribute, top, trusted)
    config, generation = load("config"), load("generation_config")
    if not isinstance(config, transformers.PreTrainedConfig):
        raise UnsupportedError(
            f"the config of {paths.shown(top.path)} is not a Transformers model's",
            "pass `config`, or convert to a file whose name ends in .safetensors",
        )
    models = {}
    for path, node in paths.walk(top.stored):
        if not path or (node.at(f"{OBJECT}/name_or_path") and node.at(f"{OBJECT}/config")):
            key = ".".join(map(names.unescape, path.split("/"))) if path else ""
            inner = top.find(paths.join(path, f"{OBJECT}/config"), exact=True)
            models[key] = str(node.attrs.get("class")), _model_type(inner) if path else ""
    name = models[""][0]
    models[""] = name, config.model_type
    cls = getattr(transformers, name.rpartition(".")[2], None) if _is_theirs(name) else None
    architecture = Architecture(
        models,
        str(getattr(cls, "base_model_prefix", "")),
        dict(load("all_tied_weights_keys") or {}),
        sorted(load("_keys_to_ignore_on_save") or ()),
        _used(top),
    )
    settings = configs.settings_of(config), generation and configs.settings_of(generation)
    return Model(Description(architecture, *settings), config, [architecture.name])


def _attribute(top: Entry, trusted: Trusted, name: str) -> Any:
    entry = top.find(f"{OBJECT}/{name}", exact=True)
    return entry and load_entry(entry, "cpu", ["transformers", *as_list(trusted)], rebuild=True)


def saved_generation(
    top: Entry, described: Entry | None, trusted: Trusted, notes: Notes
) -> Settings | None:
    """The source's generation config, which a config of the caller's does not replace."""
    try:
        if described:
            text = described.file.text(described.stored, described.path)
            return Description.from_json(text).generation_config
        found = _attribute(top, trusted, "generation_config")
    except Error:  # the caller may pass a config for that very reason
        notes.add("the saved generation config is left out, as it cannot be read")
        return None
    return configs.settings_of(found) if isinstance(found, transformers.GenerationConfig) else None


def _is_theirs(class_name: str) -> bool:
    return class_name.startswith("transformers.")


def _model_type(config: Entry | None) -> str:
    """A config has its class's, unless it was loaded from a file that names another."""
    found = config.referent() if config else None
    if own := found and found.link("model_type"):
        return str(load_entry(own))
    name = str(found and found.class_name)
    cls = getattr(transformers, name.rpartition(".")[2], None) if _is_theirs(name) else None
    return str(getattr(cls, "model_type", ""))


def _used(top: Entry) -> list[str] | None:
    entry = top.find(f"{OBJECT}/_weight_conversions", exact=True)
    if entry is None or entry.referent().type != "list":
        return None
    found = []
    for _, each in entry.referent().links():
        fields = {name: each.referent().link(name) for name in SIGNED}
        found.append(types.SimpleNamespace(**{k: e and load_entry(e) for k, e in fields.items()}))
    return signatures(found)


def from_config(
    config: Any,
    generation: Settings | None,
    state: dict[str, Array],
    is_folder: bool,
    destination: str,
    notes: Notes,
) -> Model:
    """A generation config beside the config's file goes before `generation`."""
    if is_given := isinstance(config, transformers.PreTrainedConfig):
        settings = configs.settings_of(config)
    elif isinstance(config, (str, os.PathLike)):
        path = os.fspath(config)
        path = os.path.join(path, "config.json") if os.path.isdir(path) else path
        settings = _settings_in(path)
        if os.path.isfile(beside := os.path.join(os.path.dirname(path), "generation_config.json")):
            generation = _settings_in(beside)
        config = configs.config_from(settings)
    else:
        raise TypeError(f"`config` takes a config, its file or its folder, not {config!r:.80}")
    generation = generation or _earlier_generation(destination, config)
    fitting = publishing.candidates(config, settings, state, is_given=is_given, is_folder=is_folder)
    if settings.get("quantization_config"):
        raise UnsupportedError(
            "the config has a quantization_config, but the weights fit a model without one",
            "remove that from the config, or restore the model and call its save_pretrained()",
        )
    described = [publishing.describe(each.model) for each in fitting]
    found, chosen = [each.architecture.name for each in described], described[0]
    if found[1:]:
        written = (
            publishing.published(each.architecture, config, state, lambda one, other: True).keys()
            for each in described
        )
        if not fitting[0].is_published and len(set(map(frozenset, written))) > 1:
            raise UnsupportedError(
                f"the weights fit {listed(found, 5)}, which are published under different names",
                "name one in the config's `architectures`",
            )
        notes.add(
            "the config names no class in `architectures`, since the weights fit each of these",
            *found,
        )
    made = next(filter(None, (each.generation_config for each in described)), None)
    description = Description(chosen.architecture, settings, made and (generation or made))
    model = fitting[0]
    return Model(description, model.model.config, None if found[1:] else found, model.is_published)


def _earlier_generation(folder: str, config: Any) -> Settings | None:
    """A config has no settings for generating, so new weights of the same model keep the old."""
    with contextlib.suppress(FileNotFoundError, FormatError):
        earlier = _settings_in(os.path.join(folder, "config.json"))
        own = configs.settings_of(config)
        if all(earlier.get(name) == own.get(name) for name in ("model_type", "eos_token_id")):
            return _settings_in(os.path.join(folder, "generation_config.json"))
    return None


def _settings_in(path: str) -> Settings:
    with open(path, "rb") as file:
        try:
            settings = json.load(file)
        except ValueError as error:
            raise FormatError(
                f"the JSON is not valid ({error})", "correct it", file=path
            ) from error
    if not isinstance(settings, dict):
        raise FormatError("expected a JSON object", "name a model's config.json", file=path)
    return settings
