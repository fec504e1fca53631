"""`Description`: what a hub folder needs besides the weights, and the weights under its names."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._errors import FormatError, MismatchError, UnsupportedError
from ..._file.derived.arrays import Array
from ..._file.strides import Shape
from ..._printable import listed
from .. import transformers
from ..torch import torch_private
from . import configs
from .architecture import Architecture, architecture_of
from .conversions import Conversions

Settings = dict[str, Any]


class Description(NamedTuple):
    architecture: Architecture
    config: Settings
    generation_config: Settings | None

    def to_json(self) -> str:
        return json.dumps({**self._asdict(), "architecture": self.architecture._asdict()})

    @classmethod
    def from_json(cls, text: str) -> Description:
        try:
            fields = json.loads(text)
            models, base, ties, unsaved, used = map(
                fields["architecture"].get, Architecture._fields
            )
            architecture = Architecture(
                {key: (str(models[key][0]), str(models[key][1])) for key in ("", *models)},
                str(base),
                {key: str(value) for key, value in ties.items()},
                list(map(str, unsaved)),
                None if used is None else list(map(str, used)),
            )
            generation = fields["generation_config"]
            return cls(architecture, dict(fields["config"]), generation and dict(generation))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormatError(
                "the model's config, as the file stores it, is not valid", "pass `config`"
            ) from error


def describe(model: Any) -> Description:
    generation = configs.settings_of(model.generation_config) if model.can_generate() else None
    return Description(architecture_of(model), configs.settings_of(model.config), generation)


def published(
    architecture: Architecture,
    config: Any,
    state: Mapping[str, Array],
    are_equal: Callable[[str, str], bool],
) -> dict[str, Array]:
    """What `save_pretrained` would write of a state dict."""
    ties = {key: kept for key, kept in architecture.ties.items() if key in state and kept in state}
    left_out = {key for key, kept in ties.items() if kept not in ties and are_equal(key, kept)}
    left_out.update(architecture.unsaved)
    shapes = {key: array.shape for key, array in state.items()}
    kept = {key: array for key, array in state.items() if key not in left_out}
    return Conversions(architecture, config, shapes).to_hub(kept)


def without_wrappers(state: dict[str, Any]) -> dict[str, Any]:
    """A state dict's keys have steps for DDP, torch.compile and activation checkpointing."""
    private = {step for step in torch_private.WRAPPER_CHILDREN if step.startswith("_")}
    keys = [".".join(s for s in key.split(".") if s not in private) for key in state]
    if all(key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    return dict(zip(keys, state.values(), strict=True)) if len(set(keys)) == len(keys) else state


class Candidate(NamedTuple):
    """A model that the config describes, beside a state dict."""

    model: Any
    misfits: list[str]
    is_published: bool  # the state dict has the hub's names already


def candidates(
    config: Any, settings: Settings, state: Mapping[str, Array], *, is_given: bool, is_folder: bool
) -> list[Candidate]:
    """The class that the config names if the state dict fits it, or else all that it fits."""
    classes = configs.model_classes(config, own_too=is_given)
    named = [cls for cls in classes if cls.__name__ in (config.architectures or ())]
    if not classes:
        raise UnsupportedError(
            f"Transformers has no model of the type {settings.get('model_type')!r}, and code that "
            "a config names is never run",
            "import the model's class and pass its config as an object, or save the model itself",
        )
    tried, errors = list[Candidate](), []
    for group in named[:1], [cls for cls in classes if cls not in named[:1]]:
        for cls in group:
            try:
                model = configs.without_memory(cls, settings, 20 * len(state) + 2000)
            except UnsupportedError as error:  # a head may need settings of its own
                errors.append(error)
            else:
                tried.append(_compared(model, state, is_folder))
        if fitting := [each for each in tried if not each.misfits]:
            return fitting
    if not tried:
        raise errors[0]
    nearest = min(tried, key=lambda each: len(each.misfits))
    raise MismatchError(
        "the weights do not fit any model class of this config; for "
        f"{type(nearest.model).__name__}, {listed(nearest.misfits, 3)}",
        "pass the config that they were trained with, choose the model with `subtree`, and merge "
        "any adapters first",
    )


def _compared(model: Any, state: Mapping[str, Array], is_folder: bool) -> Candidate:
    architecture = architecture_of(model)
    own = {key: tuple(t.shape) for key, t in model.state_dict().items() if hasattr(t, "shape")}

    def misfits(saved: Mapping[str, Shape]) -> list[str]:
        tied = {architecture.ties.get(key, key) for key in saved}
        found = [
            f"{key} is missing"
            for key in own
            if architecture.ties.get(key, key) not in tied and key not in architecture.unsaved
        ]
        for key, shape in saved.items():
            if key not in own and not transformers.is_obsolete(model, key):
                found.append(f"{key} is unexpected")
            elif own.get(key, shape) != shape:
                found.append(f"{key} is {list(shape)} and not {list(own[key])}")
        return found

    as_it_is = misfits({key: array.shape for key, array in state.items()})
    if not (as_it_is or is_folder):
        return Candidate(model, [], False)
    converted = misfits(Conversions(architecture, model.config, own).shapes_from_hub(state))
    # A base model's keys would do for from_pretrained, but they do not make it a model with a head.
    base = f"{architecture.base_prefix}."
    if any(key.startswith(base) for key in own) and {base + key for key in state} <= own.keys():
        converted = as_it_is
    return Candidate(model, converted if is_folder or not converted else as_it_is, True)
